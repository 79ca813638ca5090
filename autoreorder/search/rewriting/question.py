"""Puts a lowered step to the program that chooses, and reads its answer back as a stage and an order to start from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from autoreorder.goal import Goal
from autoreorder.hlo import streams
from autoreorder.lowering.edges import Dependencies
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.storage import analyze_storage
from autoreorder.lowering.traits import Traits
from autoreorder.model.construct import construct
from autoreorder.model.problem import DONE, NONE, UNLIMITED, Integers, Order
from autoreorder.model.step import StepSchedule
from autoreorder.rewrites.candidates import OFFLOAD, RECOMPUTE
from autoreorder.rewrites.copies import Copy, Reader
from autoreorder.search.rewriting.survey import Places, Survey
from autoreorder.solvers.choice.timeline import Link, Return, Timeline
from cost_models import host_copy_us

_MOST_SEQUENCES = 24  # those with the highest peaks; the others keep their memory
_SMALLEST_PART = 4000  # of the peak: a smaller array is not worth a variable
_STREAMS = (streams.TO_HOST, streams.FROM_HOST)
_NUDGE = 1e-8  # of a position: transfers that start at one place go in the order of their dones

Priorities = dict[tuple[str, str, bool], float]  # by computation, instruction and whether the node is a done


class StepSurvey:
    def __init__(self, lowered: Lowered, schedule: StepSchedule, goal: Goal, with_arrays: bool) -> None:
        self.lowered, self.schedule, self.goal = lowered, schedule, goal
        self.places = list(map(Places, lowered.sources, schedule.schedules))
        self.problems = _highest_problems(schedule)  # by timeline
        storages, traits = (
            analyze_storage(lowered.module, lowered.target.hosts_must_agree),
            Traits(lowered.module, lowered.target),
        )
        least_bytes = max(schedule.peak // _SMALLEST_PART, 1) if with_arrays else UNLIMITED
        self.surveys = []
        for places in (self.places[index] for index in self.problems):
            computation = places.source.computation
            dependencies = Dependencies(computation, storages[computation.name], traits, lowered.target)
            self.surveys.append(Survey(places, dependencies, goal, least_bytes))
        self.timeline_of = {survey.computation.name: at for at, survey in enumerate(self.surveys)}

    @cached_property
    def links(self) -> tuple[Link, Link]:
        cluster, all_gpus = self.lowered.target.cluster, self.lowered.durations.device_count > 1
        to_host, from_host = (
            Link(
                cluster.host_copy_gb_per_s(to_host=to_host, all_gpus=all_gpus),
                round(1000 * host_copy_us(cluster, 0, to_host=to_host, all_gpus=all_gpus)),
            )
            for to_host in (True, False)
        )
        return to_host, from_host

    def timelines(self, cautious: StepSchedule) -> tuple[Timeline, ...]:
        """The host link is timed by `cautious`, which has the same orders."""
        timed = list(map(Places, self.lowered.sources, cautious.schedules))
        to_host, from_host = (_link_use(timed, stream) for stream in _STREAMS)
        found = []
        for index, survey in zip(self.problems, self.surveys, strict=True):
            places, problem = survey.places, self.schedule.schedules[index].problem
            memory, calls = places.schedule.memory.copy(), []
            for call in (call for call in problem.calls if problem.nodes[call.node].runs_on_main_stream):
                position = places.position[call.node]
                if inside := [callee for callee in call.callees if callee in self.problems]:
                    memory[position] -= problem.buffers[call.buffer].size
                    calls += [(int(position), self.problems.index(callee)) for callee in inside]
            (idle_out, booked_out), (idle_in, booked_in) = to_host[index], from_host[index]
            idle, booked = (idle_out, idle_in), (booked_out, booked_in)
            arrays, works = tuple(survey.arrays), tuple(survey.works)
            found.append(Timeline(memory, places.clock, idle, booked, tuple(calls), problem.runs, arrays, works))
        return tuple(found)

    def copies(self, returns: Sequence[Return]) -> tuple[Copy, ...]:
        """One for each return that is no move."""
        number = {at: copy for copy, at in enumerate(at for at, each in enumerate(returns) if not each.is_move)}
        found = []
        for each in (each for each in returns if not each.is_move):
            survey = self.surveys[each.timeline]
            readers: list[tuple[int, Reader]] = [(a, survey.places.instructions[at].name) for a, at in each.readers]
            readers += [(array, number[other]) for array, other in each.feeds]
            maker, kind = survey.values[readers[0][0]].maker, OFFLOAD if each.work == NONE else RECOMPUTE
            by_path = tuple((survey.values[array].path, reader) for array, reader in readers)
            found.append(Copy(kind, survey.computation.name, maker, by_path))
        return tuple(found)

    def priorities(self, returns: Sequence[Return] = (), added: Sequence[Sequence[str]] = ()) -> Priorities:
        """The present order, with the instructions of each copy where its return wants them."""
        found: Priorities = {}
        for places in self.places:
            name, roles = places.source.computation.name, places.schedule.problem.arrays.role[places.schedule.order]
            for position, (held, role) in enumerate(zip(places.instructions, roles.tolist(), strict=True)):
                found[name, held.name, role == DONE] = position
        new = iter(added)
        for each in returns:
            survey = self.surveys[each.timeline]
            names = survey.names_of(each.work) if each.is_move else next(new)
            for name, is_done, wanted in _wanted_places(each, names):
                found[survey.computation.name, name, is_done] = wanted
        return found


def _link_use(timed: list[Places], stream: str) -> list[tuple[Integers, Sequence[int]]]:
    """By problem: the idle clock of one direction of the host link, less what callees use, and its bookings."""
    found: list[tuple[Integers, Sequence[int]]] = []
    totals: dict[int, int] = {}
    for index, places in enumerate(timed):
        busy, begins = places.link_use(stream)
        own_idle = places.clock - busy
        for call in places.schedule.problem.calls:
            busy[places.position[call.node] + 1 :] += replace(call, overhead=0).time(totals)
        totals[index], idle = int(busy[-1]), np.maximum.accumulate(places.clock - busy)
        before = np.searchsorted(own_idle, begins, "right") - 1
        found.append((idle, (begins + (idle - own_idle)[before]).tolist()))
    return found


def _wanted_places(each: Return, names: Sequence[str]) -> Iterator[tuple[str, bool, float]]:
    """Before one position, stores are done first, which frees memory for the loads and clones that follow."""
    if each.work == NONE:
        (start, stored), loaded = each.store, each.position
        places = start - 0.9 + stored * _NUDGE, stored - 0.8, each.start - 0.7 + loaded * _NUDGE, loaded - 0.6
        yield from zip(names, (False, True, False, True), places, strict=True)
    else:
        yield names[0], False, each.start - 0.5
        yield names[-1], True, each.position - 0.5


def orders_by(priorities: Priorities, lowered: Lowered) -> list[Order]:
    """The parts of a collective have its priority, and anything else that is new follows what is written before it.

    No node waits for a predecessor that is wanted later.
    """
    orders = []
    for problem, source in zip(lowered.step, lowered.sources, strict=True):
        wished, before = [0.0] * len(problem), -1.0
        for node in source.input_order.tolist():
            instruction, is_done = source.instruction(node), problem.nodes[node].role == DONE
            key = source.computation.name, instruction.name, is_done
            if key not in priorities:
                key = source.computation.name, instruction.name.rpartition(".part")[0], is_done
            wished[node] = before = priorities.get(key, before)
        for node in reversed(range(len(problem))):
            for earlier in problem.nodes[node].predecessors:
                wished[earlier] = min(wished[earlier], wished[node])
        orders.append(construct(problem, wished))
    return orders


def _highest_problems(schedule: StepSchedule) -> list[int]:
    """Callees first. A callee on a side stream is left out, since its temporaries last until its done."""
    found, reached = list[int](), {len(schedule.step) - 1}
    while reached and len(found) < _MOST_SEQUENCES:
        found.append(max(reached, key=lambda index: (schedule.schedules[index].peak, index)))
        problem = schedule.step[found[-1]]
        on_main = (call for call in problem.calls if problem.nodes[call.node].runs_on_main_stream)
        reached.update(callee for call in on_main for callee in call.callees if schedule.step[callee].runs)
        reached.difference_update(found)
    return sorted(found)
