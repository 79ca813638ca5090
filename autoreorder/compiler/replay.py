"""Applies a plan to the module that the compiler shows. Nothing here may import a solver."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence as Listed

from autoreorder.compiler.plans import SOURCE_DIGITS, START_MARK, USE_DIGITS, Plan
from autoreorder.compiler.structure import Structure, structures
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.replica_groups import device_count
from autoreorder.lowering.apply import apply_orders
from autoreorder.lowering.checker import find_faults_of_lowered
from autoreorder.lowering.lower import lower
from autoreorder.lowering.rules import Rules
from autoreorder.lowering.sequence import Sequence
from autoreorder.model.construct import construct
from autoreorder.model.problem import DONE, KERNEL
from autoreorder.model.step import evaluate

# A final dump has autotuned workspaces where the pass counts a fixed size, so the two peaks differ a little.
_MEMORY_TOLERANCE = 1.02
_AT_ONCE = -1.0  # the priority of what a plan does not list: barriers and views


def replay(module: Module, plans: Listed[Plan], rules: Rules, memory_limit: int | None) -> tuple[Module, Plan]:
    """The legal order that is closest to that of the plan for this module, and that plan.

    With no `memory_limit`, it may take what the input takes, or as much more as the plan was allowed.
    """
    found = {structure.computation.name: structure for structure in structures(module)}
    plan = _choose(module, list(found.values()), plans)
    lowered = lower(module, _NoDurations(), rules)
    orders = [
        construct(sequence.problem, _priorities(sequence, found[sequence.graph.computation.name], plan))
        for sequence in lowered.sequences
    ]
    reordered = apply_orders(lowered, orders)
    if faults := find_faults_of_lowered(lowered, reordered):
        raise NoLegalOrderError(f"{plan.source}: the plan's order is not legal here: {faults[0]}")
    peak = evaluate(lowered.program, orders).peak
    if memory_limit is None:
        memory_limit = int(lowered.as_written().peak * max(plan.memory_ratio, 1) * _MEMORY_TOLERANCE)
    if peak > memory_limit:
        raise NoLegalOrderError(
            f"{plan.source}: the plan's order needs {peak:,} temporary bytes here, over the limit of {memory_limit:,}"
        )
    return reordered, plan


def _choose(module: Module, found: list[Structure], plans: Listed[Plan]) -> Plan:
    """If none fits, the error is about the one that comes nearest."""
    devices = device_count(module)
    plan = max(plans, key=lambda p: (found[-1].key in p.sequences, p.devices == devices, p.module == module.name))
    reason = _first_difference(found, plan)
    if plan.devices != devices:
        reason = f"it was made for {plan.devices} devices, and this module has {devices}"
    if reason:
        raise InputError(f"{plan.source}: the plan is for another program ({plan.module}): {reason}")
    return plan


def _first_difference(found: list[Structure], plan: Plan) -> str:
    planned = {step[:SOURCE_DIGITS] for steps in plan.sequences.values() for step in steps.split()}
    for structure in found:
        for name, source in structure.sources.items():
            if source[:SOURCE_DIGITS] not in planned:
                stranger = structure.computation.by_name[name]
                return f"it has nothing like {name}, a {stranger.opcode} of shape {stranger.shape.text:.100}"
    is_whole = all(structure.key in plan.sequences for structure in found)
    return "" if is_whole else "it has instructions that this module lacks"


def _priorities(sequence: Sequence, structure: Structure, plan: Plan) -> list[float]:
    spans = _spans(plan.sequences[structure.key].split())
    priorities: list[float] = []
    ends: dict[int, float] = {}
    for number, node in enumerate(sequence.problem.nodes):
        name = sequence.instruction(number).name
        begin = ends[number] = _AT_ONCE
        if node.role == DONE:
            begin = ends[node.partner]
        elif name in structure.sources:
            source = structure.sources[name][:SOURCE_DIGITS]
            # Only rematerialized copies have uses that the plan lacks, and only exact twins share a step.
            if twins := spans.get(f"{source}.{structure.uses[name][:USE_DIGITS]}") or spans.get(source):
                begin, ends[number] = twins.popleft() if len(twins) > 1 else twins[0]
        priorities.append(begin)
    _refuse_lost_overlap(sequence, priorities, ends, plan)
    return priorities


def _refuse_lost_overlap(sequence: Sequence, begins: list[float], ends: dict[int, float], plan: Plan) -> None:
    """The command line may make a collective asynchronous, but the pass cannot. The order might then be a loss."""
    nodes = sequence.problem.nodes
    kernels = sorted(begin for begin, node in zip(begins, nodes, strict=True) if node.role == KERNEL)
    for number, node in enumerate(nodes):
        if node.blocks and bisect_right(kernels, begins[number]) < bisect_left(kernels, ends[number]):
            collective = sequence.instruction(number)
            raise InputError(
                f"{plan.source}: the plan overlaps {collective.name}, which is synchronous in this compile; make the "
                f"plan with --force-sync {opcodes.kind(sequence.graph.module, collective)}, or let XLA make it "
                "asynchronous"
            )


def _spans(steps: list[str]) -> dict[str, deque[tuple[float, float]]]:
    """Where each step begins and ends. Under a source digest alone stands the first that has it."""
    spans: dict[str, deque[tuple[float, float]]] = defaultdict(deque)
    started: dict[str, deque[int]] = defaultdict(deque)
    for at, step in enumerate(steps):
        if step.endswith(START_MARK):
            started[step.removesuffix(START_MARK)].append(at)
            continue
        spans[step].append((started[step].popleft() if started[step] else at, at + 0.5))
        spans.setdefault(step[:SOURCE_DIGITS], deque([spans[step][0]]))
    return spans


class _NoDurations:
    """Neither legality nor memory depends on time."""

    def duration_ns(self, computation: Computation, instruction: Instruction) -> int:
        return 0

    def profiled_ns(self, computation: Computation, instruction: Instruction) -> None:
        return None
