"""What the search proposes and prices: stages of rewrites, and an order for each sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autoreorder.allocation.allocator import Allocator
from autoreorder.allocation.assignment import Allocation, Footprint
from autoreorder.figures import Figures
from autoreorder.hlo.module import Module
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.lending import framed, with_lending
from autoreorder.model.overlap import with_slowdown
from autoreorder.model.problem import FREE, NETWORK, NONE, Order, Problem
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.model.vectors import Integers
from autoreorder.rewrites.records import Rewrite, Round
from autoreorder.rewrites.stages import Stage

LINK_MARGIN = 1.05  # traced host copies on an H100 are within 5% of the model's


@dataclass(frozen=True, eq=False)
class Rewritten:
    """The input after some stages, or none. It holds all that is worked out once for every order of that module."""

    lowered: Lowered
    origin: Module  # what the first stage was applied to
    stages: tuple[Stage, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()  # one for each edit and copy of the stages
    rounds: tuple[Round, ...] = ()
    cautious_start: int = 0  # the time, on the cautious machine, of the order that the rewrites began with

    @property
    def has_rewrites(self) -> bool:
        """A stage with nothing in it only lifts the barriers."""
        return any(stage.candidates or stage.copies for stage in self.stages)

    @cached_property
    def allocator(self) -> Allocator:
        """For decisions. It has the workspace sizes that all hosts agree on, where they must."""
        return Allocator(self.lowered, self.lowered.target, self.lowered.target.hosts_must_agree)

    @cached_property
    def legal_orders(self) -> list[Order]:
        return self.lowered.legal_orders()

    @cached_property
    def lending_step(self) -> Step:
        return with_lending(self.lowered.step)

    @cached_property
    def cautious_step(self) -> Step:
        """On a machine where overlap is free, and work on side streams, such as host copies, takes a little longer.

        Rewrites fill the host link, and spend all the time that they are allowed. On the stated machine alone, they
        would count on kernels being slowed by collectives, and on the link's exact rate. Both are uncertain.
        """
        return tuple(map(_with_margin, with_slowdown(self.lowered.step, FREE)))

    def lower(self, module: Module) -> Lowered:
        return lower(module, self.lowered.target, self.lowered.profile)

    def in_orders(self, orders: Sequence[Order]) -> Candidate:
        return Candidate(self, simulate_step(self.lowered.step, orders))


@dataclass(frozen=True, eq=False)
class Candidate:
    rewritten: Rewritten
    schedule: StepSchedule

    @property
    def time(self) -> int:
        return self.schedule.time

    @property
    def peak(self) -> int:
        """Of live bytes less what loops lend. They guide the solvers, since a move can be priced quickly in them."""
        return self.lending.peak

    @cached_property
    def lending(self) -> StepSchedule:
        step, lending = self.schedule.step, self.rewritten.lending_step
        if not any(problem.carries for problem in step):
            return self.schedule
        return simulate_step(lending, framed(step, self.schedule.orders))

    @cached_property
    def memory(self) -> list[Integers]:
        """By problem and position, as `peak` counts it, but without the callees that run on the main stream."""
        found = []
        for problem, schedule in zip(self.schedule.step, self.lending.schedules, strict=True):
            memory, framing = schedule.memory - sum(each.size for each in problem.carries), bool(problem.carries)
            for call in (
                each for each in schedule.problem.calls if schedule.problem.nodes[each.node].runs_on_main_stream
            ):
                memory[schedule.position[call.node]] -= schedule.problem.buffers[call.buffer].size
            found.append(memory[framing : len(memory) - framing])
        return found

    @property
    def nodes(self) -> int:
        return sum(map(len, self.schedule.step))

    @cached_property
    def allocation(self) -> Allocation:
        """XLA's, which has the last word."""
        return self.rewritten.allocator.allocation(self.schedule.orders)

    @cached_property
    def footprint(self) -> Footprint:
        """With this host's own workspaces: for figures, and never for a decision."""
        allocator = self.rewritten.allocator
        return self.allocation.footprint if allocator.has_real_sizes else allocator.real.footprint(self.schedule.orders)

    @cached_property
    def cautious(self) -> StepSchedule:
        return simulate_step(self.rewritten.cautious_step, self.schedule.orders)

    def in_orders(self, orders: Sequence[Order]) -> Candidate:
        is_same = all((a == b).all() for a, b in zip(orders, self.schedule.orders, strict=True))
        return self if is_same else self.rewritten.in_orders(orders)


def figures_of(schedule: StepSchedule, footprint: Footprint) -> Figures:
    times = schedule.time / 1000, schedule.exposed / 1000
    sizes = {"live_bytes": schedule.peak, "host_bytes": footprint.host_bytes}
    return Figures(*times, footprint.temporary_bytes, **sizes, overlap_us=schedule.slowed / 1000)


def _with_margin(problem: Problem) -> Problem:
    stream = problem.table["stream"]
    aside = np.flatnonzero((stream != NONE) & (stream != NETWORK) & (problem.table["communicates"] == 0)).tolist()
    return problem.with_durations({i: round(int(problem.durations[i]) * LINK_MARGIN) for i in aside})
