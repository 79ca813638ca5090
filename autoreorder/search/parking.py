"""The last resort of a step that does not fit: idle donated arguments, such as Adam's moments, go to the host.

XLA allocates such an argument for the whole step. But between its last read and the writing of its result, it lends
that room to one temporary at a time, if it is no larger. Live bytes show nothing of this, so neither the program nor
the solvers can steer it. The order stays as it is, and XLA's allocation alone tells what was gained.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import NamedTuple

from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Instruction
from autoreorder.hlo.sources import Sources
from autoreorder.rewrites.candidates import OFFLOAD
from autoreorder.rewrites.copies import Copy, why_not_applied
from autoreorder.rewrites.records import Rewrite
from autoreorder.rewrites.stages import Stage
from autoreorder.search.arrays import Place
from autoreorder.search.budget import Budget
from autoreorder.search.candidate import Candidate, Rewritten
from autoreorder.search.ordered import StepOrder
from autoreorder.search.proposal import orders_by, priorities_of

_MOST_TRIES = 6  # each with half as many arguments again


class _Idle(NamedTuple):
    argument: Instruction
    copy: Copy
    needed: int  # the position of its first reader


def parked(current: Candidate, budget: Budget, banned: Collection[Place]) -> Iterator[Candidate]:
    """With more and more arguments on the host, until it fits or the last ones gained nothing."""
    if OFFLOAD not in budget.goal.rewrite:
        return
    step, excess = StepOrder(current.rewritten.lowered, current.schedule), budget.excess(current)
    idle = [
        each for each in _idle_arguments(step) if (OFFLOAD, each.copy.computation, each.argument.name) not in banned
    ]
    sums = list(accumulate(each.argument.shape.size_bytes for each in idle))
    count = sum(each < excess for each in sums) + 1
    for _ in range(_MOST_TRIES):
        if excess <= 0 or count > len(idle) or sums[count - 1] > budget.spare_host_bytes(current):
            return
        found = list(_with_parked(current, step, idle[:count]))
        yield from filter(budget.fits, found)  # one that misses would only hide which arrays are in the way
        if (left := min(map(budget.excess, found))) >= excess or count == len(idle):
            return
        excess, count = left, min(count + (count + 1) // 2, len(idle))


def _idle_arguments(step: StepOrder) -> list[_Idle]:
    """Those that are not read in the first half of the step, the most bytes for the longest time first."""
    module, found = step.lowered.module, []
    order, flow = step[module.entry_name], flow_of(module.entry)
    dependencies = order.source.dependencies
    for number, _ in sorted(set(module.donated.values())):
        argument = module.entry.parameters[number]
        value = flow.values.find(argument.name)
        if (
            value is None
            or dependencies.storages.of[value] in dependencies.addends
            or not (readers := flow.values.readers[value])
        ):
            continue
        names = [flow.instructions[at].name for at in readers]
        copy = Copy(OFFLOAD, module.entry_name, argument.name, tuple(((), name) for name in names))
        needed = min(order.span(name).first for name in names)
        if 2 * order.time_at(needed) > order.time_at(len(order)) and not why_not_applied(module, [copy]):
            found.append(_Idle(argument, copy, needed))
    return sorted(found, key=lambda each: -each.argument.shape.size_bytes * order.time_at(each.needed))


def _with_parked(current: Candidate, step: StepOrder, idle: list[_Idle]) -> Iterator[Candidate]:
    """With the copies hidden behind kernels, and with the step waiting for them, which frees the room for longer."""
    old, stage = current.rewritten, Stage(copies=tuple(each.copy for each in idle))
    module, added = stage.applied_to(old.lowered.module, old.lowered.target)
    order, sources, rewrites = step[module.entry_name], Sources(module), []
    for (argument, _, _), names in zip(idle, added, strict=True):
        size = argument.shape.size_bytes
        cost, summary = sum(link.duration(size) for link in step.links) / 1000, "kept on the host until it is read"
        rewrites.append(
            Rewrite(
                OFFLOAD,
                module.entry_name,
                argument.name,
                size,
                cost,
                *sources.of(argument),
                False,
                tuple(names),
                summary,
            )
        )
    stages = (*old.stages, stage) if old.has_rewrites else (stage,)
    new = Rewritten(old.lower(module), old.origin, stages, (*old.rewrites, *rewrites), old.rounds)
    for is_hidden in (True, False):
        priorities, queued = priorities_of(step), 0
        for (argument, _, needed), names in zip(idle, added, strict=True):
            store, load = (step.copy_time(argument.shape.size_bytes, way) * is_hidden for way in (True, False))
            queued += store
            stored, loading = (
                order.after(0, queued) + 1 if is_hidden else 0,
                order.after(needed, -load) if is_hidden else needed,
            )
            places = -1, stored - 0.8, loading - 0.7, needed - 0.6
            for name, is_done, place in zip(names, (False, True, False, True), places, strict=True):
                priorities[module.entry_name, name, is_done] = place
        yield new.in_orders(orders_by(priorities, new.lowered))
