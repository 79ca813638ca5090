"""What a trial compile's module costs: as XLA ordered it, in our order, and by the marks of the survey."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from autoreorder import search
from autoreorder.allocation.allocator import footprint_of
from autoreorder.allocation.device_memory import device_memory, host_state_bytes
from autoreorder.compiler.remat.menu import Prices
from autoreorder.durations.table import Kind
from autoreorder.errors import NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.hlo.loops import with_trip_counts
from autoreorder.hlo.module import Module
from autoreorder.hlo.sources import Sources
from autoreorder.job.remat.messages import MADE, REDONE, Cost
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.overlap import step_bound
from autoreorder.report.describe import describe
from autoreorder.target import Target

_MARK = re.compile(rf"({MADE}|{REDONE})(\d+)_")


@dataclass(frozen=True, eq=False)
class Measured:
    """Sizes are those on which all hosts agree."""

    module: Module
    target: Target

    @cached_property
    def lowered(self) -> Lowered:
        return lower(with_trip_counts(self.module, dict(self.target.trip_count), must_match=False), self.target)

    @cached_property
    def in_xlas_order(self) -> Cost:
        footprint = footprint_of(self.module, self.target, agreed_workspaces=True)
        step_us = self.lowered.as_written().time / 1000
        return Cost(step_us=step_us, temporary_bytes=footprint.temporary_bytes, host_bytes=footprint.host_bytes)

    @property
    def bound_us(self) -> float:
        return step_bound(self.lowered.step) / 1000

    def limit_bytes(self, goal: Goal) -> int | None:
        if goal.memory_limit == "input":
            return self.in_xlas_order["temporary_bytes"]
        if isinstance(goal.memory_limit, str):
            return device_memory(self.module, self.target).room_bytes
        return goal.memory_limit

    def spare_host_bytes(self, goal: Goal, unlimited: int) -> int:
        """The step's own arrays on the host lie in the pinned pool too."""
        pool, limit = self.target.host_pool_bytes, goal.host_memory_limit
        amounts = [unlimited if pool is None else pool - host_state_bytes(self.module)]
        amounts += [limit] if isinstance(limit, int) else []
        return max(min(amounts) - self.in_xlas_order["host_bytes"], 0) if "offload" in goal.rewrite else 0

    def in_our_order(self, goal: Goal) -> Cost:
        """The best that the search finds, within the limit or not."""
        try:
            found = describe(search.run(self.module, goal, self.target)).output
        except NoLegalOrderError:
            return self.in_xlas_order
        return Cost(step_us=found.step_us, temporary_bytes=found.temporary_bytes, host_bytes=found.host_bytes)

    def prices(self, gathers: set[int]) -> Prices:
        """A gather that XLA inserted is left out, since the gradient needs its result in any case. `gathers` are the
        marks of those that the program asks for. The forward pass counts with its kernels alone."""
        durations, sources, cluster = self.lowered.durations, Sources(self.lowered.module), self.target.cluster
        times = {MADE: Counter[int](), REDONE: Counter[int]()}
        for computation in (source.computation for source in self.lowered.sources):
            for each in computation.instructions:
                if not (work := durations.work(computation, each)) or work.kind is Kind.CALL:
                    continue
                is_gather = work.transfer is not None and work.transfer.kind == "all-gather"
                results = len([*each.shape.leaves()]) if each.opcode == "fusion" else 1  # it has the mark of only one
                marks = _MARK.findall(sources.op_name(each))
                is_again = any(kind == REDONE for kind, _ in marks)
                for kind, mark in marks[:1] if not is_again else [each for each in marks if each[0] == REDONE]:
                    if (not is_gather or int(mark) in gathers) if is_again else not work.transfer:
                        times[kind][int(mark)] += work.duration_ns * durations.runs.get(computation.name, 0) // results
        ns_per_byte = 1 / (cluster.hbm_gb_per_s * cluster.hbm_efficiency)
        return Prices(dict(times[MADE]), dict(times[REDONE]), ns_per_byte, round(1000 * cluster.kernel_launch_us))


def quick(goal: Goal, limit_bytes: int | None, may_rewrite: bool) -> Goal:
    rewrite = goal.rewrite if may_rewrite else ()
    return replace(goal, memory_limit=limit_bytes, rewrite=rewrite, effort="low", solver="auto")
