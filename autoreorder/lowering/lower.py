"""From a prepared module and its durations to a program of scheduling problems."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.lowering import groups, iterations
from autoreorder.lowering.edges import Dependencies
from autoreorder.lowering.graph import Graph, build_graph
from autoreorder.lowering.rules import Rules
from autoreorder.lowering.sequence import Sequence, as_written, solvable_sequence
from autoreorder.lowering.storage import analyze_storage
from autoreorder.lowering.traits import Traits
from autoreorder.model.step import Call, Evaluation, Program, Region, evaluate

MAX_STEP_NS = 1 << 52  # 52 days; it keeps every sum far from overflow
MAX_TEMPORARY_BYTES = 1 << 56


class Durations(Protocol):
    def duration_ns(self, computation: Computation, instruction: Instruction) -> int: ...

    def profiled_ns(self, computation: Computation, instruction: Instruction) -> int | None: ...


@dataclass(frozen=True, eq=False)
class Lowered:
    """`sequences` and `program` run in step: callees first, the entry last."""

    module: Module
    rules: Rules
    sequences: list[Sequence]
    program: Program
    warnings: list[str]

    @cached_property
    def _program_as_written(self) -> Program:
        return tuple(replace(region, problem=as_written(region.problem)) for region in self.program)

    def as_written(self) -> Evaluation:
        return evaluate(self._program_as_written, [sequence.written_order for sequence in self.sequences])

    def baseline(self) -> Evaluation:
        """The input with its groups and hints applied."""
        return evaluate(self._program_as_written, [sequence.annotated_order() for sequence in self.sequences])


def lower(module: Module, durations: Durations, rules: Rules) -> Lowered:
    warnings: list[str] = []
    sequences = [
        solvable_sequence(graph, found, warnings) for graph, found in grouped_graphs(module, durations, rules, warnings)
    ]
    index = {sequence.graph.computation.name: i for i, sequence in enumerate(sequences)}
    runs = [0] * (len(sequences) - 1) + [1]
    regions = []
    for at, sequence in reversed(list(enumerate(sequences))):
        calls = tuple(_calls(sequence, durations, index, warnings))
        for call in calls:
            for callee in call.callees:
                runs[callee] += runs[at] * call.trips
        transfers = {i: sequence.instruction(i) for i, node in enumerate(sequence.problem.nodes) if node.stays_async}
        phases = iterations.phases(module, transfers, sequence.problem, runs[at])
        regions.append(Region(sequence.graph.computation.name, sequence.problem, calls, runs[at], phases))
    if sum(region.runs * sum(node.duration for node in region.problem.nodes) for region in regions) > MAX_STEP_NS:
        raise _too_long(module)
    return Lowered(module, rules, sequences, tuple(reversed(regions)), warnings)


def grouped_graphs(
    module: Module, durations: Durations | None, rules: Rules, warnings: list[str]
) -> Iterator[tuple[Graph, groups.Groups]]:
    """For each sequence, callees first. With no durations, all are zero."""
    storages, traits = analyze_storage(module, rules.schedule_only), Traits(module)
    if sum(storage.size for each in storages.values() for storage in each.all) > MAX_TEMPORARY_BYTES:
        raise InputError(f"{module.source}: its arrays add up to more than the limit of {MAX_TEMPORARY_BYTES:,} bytes")
    active_ids = set() if rules.ignore_groups else groups.ids_with_async_work(module)
    for computation in opcodes.sequences(module):
        dependencies = Dependencies(computation, storages[computation.name], traits, rules)
        graph = build_graph(module, dependencies, partial(_own_duration, module, durations, traits, computation))
        if sum(node.duration for node in graph.nodes) > MAX_STEP_NS:
            raise _too_long(module)
        for transfer in (each for each in computation.instructions if each.opcode in opcodes.POINT_TO_POINT):
            iterations.active_runs(module, transfer)  # so that `check` refuses a malformed value too
        yield graph, {} if rules.ignore_groups else groups.legalize(graph, active_ids, warnings)


def _too_long(module: Module) -> InputError:
    return InputError(f"{module.source}: a step would take more than the limit of {MAX_STEP_NS // 10**9:,} seconds")


def _own_duration(
    module: Module, durations: Durations | None, traits: Traits, computation: Computation, instruction: Instruction
) -> int:
    if durations is None:
        return 0
    if opcodes.sequences_run_by(module, instruction):
        return _measured(durations, traits, computation, instruction) or 0
    return durations.duration_ns(computation, instruction)


def _measured(durations: Durations, traits: Traits, computation: Computation, caller: Instruction) -> int | None:
    """A caller is priced by its contents, unless it runs on a side stream and a profile or the user has timed it."""
    if not traits.stream(caller):
        return None
    if opcodes.LATENCY_ATTRIBUTE in caller.frontend_attributes:
        return durations.duration_ns(computation, caller)
    return durations.profiled_ns(computation, caller)


def _calls(sequence: Sequence, durations: Durations, index: dict[str, int], warnings: list[str]) -> Iterator[Call]:
    graph = sequence.graph
    module, numbers = graph.module, sequence.numbers() if graph.callee_buffers else []
    for node, buffer in graph.callee_buffers.items():
        caller = graph.instructions[node]
        kind = opcodes.kind(module, caller)
        trips = opcodes.trip_count(module, opcodes.wrapped(module, caller)) if kind == "while" else 1
        if trips is None:
            warnings.append(f"{module.place(caller)}: {caller.name} has no known trip count; one iteration is assumed")
        yield Call(
            numbers[node],
            buffer,
            tuple(index[callee.name] for callee in opcodes.sequences_run_by(module, caller)),
            1 if trips is None else trips,
            is_choice=kind == "conditional",
            is_measured=_measured(durations, graph.dependencies.traits, graph.computation, caller) is not None,
        )
