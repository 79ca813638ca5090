"""Puts an ordered step to the program that chooses rewrites, and reads its answer back as a stage and an order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autoreorder.goal import Goal
from autoreorder.hlo import streams
from autoreorder.hlo.custom_calls import is_allocation
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.sources import Sources
from autoreorder.lowering.lower import Lowered
from autoreorder.model.construct import construct
from autoreorder.model.problem import DONE, NONE, UNLIMITED, Order
from autoreorder.model.step import StepSchedule
from autoreorder.model.vectors import Integers
from autoreorder.rewrites.candidates import OFFLOAD, PARTS, RECOMPUTE, Edit, Refusal
from autoreorder.rewrites.copies import Copy, Reader
from autoreorder.rewrites.kinds import KINDS
from autoreorder.rewrites.records import Rewrite, Round
from autoreorder.rewrites.stages import Stage
from autoreorder.search.arrays import MovableArrays, Place
from autoreorder.search.candidate import Candidate, Rewritten
from autoreorder.search.ordered import SequenceOrder, StepOrder
from autoreorder.solvers.choice.choose import LinearSolver, choose
from autoreorder.solvers.choice.menu import Breadth
from autoreorder.solvers.choice.timeline import (
    FROM_HOST,
    TO_HOST,
    LinkLoad,
    MemoryChange,
    Question,
    Return,
    Switch,
    Timeline,
)

_MOST_SEQUENCES = 24  # those with the highest peaks; the others keep their memory
_SMALLEST_PART = 4000  # of the peak: a smaller array, or part of one, is not worth a variable
_NUDGE = 1e-8  # of a position: transfers that start at one place go in the order of their dones
# By effort: how large the program may be, and the work for its solver, in about seconds.
_EFFORTS = {
    "low": (Breadth(checkpoints=60, gaps=400, clones=300), 0.5),
    "normal": (Breadth(checkpoints=150, gaps=600, clones=900), 1.0),
    "high": (Breadth(checkpoints=400, gaps=2000, clones=4000), 60.0),
}

NamedPriorities = dict[tuple[str, str, bool], float]  # by computation, instruction and whether the node is a done


class Allowance(NamedTuple):
    """What a choice may spend. With a `live_limit` it seeks the least time, and otherwise the least memory."""

    time: int = UNLIMITED
    live_limit: int | None = None
    host_bytes: int = UNLIMITED
    link_share: float = 1.0  # of the host link's rate that it counts on


class Proposal:
    """Edits and plain arrays are chosen together. Where any edit is taken, the stage has only those.

    The host link is timed on the cautious machine.
    """

    def __init__(
        self, candidate: Candidate, goal: Goal, allowance: Allowance, offered: Sequence[Edit], banned: Collection[Place]
    ) -> None:
        self.candidate, self.allowance, self.offered = candidate, allowance, offered
        self.step = step = StepOrder(candidate.rewritten.lowered, candidate.schedule)
        self._problems = _highest_problems(step.schedule)  # by timeline
        self._least_bytes = max(step.schedule.peak // _SMALLEST_PART, 1)
        is_for_time = any(KINDS[each.kind].is_for_time for each in offered)
        least_bytes = UNLIMITED if is_for_time else self._least_bytes
        self._arrays = [
            MovableArrays(step.sequences[index], goal.rewrite, banned, least_bytes) for index in self._problems
        ]
        self._timeline_of = {each.computation.name: at for at, each in enumerate(self._arrays)}
        self.effects = [KINDS[each.kind].effect(each, step, offered) for each in offered]
        to_host, from_host = (
            each._replace(bytes_per_ns=each.bytes_per_ns * allowance.link_share) for each in step.links
        )
        switches = tuple(map(self._switch, range(len(offered))))
        question = Question(
            tuple(self._timelines(StepOrder(step.lowered, candidate.cautious))),
            (to_host, from_host),
            switches,
            allowance.time,
            allowance.live_limit,
            allowance.host_bytes,
            step.lowered.target.cluster.host_duplex_efficiency,
        )
        self.choice = choose(question, _backend(goal), *_EFFORTS[goal.effort])
        self._returns = self.choice.returns
        taken = self.choice.switches.items()
        chosen = tuple(replace(offered[n], parts=parts * PARTS // switches[n].parts) for n, parts in taken)
        self.stage = Stage(chosen, tuple(self._copies()))

    def carried_out(self) -> Candidate:
        """In the order that the program has in mind. It is the candidate itself if nothing was chosen."""
        old = self.candidate.rewritten
        if not (self.stage.candidates or self.stage.copies):  # instructions may still move
            return (
                self.candidate.in_orders(orders_by(self._priorities(()), old.lowered))
                if self._returns
                else self.candidate
            )
        module, added = self.stage.applied_to(old.lowered.module, old.lowered.target)
        stages = (*old.stages, self.stage) if old.has_rewrites else (self.stage,)
        rewrites, rounds = (*old.rewrites, *self._rewrites(added)), (*old.rounds, self._round())
        new = Rewritten(
            old.lower(module), old.origin, stages, rewrites, rounds, old.cautious_start or self.candidate.cautious.time
        )
        return new.in_orders(orders_by(self._priorities(added), new.lowered))

    def by_gain(self) -> list[Edit]:
        """The edits that were taken, those first that are expected to gain the most time."""
        return [self.offered[n] for n in sorted(self.choice.switches, key=lambda n: self.effects[n].time)]

    @property
    def refusals(self) -> list[Refusal]:
        return [refusal for arrays in self._arrays for refusal in arrays.refusals]

    def _round(self) -> Round:
        forecast, greedy, bound = self.choice.forecast, self.choice.greedy, self.choice.bound
        if self.allowance.live_limit is None:
            gap = 1 - bound / max(forecast.peak, 1)
        else:
            gap = (forecast.added_time - bound) / max(self.step.schedule.time, 1)
        return Round(forecast.peak, forecast.added_time / 1000, greedy.peak, greedy.added_time / 1000, gap)

    def _switch(self, number: int) -> Switch:
        """What it does in sequences that are not among the timelines is left out."""
        edit, effect, timeline = self.offered[number], self.effects[number], self._timeline_of
        spans = (MemoryChange(timeline[name], *rest) for name, *rest in effect.spans if name in timeline)
        traffic = (
            LinkLoad(timeline[name], TO_HOST if to_host else FROM_HOST, size, release, due)
            for name, to_host, size, release, due in effect.traffic
            if name in timeline
        )
        home = timeline.get(edit.computation)
        held = [] if home is None else [(home, a) for name in effect.holds for a in self._arrays[home].held_by(name)]
        rivals = (other for other, each in enumerate(self.offered[:number]) if each.place == edit.place)
        parts = PARTS if edit.is_divisible else 1
        while parts > 1 and edit.size_bytes // parts < self._least_bytes:
            parts //= 2
        return Switch(tuple(spans), effect.time, effect.host_bytes, tuple(traffic), tuple(held), tuple(rivals), parts)

    def _timelines(self, timed: StepOrder) -> Iterator[Timeline]:
        to_host, from_host = (_link_use(timed.sequences, stream) for stream in (streams.TO_HOST, streams.FROM_HOST))
        for index, movable in zip(self._problems, self._arrays, strict=True):
            order, problem = movable.order, movable.order.problem
            memory, calls = self.candidate.memory[index].copy(), []
            for call in (call for call in problem.calls if problem.nodes[call.node].runs_on_main_stream):
                position = int(order.schedule.position[call.node])
                if inside := [callee for callee in call.callees if callee in self._problems]:
                    calls += [(position, self._problems.index(callee)) for callee in inside]
                else:
                    memory[position] += self.candidate.lending.schedules[index].problem.buffers[call.buffer].size
            (idle_out, booked_out), (idle_in, booked_in) = to_host[index], from_host[index]
            idle, booked = (idle_out, idle_in), (booked_out, booked_in)
            arrays, works = tuple(movable.arrays), tuple(movable.works)
            yield Timeline(memory, order.clock, idle, booked, tuple(calls), problem.runs, arrays, works)

    def _copies(self) -> Iterator[Copy]:
        """One for each return that is no move."""
        copied = [at for at, each in enumerate(self._returns) if not each.is_move]
        number = {at: copy for copy, at in enumerate(copied)}
        for each in map(self._returns.__getitem__, copied):
            movable = self._arrays[each.timeline]
            readers: list[tuple[int, Reader]] = [(array, movable.order.names[at]) for array, at in each.readers]
            readers += [(array, number[other]) for array, other in each.feeds]
            by_path = tuple((movable.origin(array)[1], reader) for array, reader in readers)
            kind = OFFLOAD if each.work == NONE else RECOMPUTE
            yield Copy(kind, movable.computation.name, movable.origin(readers[0][0])[0], by_path)

    def _priorities(self, added: Sequence[Sequence[str]]) -> NamedPriorities:
        """The present order, with the instructions of each copy where its return wants them."""
        found, new = priorities_of(self.step), iter(added)
        for each in self._returns:
            movable = self._arrays[each.timeline]
            names = movable.names_of(each.work) if each.is_move else next(new)
            for name, is_done, wanted in _wanted_places(each, names):
                found[movable.computation.name, name, is_done] = wanted
        return found

    def _rewrites(self, added: Sequence[Sequence[str]]) -> Iterator[Rewrite]:
        """For reports, in the order of the stage."""
        computations, sources = self.step.lowered.module.computations, Sources(self.step.lowered.module)
        for number, each, names in zip(self.choice.switches, self.stage.candidates, added, strict=False):
            kind, share, effect = KINDS[each.kind], each.parts / PARTS, self.effects[number]
            where, name = each.writer or (each.computation, each.instruction)
            place = sources.of(computations[where].by_name[name])
            size, cost = round(each.size_bytes * share), effect.cost * share / 1000
            is_stack = effect.host_bytes > 0
            yield Rewrite(kind.option, *each.place[1:], size, cost, *place, is_stack, tuple(names), kind.summary)
        for copy, names in zip(self.stage.copies, added, strict=False):
            order, maker = self.step[copy.computation], computations[copy.computation].by_name[copy.instruction]
            size = sum(maker.shape.at(path).size_bytes for path in {path for path, _ in copy.readers})
            if copy.kind == OFFLOAD:
                time, summary = (
                    sum(link.duration(size) for link in self.step.links),
                    "kept on the host between its uses",
                )
            else:
                flow = flow_of(order.computation)
                start = flow.instructions[flow.start[flow.position[maker.name]]]
                time, summary = order.problem.nodes[order.node(start.name)].duration, "made again for its later uses"
            place, cost = sources.of(maker), time * order.runs / 1000
            yield Rewrite(copy.kind, copy.computation, maker.name, size, cost, *place, False, tuple(names), summary)


def priorities_of(step: StepOrder) -> NamedPriorities:
    found: NamedPriorities = {}
    for order in step.sequences:
        are_done = (order.problem.arrays.role[order.schedule.order] == DONE).tolist()
        keys = zip(order.names, are_done, strict=True)
        found |= {(order.computation.name, name, is_done): at for at, (name, is_done) in enumerate(keys)}
    return found


def orders_by(priorities: NamedPriorities, lowered: Lowered) -> list[Order]:
    """The parts of a collective have its priority, and anything else that is new follows what is written before it.

    No node waits for a predecessor that is wanted later. So a buffer that holds nothing yet is reserved at the last
    moment, whatever had its name before.
    """
    orders = []
    for problem, source in zip(lowered.step, lowered.sources, strict=True):
        wished, before = [0.0] * len(problem), -1.0
        for node in source.input_order.tolist():
            instruction, is_done = source.instruction(node), problem.nodes[node].role == DONE
            key = source.computation.name, instruction.name, is_done
            if key not in priorities:
                key = source.computation.name, instruction.name.rpartition(".part")[0], is_done
            before = before if is_allocation(instruction) else priorities.get(key, before)
            wished[node] = math.inf if is_allocation(instruction) else before
        for node in reversed(range(len(problem))):
            for earlier in problem.nodes[node].predecessors:
                wished[earlier] = min(wished[earlier], wished[node])
        orders.append(construct(problem, wished))
    return orders


def _link_use(timed: list[SequenceOrder], stream: str) -> list[tuple[Integers, Sequence[int]]]:
    """By problem: the idle clock of one direction of the host link, less what callees use, and its bookings."""
    found: list[tuple[Integers, Sequence[int]]] = []
    totals: dict[int, int] = {}
    for index, order in enumerate(timed):
        busy, begins = order.link_use(stream)
        own_idle = order.clock - busy
        for call in order.problem.calls:
            busy[order.schedule.position[call.node] + 1 :] += replace(call, overhead=0).time(totals)
        totals[index], idle = int(busy[-1]), np.maximum.accumulate(order.clock - busy)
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


def _backend(goal: Goal) -> LinearSolver | None:
    if goal.solver == "local-search":
        return None
    if goal.solver == "milp":
        from autoreorder.solvers.choice import milp

        return milp
    from autoreorder.solvers.choice import cp_sat

    return cp_sat
