"""The same program as a mixed-integer linear one, through PuLP and HiGHS. It suits a few dozen nodes.

It has no intervals: a binary orders each pair that the edges leave open, and big-M rows tie times, positions and the
life of buffers to those. Time and memory are scaled to about 1.
"""

from __future__ import annotations

import math
import tempfile
from itertools import combinations
from pathlib import Path
from typing import Any

import highspy
import numpy as np
import pulp

from autoreorder.model.problem import DONE, START, UNLIMITED, Order
from autoreorder.model.vectors import integers
from autoreorder.solvers.exact.formulation import Boolean, Formulation
from autoreorder.solvers.exact.highs import run_highs
from autoreorder.solvers.task import Task

_NODES_PER_EFFORT = 300  # of branch and bound
_TOLERANCE = 1e-8
_TRUST = 1e-6  # a dual bound is lowered by this much of its scale, for what the tolerances may have added


class Milp(Formulation):
    def __init__(self, task: Task, horizon: int) -> None:
        super().__init__(task, horizon)
        self.model = pulp.LpProblem("autoreorder", pulp.LpMinimize)
        self.is_contradictory = self.is_interrupted = False
        self.literal_count = 0
        self.scale = max(self.horizon, 1)
        self.total_bytes = max(sum(buffer.size for buffer in self.problem.buffers), 1)
        count, add = len(self.nodes), self.model.add_variable
        self.makespan = add("makespan", 0, self.horizon / self.scale)
        self.peak = add("peak", 0, min(task.memory_limit / self.total_bytes, 1))
        self.begin = [self._new_time(i, f"start_{i}") for i in range(count)]
        self.transfer = {i: self._new_time(i, f"transfer_{i}") for i in self.starts}
        self.position = [add(f"position_{i}", 0, count - 1) for i in range(count)]
        self.add_precedences()
        self.add_streams()
        self.add_memory()
        self.add_order_rules()
        self.model.setObjective(1.0 * (self.peak if task.minimize_memory else self.makespan))

    def _new_time(self, i: int, name: str) -> Any:
        return self.model.add_variable(
            name, self.heads[i] / self.scale, max(self.heads[i], self._latest(i)) / self.scale
        )

    def _latest(self, i: int) -> int:
        return int(self.horizon - self.tails[i] - self.lengths[i])

    def _main_length(self, i: int) -> int:
        return self.lengths[i] if self.nodes[i].role != START or self.nodes[i].blocks else 0

    def _separate(self, times: Any, first: int, second: int, length: int, condition: Boolean) -> None:
        """If the condition holds, `second` begins at least `length` after `first`."""
        big = max(self._latest(first) + length - self.heads[second], 0) / self.scale
        self.model += times[second] - times[first] + big * (1 - condition) >= length / self.scale

    def _follow(self, first: int, second: int, condition: Boolean) -> None:
        """Nodes of no length may share a time, so positions keep the binaries a sequence."""
        self._separate(self.begin, first, second, self._main_length(first), condition)
        self.model += self.position[second] - self.position[first] + len(self.nodes) * (1 - condition) >= 1

    def add_precedences(self) -> None:
        """A node follows its predecessors, a transfer its start, a done its transfer, and the makespan everything."""
        for i, node in enumerate(self.nodes):
            for earlier in node.predecessors:
                self._follow(earlier, i, True)
            if node.role == START:
                delay = self.transfer[i] - self.begin[i]
                self.model += delay == 0 if node.blocks else delay >= 0
            elif node.role == DONE:
                self.model += self.begin[i] >= self.transfer[node.partner] + self.lengths[node.partner] / self.scale
            own = self.transfer.get(i, self.begin[i])
            self.model += self.makespan >= own + (self.lengths[i] + self.tails[i]) / self.scale

    def add_streams(self) -> None:
        """The main stream does one thing at a time; `add_fifo` sees to the others."""
        for a, b in combinations(range(len(self.nodes)), 2):
            self.before(a, b)
        for i, at in enumerate(self.begin):  # implied, but it tightens the relaxation
            load = [(self._main_length(other) / self.scale, other) for other in range(len(self.nodes)) if other != i]
            self.model += at >= pulp.lpSum(length * self.before(other, i) for length, other in load if length)
            rest = pulp.lpSum(length * self.before(i, other) for length, other in load if length)
            self.model += self.makespan >= at + self._main_length(i) / self.scale + rest

    def add_within_peak(self, terms: list[tuple[int, Boolean]]) -> None:
        self.model += self.peak >= pulp.lpSum(size / self.total_bytes * literal for size, literal in terms)

    def new_literal(self) -> Boolean:
        self.literal_count += 1
        return self.model.add_variable(f"flag_{self.literal_count}", 0, 1, pulp.LpInteger)

    def new_ordering(self, a: int, b: int) -> Boolean:
        literal = self.model.add_variable(f"before_{a}_{b}", 0, 1, pulp.LpInteger)
        self._follow(a, b, literal)
        self._follow(b, a, 1 - literal)
        return literal

    def negated(self, literal: Boolean) -> Boolean:
        return 1 - literal

    def add_clause(self, literals: list[Boolean]) -> None:
        if literals:
            self.model += pulp.lpSum(literals) >= 1
        self.is_contradictory |= not literals

    def add_at_most(self, literals: list[Boolean], count: int) -> None:
        if literals:
            self.model += pulp.lpSum(literals) <= count

    def add_queueing(self, first: int, second: int, condition: Boolean) -> None:
        self._separate(self.transfer, first, second, self.lengths[first], condition)

    def suggest(self, order: Order, peak: int) -> None:
        """PuLP 3 cannot warm-start HiGHS, and both versions should agree. The horizon carries what the order knows."""

    def solve(self, effort: float) -> tuple[Order | None, int]:
        if self.is_contradictory:
            return None, UNLIMITED
        solver = pulp.HiGHS(
            msg=False,
            gapRel=0,
            gapAbs=0,
            threads=1,
            callbackTuple=(self._on_interrupt_check, None),
            callbacksToActivate=[highspy.cb.HighsCallbackType.kCallbackMipInterrupt],
            mip_max_nodes=max(1, int(effort * _NODES_PER_EFFORT)),
            mip_feasibility_tolerance=_TOLERANCE,
            primal_feasibility_tolerance=_TOLERANCE,
        )
        highs, values = run_highs(self.model, solver)
        status, info = highs.getModelStatus(), highs.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None, UNLIMITED
        is_optimal = status == highspy.HighsModelStatus.kOptimal
        bound = self._whole_bound(info.objective_function_value if is_optimal else info.mip_dual_bound)
        if values is None:
            return None, bound
        places = [values.get(each.name, 0) for each in self.position]
        return integers(np.argsort(places, kind="stable")), bound

    def _whole_bound(self, scaled: float) -> int:
        if not math.isfinite(scaled):
            return 0
        if self.task.minimize_memory:
            unit = math.gcd(*(buffer.size for buffer in self.problem.buffers)) or 1
            return max(0, math.ceil((scaled - _TRUST) * self.total_bytes / unit)) * unit
        return max(0, math.ceil((scaled - _TRUST) * self.scale)) * self.unit

    def _on_interrupt_check(self, _kind: Any, _message: Any, _out: Any, data_in: Any, _user: Any) -> None:
        data_in.user_interrupt = self.is_interrupted

    def interrupt(self) -> None:
        self.is_interrupted = True

    def export(self, suffix: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"model{suffix}")
            (self.model.writeMPS if suffix == ".mps" else self.model.writeLP)(str(path))
            return path.read_bytes()
