"""The exposed waits of an order, each with its transfer, its source line and its reason."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from autoreorder.explain.causes import Cause, Diagnosis, Headroom, Share
from autoreorder.explain.sources import Sources
from autoreorder.explain.stalls import Stall, stalls
from autoreorder.hlo import opcodes
from autoreorder.lowering.sequence import Sequence
from autoreorder.model.problem import NONE
from autoreorder.model.step import Evaluation
from autoreorder.model.step_bounds import rooms
from autoreorder.pipeline import Study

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
    region: int
    node: int


def rank_waits(study: Study, evaluation: Evaluation, bound_ns: float, unlimited_bound_ns: float) -> list[Wait]:
    """The costliest first. The bounds are for orders within the study's memory limit, and for all orders."""
    found = stalls(evaluation)
    reach = max(_NODES_FOR_ALL_WAITS // max(len(found), 1), _LEAST_REACH)
    room = rooms(evaluation, study.memory_limit)
    diagnoses = {
        i: Diagnosis(study.lowered.sequences[i], evaluation.program[i], evaluation.regions[i], room[i], reach)
        for i in {stall.region for stall in found}
    }
    headroom = Headroom(evaluation.time - bound_ns, evaluation.time - min(unlimited_bound_ns, bound_ns))
    sources = Sources(study.lowered.module)
    return [_described(study, sources, stall, diagnoses[stall.region].shares(stall, headroom)) for stall in found]


def time_by_cause(waits: list[Wait]) -> dict[Cause, float]:
    """Microseconds in one step, the largest first."""
    totals: dict[Cause, float] = {}
    for wait in waits:
        for cause, us in wait.shares_us.items():
            totals[cause] = totals.get(cause, 0.0) + us
    return dict(Counter(totals).most_common())


def _described(study: Study, sources: Sources, stall: Stall, shares: list[Share]) -> Wait:
    sequence = study.lowered.sequences[stall.region]
    instruction, graph = sequence.instruction(stall.start), sequence.graph
    transfer = study.pricer.transfer(graph.computation, instruction)
    shares_us: dict[Cause, float] = {}
    for cause, each_ns, _ in shares:
        shares_us[cause] = shares_us.get(cause, 0.0) + each_ns * stall.runs / 1000
    reason = max(shares_us, key=shares_us.__getitem__)
    source, op_name = sources.of(instruction)
    return Wait(
        name=instruction.name,
        computation=graph.computation.name,
        cost_us=stall.cost_ns / 1000,
        runs=stall.runs,
        kind=transfer.kind if transfer else opcodes.kind(graph.module, instruction),
        size_bytes=transfer.size_bytes if transfer else None,
        group=transfer.group if transfer else "",
        limiting_link=transfer.limiting_link if transfer else graph.streams[sequence.problem.nodes[stall.start].stream],
        source=source or _line_of_a_reader(sequence, sources, stall.start),
        op_name=op_name,
        reason=reason,
        detail=max((share for share in shares if share.cause is reason), key=lambda share: share.each_ns).detail,
        shares_us=shares_us,
        region=stall.region,
        node=stall.start,
    )


def _line_of_a_reader(sequence: Sequence, sources: Sources, start: int) -> str:
    """The partitioner gives a weight's all-gather no line, so the work that waits for it lends one."""
    problem = sequence.problem
    waiting = [start if problem.nodes[start].partner == NONE else problem.nodes[start].partner]
    for node in waiting:
        if line := sources.of(sequence.instruction(node))[0]:
            return line
        waiting += problem.successors[node][: _MOST_READERS - len(waiting)]
    return ""
