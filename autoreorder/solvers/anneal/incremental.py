"""Prices a change to one span of an order without simulating the rest. It agrees exactly with the simulator."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from autoreorder.model.compiled import compiled_helper
from autoreorder.model.legality import opens_window
from autoreorder.model.problem import DONE, START, Arrays, Integers, Order, Problem, zeros

SCENARIOS = 2  # the nominal durations, and the stressed ones
_FRONT = cast(int, np.int64(0))  # numba would compile a callee once more for a literal 0


class State(NamedTuple):
    """One thread's working memory. A boundary p lies just before position p.

    In `heads` and `tails`, the column after the side streams is the main stream's.
    """

    durations: Integers  # [scenario, node]
    order: Order
    position: Integers  # by node; the extra last entry, which NONE indexes, lies beyond the end
    open_count: Integers  # by boundary: the transfers that are started and not done
    memory: Integers  # by position
    alive_after: Integers  # by position: the bytes that outlast it
    carried_after: Integers  # by position: the same for carried arrays
    last_read: Integers  # by carried array: a position
    last_use: Integers  # by shared buffer: a position
    time: Integers  # by scenario
    heads: Integers  # [scenario, boundary, stream]: when it is free
    tails: Integers  # [scenario, boundary, stream]: the longest path from then to the end
    finish: Integers  # [scenario, start]: the end of its transfer
    valid: Integers  # [scenario]: `heads` holds up to the first boundary, and `tails` down to the second
    trial: Order  # the changed span, at its own positions
    trial_time: Integers
    trial_memory: Integers
    trial_alive_after: Integers
    trial_carried_after: Integers
    trial_finish: Integers
    trial_free: Integers
    moving: Integers
    marks: Integers  # by node
    buffer_marks: Integers
    carried_marks: Integers
    stamp: Integers  # a counter that makes old marks stale
    in_flight: Integers
    halt: Integers  # another thread sets it to end the run
    random: NDArray[np.uint64]


def new_state(problem: Problem, stressed: Integers) -> State:
    count, buffers, columns = len(problem), len(problem.buffers), problem.arrays.stream_count + 1
    by_node = (
        "order",
        "memory",
        "alive_after",
        "trial",
        "trial_memory",
        "trial_alive_after",
        "trial_finish",
        "moving",
        "marks",
    )
    return State(
        durations=np.stack([problem.arrays.duration, stressed]),
        position=np.full(count + 1, count, np.int64),
        open_count=zeros(count + 1),
        carried_after=zeros(count),
        trial_carried_after=zeros(count),
        last_read=zeros(len(problem.carried)),
        carried_marks=zeros(len(problem.carried)),
        last_use=zeros(buffers),
        time=zeros(SCENARIOS),
        heads=zeros(SCENARIOS, count + 1, columns),
        tails=zeros(SCENARIOS, count + 1, columns),
        finish=zeros(SCENARIOS, count),
        valid=zeros(SCENARIOS, 2),
        trial_time=zeros(SCENARIOS),
        trial_free=zeros(columns),
        buffer_marks=zeros(buffers),
        stamp=zeros(1),
        in_flight=zeros(3),
        halt=zeros(1),
        random=np.zeros(1, np.uint64),
        **{name: zeros(count) for name in by_node},
    )


@compiled_helper
def load(arrays: Arrays, state: State, order: Order) -> None:
    count = len(order)
    for at in range(count):
        state.trial[at] = order[at]
    for buffer in range(len(state.last_use)):
        state.last_use[buffer] = 0
    state.alive_after[count - 1] = state.carried_after[count - 1] = 0
    for array in range(len(arrays.carried_size)):
        state.last_read[array] = 0
        state.carried_after[count - 1] += arrays.carried_size[array]
    count_trial_memory(arrays, state, _FRONT, count)
    commit(arrays, state, _FRONT, count)


@compiled_helper
def commit(arrays: Arrays, state: State, low: int, high: int) -> None:
    """Makes the trial the order."""
    uses, open_count = arrays.shared_uses, state.open_count[low]
    for at in range(low, high):
        node = state.order[at] = state.trial[at]
        state.position[node] = at
        state.memory[at], state.alive_after[at] = state.trial_memory[at], state.trial_alive_after[at]
        open_count += opens_window(arrays, node) - (arrays.role[node] == DONE)
        state.open_count[at + 1] = open_count
        for use in range(uses.offsets[node], uses.offsets[node + 1]):
            if state.last_use[uses.values[use]] < high:
                state.last_use[uses.values[use]] = at
    reads = arrays.carried_reads
    for at in range(low, high if len(arrays.carried_size) else low):
        state.carried_after[at] = state.trial_carried_after[at]
        for read in range(reads.offsets[state.order[at]], reads.offsets[state.order[at] + 1]):
            if state.last_read[reads.values[read]] < high:
                state.last_read[reads.values[read]] = at
    for scenario in range(SCENARIOS):
        state.time[scenario] = state.trial_time[scenario]
        state.valid[scenario, 0] = min(state.valid[scenario, 0], low)
        state.valid[scenario, 1] = max(state.valid[scenario, 1], high)


@compiled_helper
def count_trial_memory(arrays: Arrays, state: State, low: int, high: int) -> None:
    uses, alive = arrays.shared_uses, state.alive_after[high - 1]
    state.stamp[0] += 1
    mark = state.stamp[0]
    for at in range(high - 1, low - 1, -1):
        node = state.trial[at]
        state.trial_alive_after[at] = alive
        alive += arrays.released[node]
        for use in range(uses.offsets[node], uses.offsets[node + 1]):
            buffer = uses.values[use]
            if state.last_use[buffer] < high and state.buffer_marks[buffer] != mark:
                state.buffer_marks[buffer] = mark
                alive += arrays.buffer_size[buffer]
        state.trial_memory[at] = alive
        alive -= arrays.allocated[node]
    reads, in_use = arrays.carried_reads, state.carried_after[high - 1]
    for at in range(high - 1, (low if len(arrays.carried_size) else high) - 1, -1):
        node = state.trial[at]
        state.trial_carried_after[at] = in_use
        for read in range(reads.offsets[node], reads.offsets[node + 1]):
            array = reads.values[read]
            if state.last_read[array] < high and state.carried_marks[array] != mark:
                state.carried_marks[array] = mark
                in_use += arrays.carried_size[array]
        state.trial_memory[at] += max(in_use - arrays.carried_allowance, 0)
        in_use -= arrays.refilled[node]


@compiled_helper
def total_time(arrays: Arrays, state: State, scenario: int) -> int:
    _extend_tails(arrays, state, scenario, _FRONT)
    return int(state.tails[scenario, 0, arrays.stream_count])


@compiled_helper
def time_of_trial(arrays: Arrays, state: State, scenario: int, low: int, high: int) -> int:
    """The longest path crosses boundary `high` on a stream, or from an open transfer to its done."""
    _extend_heads(arrays, state, scenario, low)
    _extend_tails(arrays, state, scenario, high)
    main, free, tails = arrays.stream_count, state.trial_free, state.tails
    for stream in range(main):
        free[stream] = state.heads[scenario, low, stream]
    clock, longest, passing = state.heads[scenario, low, main], 0, state.open_count[low]
    for at in range(low, high):
        node = state.trial[at]
        if arrays.role[node] == START:
            end = max(clock, free[arrays.stream[node]]) + state.durations[scenario, node]
            state.trial_finish[node] = free[arrays.stream[node]] = end
            clock = end if arrays.blocks[node] else clock
            done_at = state.position[arrays.partner[node]]
            if done_at >= high:
                longest = max(longest, end + tails[scenario, done_at, main])
        elif arrays.role[node] == DONE:
            start = arrays.partner[node]
            is_older = state.position[start] < low
            clock = max(clock, state.finish[scenario, start] if is_older else state.trial_finish[start])
            passing -= is_older
        else:
            clock += state.durations[scenario, node]
    longest = max(longest, clock + tails[scenario, high, main])
    for stream in range(main):
        longest = max(longest, free[stream] + tails[scenario, high, stream])
    # A transfer that passes the whole span is unchanged, so it matters only if the rest has become shorter.
    at = low
    while passing and longest < state.time[scenario]:
        at -= 1
        node = state.order[at]
        if opens_window(arrays, node) and state.position[arrays.partner[node]] >= high:
            passing -= 1
            longest = max(
                longest, state.finish[scenario, node] + tails[scenario, state.position[arrays.partner[node]], main]
            )
    return int(longest)


@compiled_helper
def _extend_heads(arrays: Arrays, state: State, scenario: int, boundary: int) -> None:
    heads, main, first = state.heads, arrays.stream_count, state.valid[scenario, 0]
    clock = heads[scenario, first, main]
    for at in range(first, boundary):
        node = state.order[at]
        for stream in range(main):
            heads[scenario, at + 1, stream] = heads[scenario, at, stream]
        if arrays.role[node] == START:
            end = max(clock, heads[scenario, at, arrays.stream[node]]) + state.durations[scenario, node]
            state.finish[scenario, node] = heads[scenario, at + 1, arrays.stream[node]] = end
            clock = end if arrays.blocks[node] else clock
        elif arrays.role[node] == DONE:
            clock = max(clock, state.finish[scenario, arrays.partner[node]])
        else:
            clock += state.durations[scenario, node]
        heads[scenario, at + 1, main] = clock
    state.valid[scenario, 0] = max(first, boundary)


@compiled_helper
def _extend_tails(arrays: Arrays, state: State, scenario: int, boundary: int) -> None:
    tails, main, first = state.tails, arrays.stream_count, state.valid[scenario, 1]
    rest = tails[scenario, first, main]
    for at in range(first - 1, boundary - 1, -1):
        node = state.order[at]
        for stream in range(main):
            tails[scenario, at, stream] = tails[scenario, at + 1, stream]
        if arrays.role[node] == START:
            waiter = rest if arrays.blocks[node] else tails[scenario, state.position[arrays.partner[node]], main]
            onward = max(waiter, tails[scenario, at + 1, arrays.stream[node]]) + state.durations[scenario, node]
            tails[scenario, at, arrays.stream[node]] = onward
            rest = max(rest, onward)
        else:
            rest += state.durations[scenario, node]
        tails[scenario, at, main] = rest
    state.valid[scenario, 1] = min(first, boundary)
