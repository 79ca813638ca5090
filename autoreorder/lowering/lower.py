"""From a prepared module and its durations to a step of scheduling problems."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from autoreorder.durations.pricer import price
from autoreorder.durations.profile import Profile
from autoreorder.durations.table import Durations
from autoreorder.errors import InputError
from autoreorder.hlo import custom_calls, opcodes
from autoreorder.hlo.loops import run_counts, trip_count
from autoreorder.hlo.module import Instruction, Module
from autoreorder.lowering import groups, iterations
from autoreorder.lowering.edges import Dependencies
from autoreorder.lowering.graph import Graph, build_graph
from autoreorder.lowering.problems import annotated_order, as_written, legal_order, solvable_problem
from autoreorder.lowering.source_map import SourceMap
from autoreorder.lowering.storage import analyze_storage
from autoreorder.lowering.timing import machine_of, timed_calls, timed_nodes
from autoreorder.lowering.traits import Traits
from autoreorder.model.problem import Order, Problem
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.target import Target

MAX_STEP_NS = 1 << 52  # 52 days; it keeps every sum far from overflow
MAX_TEMPORARY_BYTES = 1 << 56


@dataclass(frozen=True, eq=False)
class Lowered:
    """A module as a step, with a source map for each problem."""

    module: Module
    durations: Durations
    step: Step
    sources: list[SourceMap]
    warnings: list[str]
    split_in_place: set[Instruction]  # the bare all-reduces that overwrite their operands if they turn asynchronous
    target: Target
    profile: Profile | None

    @cached_property
    def _step_as_written(self) -> Step:
        return tuple(map(as_written, self.step))

    def as_written(self) -> StepSchedule:
        return simulate_step(self._step_as_written, [source.input_order for source in self.sources])

    def as_annotated(self) -> StepSchedule:
        """The input with its groups and hints applied."""
        return simulate_step(self._step_as_written, list(map(annotated_order, self.step, self.sources)))

    def legal_orders(self) -> list[Order]:
        return list(map(legal_order, self.step, self.sources))


def durations_of(module: Module, target: Target, profile: Profile | None = None) -> Durations:
    return price(
        module,
        target.cluster,
        profile,
        reprice_collectives=target.reprice_collectives,
        profile_cluster=target.profile_cluster,
        overlap=target.overlap,
    )


def lower(module: Module, target: Target, profile: Profile | None = None) -> Lowered:
    durations = durations_of(module, target, profile)
    machine, warnings = machine_of(target, durations), list[str]()
    step, sources, runs = list[Problem](), list[SourceMap](), run_counts(module)
    index, in_place, opaque = dict[str, int](), set[Instruction](), set[str]()
    for graph, members in grouped_graphs(module, target, warnings):
        graph.nodes = timed_nodes(graph, durations, machine)
        if sum(node.duration for node in graph.nodes) > MAX_STEP_NS:
            raise _too_long(module)
        warnings += _uncounted_loops(graph)
        opaque |= _opaque_targets(graph)
        problem, source = solvable_problem(graph, members, warnings)
        name = graph.computation.name
        calls = tuple(timed_calls(graph, source.folded_number[source.unfolded_input], index, durations, machine))
        transfers = {i: source.instruction(i) for i, node in enumerate(problem.nodes) if node.stays_async}
        phases = iterations.phases(module, transfers, problem, runs[name])
        index[name] = len(step)
        step.append(replace(problem, name=name, calls=calls, runs=runs[name], phases=phases))
        sources.append(source)
        in_place |= graph.dependencies.storages.split_in_place()
    if sum(problem.runs * sum(node.duration for node in problem.nodes) for problem in step) > MAX_STEP_NS:
        raise _too_long(module)
    if opaque and any(problem.collectives for problem in step):
        warnings.append(
            f"{module.source}: custom calls that are not known to be pure keep their order, and gain no overlap with "
            f"a collective: {', '.join(sorted(opaque))}. --pure-call names those that only compute their results"
        )
    return Lowered(module, durations, tuple(step), sources, warnings, in_place, target, profile)


def grouped_graphs(module: Module, target: Target, warnings: list[str]) -> Iterator[tuple[Graph, groups.Groups]]:
    """For each sequence, callees first. Its nodes have no durations yet."""
    storages, traits = analyze_storage(module, target.hosts_must_agree), Traits(module, target)
    if sum(storage.size for each in storages.values() for storage in each.all) > MAX_TEMPORARY_BYTES:
        raise InputError(f"{module.source}: its arrays add up to more than the limit of {MAX_TEMPORARY_BYTES:,} bytes")
    active_ids = set() if target.ignore_groups else groups.ids_with_async_work(module)
    for computation in opcodes.sequences(module):
        dependencies = Dependencies(computation, storages[computation.name], traits, target)
        graph = build_graph(module, dependencies)
        for transfer in (each for each in computation.instructions if each.opcode in opcodes.POINT_TO_POINT):
            iterations.active_runs(module, transfer)  # so that `check` refuses a malformed value too
        yield graph, {} if target.ignore_groups else groups.legalize(graph, active_ids, warnings)


def _opaque_targets(graph: Graph) -> set[str]:
    traits = graph.dependencies.traits
    calls = (each for each in graph.instructions if each.opcode in custom_calls.OPCODES and traits.is_opaque(each))
    unknown = (call for call in calls if not (traits.meets_peers(call) or traits.has_side_effect(call)))
    return {call.attribute("custom_call_target") for call in unknown}


def _too_long(module: Module) -> InputError:
    return InputError(f"{module.source}: a step would take more than the limit of {MAX_STEP_NS // 10**9:,} seconds")


def _uncounted_loops(graph: Graph) -> Iterator[str]:
    for caller in (graph.instructions[node] for node in graph.callee_buffers):
        if trip_count(graph.module, graph.computation, caller) is None:
            yield (
                f"{graph.module.place(caller)}: {caller.name} has no known trip count; one iteration is assumed. "
                f"--trip-count {caller.name}=N sets it"
            )
