"""What a stack in host memory is expected to do to memory, time and the host link."""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.rewrites.candidates import Candidate, Transfer
from autoreorder.rewrites.effects import Effect, OrderedStep, Span, Traffic


def stack_effect(stack: Candidate, step: OrderedStep, offered: Sequence[Candidate]) -> Effect:
    """It is gone for its whole life, unless parked. Each loop that slices it holds a window for each direction."""
    holds, time = (stack.instruction, *stack.copies), 0
    lives = [life for name in holds for life in step[stack.computation].lives(name).values()]
    freed = [life._replace(size_bytes=-life.size_bytes) for life in lives]
    if stack.loop and freed:
        freed[0], time = _parked(stack, step, freed[0], offered)
    windows = [
        Span(loop, 0, len(step[loop]), size_bytes)
        for loop, size_bytes, _ in sorted({each[:3] for each in stack.transfers})
        if loop != stack.computation
    ]
    traffic = tuple(_traffic(each, step, stack.computation) for each in stack.transfers)
    cost = sum(step[each.computation].runs * step.copy_time(each.size_bytes, each.to_host) for each in traffic)
    return Effect((*freed, *windows) if freed else (), time, stack.size_bytes, traffic, holds, cost)


def _traffic(transfer: Transfer, step: OrderedStep, home: str) -> Traffic:
    """A slice is stored in the iteration that makes it, so one that is made late has little time to hide."""
    release = step[transfer.computation].earliest_after(transfer.after) if transfer.computation != home else 0
    return Traffic(transfer.computation, transfer.to_host, transfer.size_bytes, release)


def _parked(stack: Candidate, step: OrderedStep, life: Span, offered: Sequence[Candidate]) -> tuple[Span, int]:
    """Also the time that it adds. Its load is waited for. Its store shares the time since the last loop with others."""
    home = step[stack.computation]
    loop, _ = home.span(stack.loop)
    loads = stack.transfers.count(Transfer(stack.computation, stack.size_bytes, False))
    store, load = (step.copy_time(stack.size_bytes, to_host) for to_host in (True, False))
    room = home.time_at(loop) - home.time_at(max((at + 1 for at in home.calls if at < loop), default=0))
    stores = step.copy_time(sum(each.size_bytes for each in offered if each.loop == stack.loop), True)
    is_freed = loads or life.stop == loop + 1  # or else something reads the original later
    time = loads * load + round(store * max(1 - room / stores, 0))
    return life._replace(first=loop, stop=loop + 1 if is_freed else loop), time * home.runs
