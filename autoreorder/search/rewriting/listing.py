"""Lists the rewrites of a stage, with their bytes, their cost and the user's source lines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autoreorder.hlo.module import Instruction
from autoreorder.report.explain.sources import Sources
from autoreorder.rewrites.candidates import OFFLOAD, Candidate
from autoreorder.rewrites.copies import Copy
from autoreorder.rewrites.records import Rewrite
from autoreorder.rewrites.stages import Stage
from autoreorder.search.rewriting.question import StepSurvey
from autoreorder.solvers.choice.timeline import FROM_HOST, TO_HOST


def listed(stage: Stage, added: Sequence[Sequence[str]], step: StepSurvey) -> Iterator[Rewrite]:
    """`step` is the survey of the module before the stage."""
    module = step.lowered.module
    sources, runs = Sources(module), {problem.name: problem.runs for problem in step.lowered.step}

    def instruction(computation: str, name: str) -> Instruction:
        return module.computations[computation].by_name[name]

    for each, names in zip(stage.candidates, added, strict=False):
        is_stack = each.kind == OFFLOAD
        cost = _stack_time(each, step, runs) if is_stack else _launch_time(each, step) * runs[each.computation]
        place = sources.of(instruction(*each.writer or (each.computation, each.instruction)))
        yield Rewrite(
            each.kind, each.computation, each.instruction, each.size_bytes, cost / 1000, *place, is_stack, tuple(names)
        )
    for copy, names in zip(stage.copies, added[len(stage.candidates) :], strict=True):
        maker = instruction(copy.computation, copy.instruction)
        size = sum(maker.shape.at(path).size_bytes for path in {path for path, _ in copy.readers})
        cost = _copy_time(copy, size, step) * runs[copy.computation]
        yield Rewrite(
            copy.kind, copy.computation, maker.name, size, cost / 1000, *sources.of(maker), added=tuple(names)
        )


def _stack_time(stack: Candidate, step: StepSurvey, runs: dict[str, int]) -> int:
    return sum(
        runs[computation] * step.links[TO_HOST if to_host else FROM_HOST].duration(size)
        for computation, size, to_host, _ in stack.transfers
    )


def _launch_time(split: Candidate, step: StepSurvey) -> int:
    parts = len(step.lowered.module.computations[split.computation].by_name[split.instruction].operands)
    return (parts - 1) * round(1000 * step.lowered.target.cluster.collective_launch_us)


def _copy_time(copy: Copy, size: int, step: StepSurvey) -> int:
    if copy.kind == OFFLOAD:
        return sum(link.duration(size) for link in step.links)
    survey = step.surveys[step.timeline_of[copy.computation]]
    node = survey.places.node(survey.flow.work_of(copy.instruction))
    return survey.places.schedule.problem.nodes[node].duration
