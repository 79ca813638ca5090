"""Finds a plan's order in the module that the compiler shows. Nothing here may import a solver."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.hlo.replica_groups import device_count
from autoreorder.hlo.structure import Structure, numbered, structures
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.construct import construct
from autoreorder.model.problem import DONE, KERNEL, Order, Problem
from autoreorder.rewrites.stages import Stage
from autoreorder.search.plans.plan import SOURCE_DIGITS, START_MARK, TWIN_MARK, Plan, full_steps
from autoreorder.search.plans.stages import rewritten
from autoreorder.target import Target

_Spans = dict[str, deque[tuple[float, float]]]  # by step: where each instruction with it begins and ends

_AT_ONCE = -1.0  # the priority of what a plan does not list: barriers and views


def planned_rewrites(plan: Plan, module: Module, target: Target) -> tuple[Module, tuple[Stage, ...]]:
    """The module after the rewrites of a plan that has some, and those."""
    try:
        module, stages = rewritten(module, plan.stages, target)
        if reason := _first_difference(structures(module), plan.rewritten_sequences):
            raise InputError(f"after them {reason}")
    except InputError as error:
        remedy = "If it was made from a final dump, make it from the module that `dump_to` saves"
        raise InputError(f"{plan.source}: the plan's rewrites do not fit: {error}. {remedy}") from None
    return module, stages


def planned_orders(plan: Plan, lowered: Lowered) -> list[Order]:
    """The legal orders that are closest to those of a plan that fits."""
    orders, found = [], structures(lowered.module)
    sequences, keys = plan.rewritten_sequences if plan.stages else plan.sequences, (each.key for each in found)
    for problem, source, structure, key in zip(
        lowered.step, lowered.sources, found, numbered(keys, TWIN_MARK), strict=True
    ):
        begins, ends = _planned_spans(problem, source, structure, sequences.get(key) or sequences[structure.key])
        if (lost := _lost_overlap(problem, begins, ends)) is not None:
            collective = source.instruction(lost)
            raise InputError(
                f"{plan.source}: the plan overlaps {collective.name}, which is synchronous in this compile; make the "
                f"plan with --force-sync {opcodes.kind(lowered.module, collective)}, or let XLA make it asynchronous"
            )
        orders.append(construct(problem, begins))
    return orders


def choose_plan(module: Module, plans: Sequence[Plan]) -> Plan:
    """If none fits, the error is about the one that comes nearest."""
    devices, found = device_count(module), structures(module)
    plan = max(plans, key=lambda p: (found[-1].key in p.sequences, p.devices == devices, p.module == module.name))
    reason = _first_difference(found, plan.sequences)
    if plan.devices != devices:
        reason = f"it was made for {plan.devices} devices, and this module has {devices}"
    if reason:
        raise InputError(f"{plan.source}: the plan is for another program ({plan.module}): {reason}")
    return plan


def _first_difference(found: list[Structure], sequences: dict[str, str]) -> str:
    planned = {step[:SOURCE_DIGITS] for steps in sequences.values() for step in steps.split()}
    for structure in found:
        for name, source in structure.sources.items():
            if source[:SOURCE_DIGITS] not in planned:
                stranger = structure.computation.by_name[name]
                return f"it has nothing like {name}, a {stranger.opcode} of shape {stranger.shape.text:.100}"
    is_whole = all(structure.key in sequences for structure in found)
    return "" if is_whole else "it has instructions that this module lacks"


def _planned_spans(
    problem: Problem, source_map: SourceMap, structure: Structure, planned: str
) -> tuple[list[float], dict[int, float]]:
    """Where in the plan each node begins, and where it ends."""
    spans, steps = _spans(planned.split()), full_steps(structure)
    begins: list[float] = []
    ends: dict[int, float] = {}
    for number, node in enumerate(problem.nodes):
        name = source_map.instruction(number).name
        begin = ends[number] = _AT_ONCE
        if node.role == DONE:
            begin = ends[node.partner]
        elif twins := _planned_as(spans, steps.get(name, "")):
            begin, ends[number] = twins.popleft() if len(twins) > 1 else twins[0]
        begins.append(begin)
    return begins, ends


def _planned_as(spans: _Spans, step: str) -> deque[tuple[float, float]] | None:
    """Only rematerialized copies have uses that the plan lacks. Before version 3, exact twins shared a step."""
    return spans.get(step) or spans.get(step.partition(TWIN_MARK)[0]) or spans.get(step[:SOURCE_DIGITS])


def _lost_overlap(problem: Problem, begins: list[float], ends: dict[int, float]) -> int | None:
    """The command line may make a collective asynchronous, but the pass cannot. The order might then be a loss."""
    kernels = sorted(begin for begin, node in zip(begins, problem.nodes, strict=True) if node.role == KERNEL)
    blocking = (number for number, node in enumerate(problem.nodes) if node.blocks)
    return next((i for i in blocking if bisect_right(kernels, begins[i]) < bisect_left(kernels, ends[i])), None)


def _spans(steps: list[str]) -> _Spans:
    """Where each step begins and ends. Under a source digest alone stands the first that has it."""
    spans: _Spans = defaultdict(deque)
    started: dict[str, deque[int]] = defaultdict(deque)
    for at, step in enumerate(steps):
        if step.endswith(START_MARK):
            started[step.removesuffix(START_MARK)].append(at)
            continue
        spans[step].append((started[step].popleft() if started[step] else at, at + 0.5))
        spans.setdefault(step[:SOURCE_DIGITS], deque([spans[step][0]]))
    return spans
