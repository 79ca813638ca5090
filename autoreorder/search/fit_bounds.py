"""What no choice of rewrites can beat, in any order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from autoreorder.model.overlap import step_bound
from autoreorder.model.problem import KERNEL, NONE, UNLIMITED, Problem
from autoreorder.rewrites.candidates import Edit
from autoreorder.rewrites.effects import Effect
from autoreorder.rewrites.kinds import KINDS
from autoreorder.search.baseline import Baseline
from autoreorder.search.ordered import SequenceOrder, StepOrder


def least_bytes(baseline: Baseline) -> int:
    """An array that no loop fills has to be on the device whole, at least while it is made."""
    largest = 0
    for problem in baseline.lowered.step:
        called = {call.node for call in problem.calls}
        plain = (size for size, maker, users in problem.buffers if called.isdisjoint((maker, *users)))
        largest = max(largest, *plain, 0) if problem.runs else largest
    return largest if largest > baseline.plain.allocator.reusable_bytes else 0


def least_times(baseline: Baseline, effects: Mapping[Edit, Effect], limit: int) -> tuple[int, int]:
    """Within the memory limit, and with none. `effects` has all that was on offer.

    Rewrites only add work, but for the kernels that they replace and the collectives that they set free. So the bound
    on the orders holds once those are left out. And what the stacks of a loop hold above the limit must cross the
    host link twice, while only the kernels of the loops that copy it can run.
    """
    start = baseline.opened
    step = StepOrder(start.rewritten.lowered, start.schedule)
    replaced = {each for effect in effects.values() for each in effect.replaces}
    replaced |= {(edit.computation, name) for edit, effect in effects.items() for name in effect.holds}
    freed = {(each.computation, each.instruction) for each in effects if KINDS[each.kind].is_for_time}
    relaxed = tuple(
        _relaxed(order, problem, replaced, freed)
        for order, problem in zip(step.sequences, start.schedule.step, strict=True)
    )
    unlimited = step_bound(relaxed)
    if limit == UNLIMITED:
        return unlimited, unlimited
    room = limit + baseline.plain.allocator.reusable_bytes
    return max(unlimited, _link_bound(step, relaxed, effects, room)), unlimited


def _relaxed(
    order: SequenceOrder, problem: Problem, replaced: set[tuple[str, str]], freed: set[tuple[str, str]]
) -> Problem:
    gone, starts = (
        [order.node(name) for where, name in sorted(each) if where == order.computation.name and name in order.first]
        for each in (replaced, freed)
    )
    if not (gone or starts):
        return problem
    ends = {start if (done := problem.nodes[start].partner) == NONE else done for start in starts}
    changed = {
        at: problem.nodes[at]._replace(
            predecessors=() if at in starts else tuple(sorted({*problem.predecessors[at]} - ends))
        )
        for at in sorted({*starts, *(later for end in ends for later in problem.successors[end])})
    }
    return problem.with_nodes(changed).with_durations(dict.fromkeys(gone, 0))


def _link_bound(step: StepOrder, problems: Sequence[Problem], effects: Mapping[Edit, Effect], room: int) -> int:
    kernels: dict[int, int] = {}  # by problem: the time of its kernels in one run, with those of its callees
    for index, problem in enumerate(problems):
        is_own = problem.arrays.role == KERNEL
        is_own[[call.node for call in problem.calls]] = False
        on_main = (each for each in problem.calls if problem.nodes[each.node].runs_on_main_stream)
        own = problem.mean([int(each.durations[is_own].sum()) for each in problem.resolved(kernels, defaultdict(int))])
        kernels[index] = own + sum(call.time(kernels) for call in on_main if not call.is_measured)
    in_step = {order.computation.name: kernels[at] * order.runs for at, order in enumerate(step.sequences)}
    entry, total = step.sequences[-1].computation.name, kernels[len(problems) - 1]
    written = defaultdict[str, dict[str, int]](dict)  # by the body that writes them: the bytes of each stack
    readers = defaultdict[str, set[str]](set)
    for edit, effect in effects.items():
        stores, loads = (
            [e for e in effect.traffic if e.to_host == way and e.computation != entry] for way in (True, False)
        )
        bodies = {each.computation for each in stores}
        if (
            edit.computation == entry
            and all(e.computation in in_step for e in effect.traffic)
            and len(bodies) == 1
            and loads
            and bodies.isdisjoint(e.computation for e in loads)
        ):
            # The first and the last slice may cross outside the loops.
            moved = (sum(e.size_bytes * max(step[e.computation].runs - 2, 0) for e in way) for way in (stores, loads))
            written[stores[0].computation][edit.instruction] = min(effect.host_bytes, *moved)
            readers[stores[0].computation] |= {each.computation for each in loads}
    bound = 0
    for body, stacks in written.items():
        shed = max(sum(stacks.values()) - room, 0)
        hiding = in_step[body], sum(in_step[each] for each in readers[body])
        waits = (max(shed / link.bytes_per_ns - each, 0) for link, each in zip(step.links, hiding, strict=True))
        bound = max(bound, total + int(sum(waits)))
    return bound
