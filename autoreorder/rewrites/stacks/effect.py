"""What a stack in host memory is expected to do to memory, time and the host link."""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.rewrites.candidates import Edit
from autoreorder.rewrites.effects import Effect, OrderedStep, Span, Traffic
from autoreorder.rewrites.stacks.offers import ACCUMULATOR, StackEdit, StackTransfer


def stack_effect(stack: Edit, step: OrderedStep, offered: Sequence[Edit]) -> Effect:
    """It is gone for its whole life, unless parked. Each loop that slices it holds a window for each direction."""
    assert isinstance(stack, StackEdit)
    holds, time = (stack.instruction, *stack.copies), 0
    lives = [life for name in holds for life in step[stack.computation].lives(name).values()]
    freed = [life._replace(size_bytes=-life.size_bytes) for life in lives]
    if stack.loop and freed:
        freed[0], time = _parked(stack, step, freed[0], offered)
    traffic = tuple(_traffic(each, step, stack.computation) for each in stack.transfers)
    inside = [each for each in traffic if each.computation != stack.computation]
    if stack.variant == ACCUMULATOR:
        windows = [_in_use(stack, step)]
        time += _waits(inside[0], step)
    else:
        windows = [Span(loop, 0, len(step[loop]), size) for loop, _, size in sorted({each[:3] for each in inside})]
    cost = sum(step[each.computation].runs * step.copy_time(each.size_bytes, each.to_host) for each in traffic)
    return Effect((*freed, *windows) if freed else (), time, stack.size_bytes, traffic, holds, cost, stack.replaces)


def _traffic(transfer: StackTransfer, step: OrderedStep, home: str) -> Traffic:
    """A slice that is made late has little time to hide in its own iteration, and much in the next."""
    sequence = step[transfer.computation]
    release = sequence.earliest_after(transfer.after) if transfer.computation != home else 0
    due = min((sequence.span(name)[0] for name in transfer.before), default=None)
    return Traffic(transfer.computation, transfer.to_host, transfer.size_bytes, release, due)


def _in_use(stack: StackEdit, step: OrderedStep) -> Span:
    """Of an accumulator: from its load to the end of its store, but never while an inner loop runs."""
    inside = [each for each in stack.transfers if each.computation != stack.computation]
    body = step[inside[0].computation]
    spans = [body.span(name) for each in inside for name in (*each.before, *each.after)]
    first, last = min(spans)[0], max(end for _, end in spans)
    start = body.after(first, -step.copy_time(stack.size_bytes, False))
    stop = body.after(last + 1, step.copy_time(stack.size_bytes, True) * (len(inside) - 1))
    start = max([start, *(at + 1 for at in body.calls if at < first)])
    return Span(inside[0].computation, start, min([stop, *(at for at in body.calls if at > last)]), stack.size_bytes)


def _waits(load: Traffic, step: OrderedStep) -> int:
    """An accumulator's load cannot hide behind the inner loop for which it is to be absent."""
    body, due = step[load.computation], load.due or 0
    room = body.time_at(due) - body.time_at(max((at + 1 for at in body.calls if at < due), default=0))
    return max(step.copy_time(load.size_bytes, False) - room, 0) * body.runs


def _parked(stack: StackEdit, step: OrderedStep, life: Span, offered: Sequence[Edit]) -> tuple[Span, int]:
    """Also the time that it adds. Its load is waited for. Its store shares the time since the last loop with others."""
    home = step[stack.computation]
    loop, _ = home.span(stack.loop)
    loads, stores = (
        stack.transfers.count(StackTransfer(stack.computation, stack.size_bytes, each)) for each in (False, True)
    )
    store, load = (step.copy_time(stack.size_bytes, to_host) for to_host in (True, False))
    room = home.time_at(loop) - home.time_at(max((at + 1 for at in home.calls if at < loop), default=0))
    rivals = {each.place: each.size_bytes for each in offered if getattr(each, "loop", "") == stack.loop}
    is_freed = loads or life.stop == loop + 1  # or else something reads the original later
    time = loads * load + round(stores * store * max(1 - room / step.copy_time(sum(rivals.values()), True), 0))
    return life._replace(first=loop if stores else life.first, stop=loop + 1 if is_freed else loop), time * home.runs
