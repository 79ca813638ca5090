"""From a prepared module and its durations to a step of scheduling problems."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from autoreorder.durations.pricer import price
from autoreorder.durations.profile import Profile
from autoreorder.durations.table import Durations
from autoreorder.errors import InputError
from autoreorder.hlo.loops import run_counts, trip_count
from autoreorder.hlo.module import Instruction, Module
from autoreorder.lowering import groups, iterations
from autoreorder.lowering.edges import Dependencies, Traits
from autoreorder.lowering.graph import Graph
from autoreorder.lowering.problems import annotated_order, as_written, legal_order, solvable_problem
from autoreorder.lowering.source_map import SourceMap
from autoreorder.lowering.storage import Storages, analyze_storage
from autoreorder.lowering.timing import MAX_STEP_NS, Timing, too_long
from autoreorder.model.calls import Carry
from autoreorder.model.problem import Order, Problem
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.target import Target

MAX_TEMPORARY_BYTES = 1 << 56
_LEAST_CARRY_BYTES = 256  # XLA's alignment: a counter lends no room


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
    storages = analyze_storage(module, target.hosts_must_agree)
    if sum(sum(each.size) for each in storages.values()) > MAX_TEMPORARY_BYTES:
        raise InputError(f"{module.source}: its arrays add up to more than the limit of {MAX_TEMPORARY_BYTES:,} bytes")
    traits, timing, runs = Traits(module, target), Timing(target, durations), run_counts(module)
    active_ids = cache(lambda: groups.ids_with_async_work(module))
    step, sources, warnings = list[Problem](), list[SourceMap](), list[str]()
    index = {name: number for number, name in enumerate(storages)}
    for name, each in storages.items():
        graph = Graph(Dependencies(each, traits, target), timing.fill)
        members = {} if target.ignore_groups else groups.legalize(graph, active_ids, warnings)
        warnings += _uncounted_loops(graph)
        problem, source = solvable_problem(graph, members, warnings)
        calls = tuple(timing.calls(graph, source.folded_number[source.unfolded_input], index))
        transfers = {i: source.instruction(i) for i in problem.table["stays_async"].nonzero()[0].tolist()}
        phases = iterations.phases(module, transfers, problem, runs[name])
        problem = replace(problem, name=name, calls=calls, runs=runs[name], phases=phases, duplex=timing.duplex(graph))
        step.append(problem if problem.is_annotated else replace(problem, carries=_carries(each, source)))
        sources.append(source)
    if sum(problem.runs * int(problem.durations.sum()) for problem in step) > MAX_STEP_NS:
        raise too_long(module)
    if any(problem.collectives for problem in step):
        warnings += _opaque_calls(traits, sources)
    in_place = {each for found in storages.values() for each in found.split_in_place()}
    return Lowered(module, durations, tuple(step), sources, warnings, in_place, target, profile)


def _carries(storages: Storages, source: SourceMap) -> tuple[Carry, ...]:
    first, last = (source.folded_number[each].tolist() for each in (source.first, source.last))
    found = (
        Carry(size, tuple(last[at] for at in readers), first[maker]) for size, readers, maker in storages.carries()
    )
    return tuple(each for each in found if each.size >= _LEAST_CARRY_BYTES)


def _opaque_calls(traits: Traits, sources: list[SourceMap]) -> Iterator[str]:
    opaque = (source.computation.instructions[at] for source in sources for at in source.dependencies.opaque)
    calls = (each for each in opaque if not (traits.meets_peers(each) or traits.has_side_effect(each)))
    if targets := {each.attribute("custom_call_target") for each in calls} - {""}:
        yield (
            f"{traits.module.source}: custom calls that are not known to be pure keep their order, and gain no overlap "
            f"with a collective: {', '.join(sorted(targets))}. --pure-call names those that only compute their results"
        )


def _uncounted_loops(graph: Graph) -> Iterator[str]:
    for caller in (graph.instructions[node] for node in graph.callers):
        if trip_count(graph.module, graph.computation, caller) is None:
            yield (
                f"{graph.module.place(caller)}: {caller.name} has no known trip count; one iteration is assumed. "
                f"--trip-count {caller.name}=N sets it"
            )
