"""Large moves. A span is disturbed, then packed towards one end, and then towards the other.

Packing gives each node in turn the earliest gap on its stream that its edges allow. So work from anywhere in the span
fills idle time, which would take single moves many lucky steps. In project scheduling this is known as justification.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autoreorder.model.compiled import compiled, compiled_helper
from autoreorder.model.legality import lists
from autoreorder.model.problem import DONE, START, UNLIMITED, Arrays, Order
from autoreorder.model.simulator import Schedule
from autoreorder.model.timing import MAIN
from autoreorder.model.vectors import Integers, zeros
from autoreorder.solvers.anneal.incremental import CURRENT, Orders, Times, new_orders, new_times, reach
from autoreorder.solvers.anneal.moves import RandomState, random_word, take_bits

_FROM, _UNTIL = range(2)
# To shift a few nodes far finds more than to shift many a little, which packing mostly undoes.
_STAY_BITS = 3  # 7 in 8 stay
_SHIFT = 4  # widths, at most
_RUN = 32  # nodes that are sorted by insertion
_SPAN_SCALES = 6  # the span reaches 1 to 32 widths further: short ones are cheap, and long ones share work among layers


class Packing(NamedTuple):
    """Scratch."""

    key: Integers  # by node: what the span is sorted by
    spare: Integers
    gaps: Integers  # [stream, gap, _FROM or _UNTIL], in order of time; the last one has no end
    last_gap: Integers  # by stream


def new_packing(arrays: Arrays) -> Packing:
    count, streams = len(arrays.nodes), arrays.stream_count + 1
    return Packing(zeros(count), zeros(count), zeros(streams, count + 1, 2), zeros(streams))


def justified(schedule: Schedule, steps: Sequence[int], low: int, span: Order) -> Order:
    """With `span` from position `low` on, packed towards its front (1) or its end (-1) in turn. It obeys only edges."""
    arrays, orders, times = schedule.problem.arrays, new_orders(schedule), new_times(schedule)
    orders.trial[low : low + len(span)] = span
    for step in steps:
        _justify_span(arrays, orders, times, new_packing(arrays), low, low + len(span), step)
    return orders.trial


@compiled_helper
def propose_large(
    arrays: Arrays,
    orders: Orders,
    times: Times,
    packing: Packing,
    random: RandomState,
    at: int,
    window: tuple[int, int],
    reach_bits: int,
) -> tuple[int, int]:
    """Writes a changed span around `at` into the trial, and returns its ends."""
    goes_later, word = take_bits(random_word(random), 1)
    ends_at_front, word = take_bits(word, 1)
    scale_before, word = take_bits(word, 8)
    scale_after, word = take_bits(word, 8)
    halvings, word = take_bits(word, 1)
    width = 2 + take_bits(word, reach_bits - halvings)[0]
    low = max(window[0], at - width * (_SHIFT + (1 << scale_before % _SPAN_SCALES)))
    high = min(window[1], at + width * (_SHIFT + (1 << scale_after % _SPAN_SCALES)))
    reach(arrays.nodes, orders, times, low, high)
    _disturb(arrays, orders, packing.key, random, low, high, at, width, 1 if goes_later else -1)
    _sort(orders.trial, packing.key, packing.spare, low, high)
    for step in (-1, 1) if ends_at_front else (1, -1):
        _justify(arrays, orders, times, packing, low, high, step)
    return low, high


@compiled_helper
def _disturb(
    arrays: Arrays,
    orders: Orders,
    key: Integers,
    random: RandomState,
    low: int,
    high: int,
    first: int,
    width: int,
    step: int,
) -> None:
    """Copies the span into the trial. Keys shift a few of `width` nodes from `first` on, and their dependants."""
    edges = arrays.predecessors if step == 1 else arrays.successors
    for rank in range(high - low):
        at = low + rank if step == 1 else high - 1 - rank
        node = orders.trial[at] = orders.current[at]
        key[node], beyond = at, (at - first) * step
        if 0 <= beyond < width:
            stays, word = take_bits(random_word(random), _STAY_BITS)
            key[node] += 0 if stays else step * (word % (_SHIFT * width))
        for edge in range(edges[node], edges[node + 1] if 0 <= beyond < (1 + _SHIFT) * width else 0):
            if low <= orders.position[edges[edge]] < high and (key[edges[edge]] - key[node]) * step > 0:
                key[node] = key[edges[edge]]


@compiled_helper
def _justify(arrays: Arrays, orders: Orders, times: Times, packing: Packing, low: int, high: int, step: int) -> None:
    """Packs the trial towards its front, or with a `step` of -1 towards its end, counting time backwards."""
    nodes, trial, key = arrays.nodes, orders.trial, packing.key
    edges, edge_of_span = (
        (arrays.predecessors, times.heads[low]) if step == 1 else (arrays.successors, times.tails[high])
    )
    for stream in range(len(edge_of_span)):
        packing.last_gap[stream] = 0
        packing.gaps[stream, 0, _FROM], packing.gaps[stream, 0, _UNTIL] = edge_of_span[stream], UNLIMITED
    for rank in range(high - low):
        i = trial[low + rank if step == 1 else high - 1 - rank]
        node, ready = nodes[i], edge_of_span[MAIN]
        if step == 1 and orders.position[node.awaits] < low:
            ready = max(ready, times.ends[CURRENT, node.awaits])
        if step == -1 and node.role == START and orders.position[node.awaited_by] >= high:
            ready = times.tails[orders.position[node.awaited_by], MAIN]
        for edge in range(edges[i], edges[i + 1]):
            if low <= orders.position[edges[edge]] < high:
                ready = max(ready, key[edges[edge]])
        length = times.durations[i]
        key[i] = _take_gap(packing, node.stream, ready, length) if length else ready
    # A start goes before the kernel that runs when its transfer begins. So kernels sort by their end.
    for at in range(low, high):
        i = trial[at]
        end = key[i] if step == 1 else times.durations[i] - key[i]
        key[i] = end - times.durations[i] if nodes[i].role == START else end
    _sort(trial, key, packing.spare, low, high)
    _delay_dones(arrays, trial, key, times.durations, low, high)


@compiled
def _justify_span(
    arrays: Arrays, orders: Orders, times: Times, packing: Packing, low: int, high: int, step: int
) -> None:
    reach(arrays.nodes, orders, times, low, high)
    _justify(arrays, orders, times, packing, low, high, step)


@compiled_helper
def _take_gap(packing: Packing, stream: int, ready: int, length: int) -> int:
    """Takes the earliest stretch of that length from `ready` on, and returns its end."""
    gaps = packing.gaps
    last = found = gap = packing.last_gap[stream]
    while gap > 0 and gaps[stream, gap - 1, _UNTIL] >= ready + length:
        gap -= 1
        if gaps[stream, gap, _UNTIL] - gaps[stream, gap, _FROM] >= length:
            found = gap
    if gaps[stream, found, _FROM] < ready:
        for gap in range(last, found - 1, -1):
            gaps[stream, gap + 1, _FROM], gaps[stream, gap + 1, _UNTIL] = (
                gaps[stream, gap, _FROM],
                gaps[stream, gap, _UNTIL],
            )
        gaps[stream, found, _UNTIL] = gaps[stream, found + 1, _FROM] = ready
        found, packing.last_gap[stream] = found + 1, last + 1
    gaps[stream, found, _FROM] += length
    return int(gaps[stream, found, _FROM])


@compiled_helper
def _sort(order: Order, key: Integers, spare: Integers, low: int, high: int) -> None:
    """Short runs by insertion, and then by merging what is out of place. It is stable, which keeps edges."""
    for at in range(low + 1, high):
        node, place, first = order[at], at, at - (at - low) % _RUN
        while place > first and key[order[place - 1]] > key[node]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = node
    width = _RUN
    while width < high - low:
        for first in range(low, high - width, 2 * width):
            left, count = first + width - 1, 0
            most, last_key = min(width, high - left - 1), key[order[left]]
            while count < most and key[order[left + 1 + count]] < last_key:
                spare[count] = order[left + 1 + count]
                count += 1
            while count:
                node = spare[count - 1]
                while left >= first and key[order[left]] > key[node]:
                    order[left + count] = order[left]
                    left -= 1
                order[left + count] = node
                count -= 1
        width *= 2


@compiled_helper
def _delay_dones(arrays: Arrays, order: Order, key: Integers, durations: Integers, low: int, high: int) -> None:
    """A done that is due while a kernel runs goes after that kernel, unless a start needs it."""
    nodes, edges = arrays.nodes, arrays.predecessors
    first_done = low  # from here to `at` all are dones
    for at in range(low, high):
        i, place = order[at], at
        if nodes[i].role == DONE:
            continue
        begin = -UNLIMITED if nodes[i].role == START else key[i] - durations[i]
        while place > first_done and key[order[place - 1]] > begin and not lists(edges, i, order[place - 1]):
            order[place] = order[place - 1]
            place -= 1
        order[place], first_done = i, place + 1
