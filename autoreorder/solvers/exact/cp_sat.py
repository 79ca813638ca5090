"""The program for CP-SAT: a start time for each node, intervals on the streams, and for memory rows or a cumulative.

Time is counted in ticks, more to a unit than there are nodes, and every node holds the main stream for one tick more
than its duration. So no two nodes start together, and sorting by start time gives exactly the sequence that was solved;
the extra ticks of a whole path add up to less than a unit, and the objective rounds them away.
"""

from __future__ import annotations

import numpy as np
from ortools.sat.python import cp_model

from autoreorder.model.problem import DONE, START, UNLIMITED, Order
from autoreorder.model.timing import forwards
from autoreorder.model.vectors import integers
from autoreorder.solvers.exact.formulation import PAIRWISE_SIZE, Boolean, Formulation
from autoreorder.solvers.task import Task

_DETERMINISTIC_UNITS_PER_EFFORT = 0.1  # one unit takes about ten seconds


class CpSat(Formulation):
    def __init__(self, task: Task, horizon: int) -> None:
        super().__init__(task, horizon)
        self.model, self.solver = cp_model.CpModel(), cp_model.CpSolver()
        self.ticks = len(self.nodes) + 1
        self.end_of_time = (self.horizon + 1) * self.ticks - 1
        self.makespan = self.model.new_int_var(0, self.horizon, "makespan")
        self.begin = [self._new_time(i, f"start_{i}") for i in range(len(self.nodes))]
        self.transfer = {i: self._new_time(i, f"transfer_{i}") for i in self.starts}
        self.peak = self.model.new_int_var(0, min(task.memory_limit, sum(b.size for b in self.problem.buffers)), "peak")
        self.lifetimes: dict[tuple[int, tuple[int, ...]], tuple[cp_model.IntVar, cp_model.IntVar]] = {}
        self.add_precedences()
        self.add_streams()
        if len(self.nodes) <= PAIRWISE_SIZE:
            self.add_memory()
        elif self.may_matter(sum(self.sizes().values())):
            self.add_cumulative_memory()
        self.add_order_rules()
        self.model.minimize(self.peak if task.minimize_memory else self.makespan)

    def _new_time(self, i: int, name: str) -> cp_model.IntVar:
        earliest, latest = self.heads[i] * self.ticks, self.end_of_time - (self.tails[i] + self.lengths[i]) * self.ticks
        return self.model.new_int_var(earliest, max(earliest, latest), name)

    def _main_length(self, i: int) -> int:
        return 1 + (self.lengths[i] * self.ticks if self.nodes[i].role != START or self.nodes[i].blocks else 0)

    def add_precedences(self) -> None:
        """A node follows its predecessors, a transfer its start, a done its transfer, and the makespan everything."""
        model, end = self.model, (self.makespan + 1) * self.ticks - 1
        for i, node in enumerate(self.nodes):
            for earlier in node.predecessors:
                model.add(self.begin[i] >= self.begin[earlier] + self._main_length(earlier))
            if node.role == START:
                model.add(self.transfer[i] == self.begin[i] if node.blocks else self.transfer[i] >= self.begin[i])
                model.add(end >= self.transfer[i] + self.lengths[i] * self.ticks)
            elif node.role == DONE:
                model.add(self.begin[i] >= self.transfer[node.partner] + self.lengths[node.partner] * self.ticks)
            if not self.problem.successors[i]:
                model.add(end >= self.begin[i] + self._main_length(i))

    def add_streams(self) -> None:
        """A stream does one thing at a time."""
        interval = self.model.new_fixed_size_interval_var
        self.model.add_no_overlap(interval(at, self._main_length(i), f"run_{i}") for i, at in enumerate(self.begin))
        for stream in range(self.problem.arrays.stream_count):
            queued = [i for i in self.starts if self.nodes[i].stream == stream and self.lengths[i]]
            self.model.add_no_overlap(interval(self.transfer[i], self.lengths[i] * self.ticks, "") for i in queued)

    def add_within_peak(self, terms: list[tuple[int, Boolean]]) -> None:
        self.model.add(sum(size * literal for size, literal in terms) <= self.peak)

    def add_cumulative_memory(self) -> None:
        """The buffers alive at any time fit in the peak."""
        sizes, intervals = self.sizes(), []
        for maker, users in sizes:
            length, end = (self.model.new_int_var(1, self.end_of_time + 1, "") for _ in range(2))
            self.model.add_max_equality(end, [self.begin[user] + self._main_length(user) for user in users])
            intervals.append(self.model.new_interval_var(self.begin[maker], length, end, ""))
            self.lifetimes[maker, users] = length, end
        capacity = self.peak if self.task.minimize_memory else self.task.memory_limit
        self.model.add_cumulative(intervals, list(sizes.values()), capacity)

    def new_literal(self) -> Boolean:
        return self.model.new_bool_var("")

    def new_ordering(self, a: int, b: int) -> Boolean:
        literal = self.model.new_bool_var(f"{a}_before_{b}")
        self.model.add(self.begin[b] >= self.begin[a] + self._main_length(a)).only_enforce_if(literal)
        self.model.add(self.begin[a] >= self.begin[b] + self._main_length(b)).only_enforce_if(~literal)
        return literal

    def negated(self, literal: Boolean) -> Boolean:
        return ~literal

    def add_clause(self, literals: list[Boolean]) -> None:
        self.model.add_bool_or(literals)

    def add_at_most(self, literals: list[Boolean], count: int) -> None:
        self.model.add(sum(literals) <= count)

    def add_queueing(self, first: int, second: int, condition: Boolean) -> None:
        end = self.transfer[first] + self.lengths[first] * self.ticks
        self.model.add(self.transfer[second] >= end).only_enforce_if(condition)

    def suggest(self, order: Order, peak: int) -> None:
        """Hints a solution: the times that the order has, in ticks."""
        hint, clock = self.model.add_hint, 0
        free, begin, finish = [0] * (self.problem.arrays.stream_count + 1), [0] * len(order), [0] * len(order)
        for i in order.tolist():
            node, length = self.nodes[i], self.lengths[i] * self.ticks
            awaited = finish[node.partner] if node.role == DONE else 0
            clock, finish[i] = forwards(node, length, clock, free[node.stream], awaited)
            free[node.stream], clock = finish[i], clock + 1
            if node.role == START:
                hint(self.transfer[i], finish[i] - length)
            begin[i] = clock - self._main_length(i)
            hint(self.begin[i], begin[i])
        hint(self.makespan, max(clock, *free) // self.ticks)
        hint(self.peak, min(peak, self.task.memory_limit))
        for (a, b), literal in self._pairs.items():
            hint(literal, begin[a] < begin[b])
        for (maker, users, at), literal in self._alive.items():
            hint(literal, begin[maker] <= begin[at] <= max(begin[user] for user in users))
        for (maker, users), (length, end) in self.lifetimes.items():
            last = max(begin[user] + self._main_length(user) for user in users)
            hint(end, last)
            hint(length, last - begin[maker])

    def solve(self, effort: float) -> tuple[Order | None, int]:
        parameters = self.solver.parameters
        parameters.num_workers = 1  # several would race
        parameters.max_deterministic_time = effort * _DETERMINISTIC_UNITS_PER_EFFORT
        parameters.catch_sigint_signal = False  # it would take Python's handler away for good
        # On models this small, these cost more than they save.
        parameters.linearization_level = parameters.cp_model_probing_level = parameters.symmetry_level = 0
        # With sizes of gigabytes, the presolve of OR-Tools 9.15 cuts off solutions, or calls the model infeasible.
        parameters.cp_model_presolve = False
        status = self.solver.solve(self.model)
        if status == cp_model.MODEL_INVALID:
            raise AssertionError(f"CP-SAT refuses our model: {self.model.validate()}")
        if status == cp_model.INFEASIBLE:
            return None, UNLIMITED
        bound = int(self.solver.response_proto.inner_objective_lower_bound) * (
            1 if self.task.minimize_memory else self.unit
        )
        if status == cp_model.UNKNOWN:
            return None, 0
        return integers(np.argsort([self.solver.value(at) for at in self.begin])), bound

    def interrupt(self) -> None:
        self.solver.stop_search()

    def export(self, suffix: str) -> bytes:
        return str(self.model.proto).encode()
