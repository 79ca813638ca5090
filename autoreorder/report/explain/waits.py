"""The exposed waits of an order, each with its transfer, its source line and its reason."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from autoreorder.hlo import opcodes
from autoreorder.hlo.sources import Frame, Sources
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.problem import NONE, Problem
from autoreorder.model.step import StepSchedule
from autoreorder.model.step_bounds import rooms
from autoreorder.report.explain.causes import Cause, Diagnosis, Headroom, Share, saved_share
from autoreorder.report.explain.stalls import Stall, stalls
from autoreorder.report.explain.terms import Facet, Labels, totals

# Each wait looks this far for work, in nodes. It keeps the time linear in the largest modules.
_NODES_FOR_ALL_WAITS, _LEAST_REACH = 10_000_000, 1000
_MOST_READERS = 8


@dataclass(frozen=True)
class Wait:
    name: str
    computation: str
    cost_us: float  # in one step
    runs: int
    kind: str
    size_bytes: int | None  # None for work on a side stream
    group: str
    limiting_link: str
    source: str
    op_name: str
    reason: Cause  # the one with the largest share
    detail: str
    shares_us: dict[Cause, float]
    saving_us: float  # what the step would gain if kernels hid all of it; they are slowed while they do
    function: str  # that holds `source`
    source_is_of_reader: bool  # the transfer has no line, so `source` is that of the work that waits for it
    loop: str  # what `computation` is, such as `forward loop, 80 trips`; empty for the entry
    mesh_axis: str
    model_pass: str
    layers: dict[str, float]  # with their shares of it
    problem: int
    node: int


def rank_waits(
    lowered: Lowered, step: StepSchedule, terms: Labels, memory_limit: int, bound_ns: float, unlimited_bound_ns: float
) -> list[Wait]:
    """The costliest first. The bounds are for orders within the memory limit, and for all orders."""
    found = stalls(step)
    reach = max(_NODES_FOR_ALL_WAITS // max(len(found), 1), _LEAST_REACH)
    room = rooms(step, memory_limit)
    diagnoses = {
        i: Diagnosis(lowered.sources[i], lowered.step[i], step.schedules[i], room[i], reach)
        for i in {stall.problem for stall in found}
    }
    headroom = Headroom(step.time - bound_ns, step.time - min(unlimited_bound_ns, bound_ns))
    return [_described(lowered, terms, stall, diagnoses[stall.problem].shares(stall, headroom)) for stall in found]


def exposed_us_by(term: Facet, lowered: Lowered, step: StepSchedule, terms: Labels) -> dict[str, float]:
    """It needs no reasons, which take far longer to find."""
    amounts = []
    for stall in stalls(step):
        source = lowered.sources[stall.problem]
        amounts.append((stall.cost_ns / 1000, terms.shares(term, source.computation, source.instruction(stall.start))))
    return totals(term, amounts)


def time_by_cause(waits: list[Wait]) -> dict[Cause, float]:
    """Microseconds in one step, the largest first."""
    found: dict[Cause, float] = {}
    for wait in waits:
        for cause, us in wait.shares_us.items():
            found[cause] = found.get(cause, 0.0) + us
    return dict(Counter(found).most_common())


def _described(lowered: Lowered, terms: Labels, stall: Stall, shares: list[Share]) -> Wait:
    problem, source_map = lowered.step[stall.problem], lowered.sources[stall.problem]
    instruction = source_map.instruction(stall.start)
    transfer = lowered.durations.transfer(source_map.computation, instruction)
    shares_us: dict[Cause, float] = {}
    for cause, each_ns, _ in shares:
        shares_us[cause] = shares_us.get(cause, 0.0) + each_ns * stall.runs / 1000
    reason = max(shares_us, key=shares_us.__getitem__)
    own, place = terms.sources.frame(instruction), (source_map.computation, instruction)
    frame = own if own.line else _frame_of_a_reader(problem, source_map, terms.sources, stall.start)
    return Wait(
        name=instruction.name,
        computation=source_map.computation.name,
        cost_us=stall.cost_ns / 1000,
        runs=stall.runs,
        kind=transfer.kind if transfer else opcodes.kind(lowered.module, instruction),
        size_bytes=transfer.size_bytes if transfer else None,
        group=transfer.group if transfer else "",
        limiting_link=transfer.limiting_link if transfer else source_map.streams[problem.nodes[stall.start].stream],
        source=frame.line,
        op_name=terms.sources.op_name(instruction),
        reason=reason,
        detail=max((share for share in shares if share.cause is reason), key=lambda share: share.each_ns).detail,
        shares_us=shares_us,
        saving_us=stall.cost_ns / 1000 * saved_share(problem.nodes[stall.start].slowdown),
        function=frame.function,
        source_is_of_reader=frame != own,
        loop=terms.passes.titles.get(source_map.computation.name, ""),
        mesh_axis=terms.mesh_axis(*place),
        model_pass=terms.passes.of(*place),
        layers=terms.layers.of(*place),
        problem=stall.problem,
        node=stall.start,
    )


def _frame_of_a_reader(problem: Problem, source_map: SourceMap, sources: Sources, start: int) -> Frame:
    """The partitioner gives a weight's all-gather no line, so the work that waits for it lends one."""
    waiting = [start if problem.nodes[start].partner == NONE else problem.nodes[start].partner]
    for node in waiting:
        if (frame := sources.frame(source_map.instruction(node))).line:
            return frame
        waiting += problem.successors[node][: _MOST_READERS - len(waiting)]
    return Frame()
