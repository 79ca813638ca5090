"""The rules of an order as clauses over "a runs before b". Both exact back ends build on these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import combinations, pairwise, permutations
from math import gcd
from typing import Any

from autoreorder.model.bounds import heads_and_tails
from autoreorder.model.problem import EARLY, NONE, START, UNLIMITED, Order
from autoreorder.solvers.task import Task

Boolean = Any  # a back end's 0/1 expression, or a bool where the edges decide
Sizes = dict[tuple[int, tuple[int, ...]], int]  # of all the buffers with one maker and the same users
PAIRWISE_SIZE = 200  # nodes, up to which memory is stated for each pair. That solves far faster, but is quadratic


class Formulation(ABC):
    """`horizon` is a time that need not be exceeded. Times are counted in `unit`, the durations' common divisor."""

    def __init__(self, task: Task, horizon: int) -> None:
        self.task, self.problem, self.nodes = task, task.problem, task.problem.nodes
        self.unit = gcd(*(node.duration for node in self.nodes)) or 1
        self.horizon = horizon // self.unit
        self.lengths = [node.duration // self.unit for node in self.nodes]
        self.heads, self.tails = ((each // self.unit).tolist() for each in heads_and_tails(self.problem))
        self.starts = [i for i, node in enumerate(self.nodes) if node.role == START]
        self._ancestors: list[int] = []  # bit sets
        for node in self.nodes:
            self._ancestors.append(0)
            for earlier in node.predecessors:
                self._ancestors[-1] |= self._ancestors[earlier] | 1 << earlier
        self._pairs: dict[tuple[int, int], Boolean] = {}
        self._alive: dict[tuple[int, tuple[int, ...], int], Boolean] = {}  # by maker, users and the node that runs

    @abstractmethod
    def new_literal(self) -> Boolean: ...

    @abstractmethod
    def new_ordering(self, a: int, b: int) -> Boolean:
        """A literal that is true if a runs before b, and false if b runs before a."""

    @abstractmethod
    def negated(self, literal: Boolean) -> Boolean: ...

    @abstractmethod
    def add_clause(self, literals: list[Boolean]) -> None: ...

    @abstractmethod
    def add_at_most(self, literals: list[Boolean], count: int) -> None: ...

    @abstractmethod
    def add_within_peak(self, terms: list[tuple[int, Boolean]]) -> None:
        """The sizes whose literals hold add up to no more than the peak."""

    @abstractmethod
    def add_queueing(self, first: int, second: int, condition: Boolean) -> None:
        """If the condition holds, the second transfer begins after the first one ends."""

    @abstractmethod
    def suggest(self, order: Order, peak: int) -> None:
        """Offers a solution to start from."""

    @abstractmethod
    def solve(self, effort: float) -> tuple[Order | None, int]:
        """An order, and a bound on the task's goal, time or peak. UNLIMITED means that no order meets its limits.

        `effort` 1 is about a second's work. It is counted, not timed.
        """

    @abstractmethod
    def interrupt(self) -> None: ...

    @abstractmethod
    def export(self, suffix: str) -> bytes: ...

    def before(self, a: int, b: int) -> Boolean:
        if a > b:
            return self.no(self.before(b, a))
        if a == b or self._precedes(a, b):
            return a != b
        if (a, b) not in self._pairs:
            self._pairs[a, b] = self.new_ordering(a, b)
        return self._pairs[a, b]

    def no(self, literal: Boolean) -> Boolean:
        return not literal if isinstance(literal, bool) else self.negated(literal)

    def require_any(self, *literals: Boolean) -> None:
        if not any(literal is True for literal in literals):
            self.add_clause([literal for literal in literals if literal is not False])

    def sizes(self) -> Sizes:
        sizes: Sizes = {}
        for size, maker, users in self.problem.buffers:
            sizes[maker, users] = sizes.get((maker, users), 0) + size
        return {life: size for life, size in sizes.items() if size}

    def may_matter(self, size: int) -> bool:
        return self.task.minimize_memory or size > self.task.memory_limit

    def add_memory(self) -> None:
        """Wherever a buffer is made, all that are alive fit in the peak."""
        sizes = self.sizes()
        for at in sorted({maker for maker, _ in sizes}):
            lives = [
                (maker, users)
                for maker, users in sizes
                if not self._precedes(at, maker) and not all(self._precedes(user, at) for user in users)
            ]
            if self.may_matter(sum(sizes[life] for life in lives)):
                self.add_within_peak([(sizes[life], self._is_alive(*life, at)) for life in lives])

    def _is_alive(self, maker: int, users: tuple[int, ...], at: int) -> Boolean:
        is_made = self.no(self.before(at, maker))
        if any(user == at or self._precedes(at, user) for user in users):
            return is_made
        needs = [self.no(self.before(user, at)) for user in users if not self._precedes(user, at)]
        if is_made is True and len(needs) == 1:
            return needs[0]
        is_alive = self._alive[maker, users, at] = self.new_literal()
        for need in needs:
            self.require_any(is_alive, self.no(is_made), self.no(need))
        return is_alive

    def _precedes(self, a: int, b: int) -> bool:
        """By the edges alone."""
        return bool(self._ancestors[b] >> a & 1)

    def add_order_rules(self) -> None:
        self.add_fifo()
        self.add_groups()
        self.add_hints()
        self.add_in_flight_limit()
        self.add_lanes()

    def add_fifo(self) -> None:
        """A stream runs its transfers in the order of their starts."""
        for a, b in combinations(self.starts, 2):
            if self.nodes[a].stream != self.nodes[b].stream:
                continue
            done = self.nodes[a].partner
            if done == NONE or not self._precedes(done, b):
                self.add_queueing(a, b, self.before(a, b))
            if self.before(b, a) is not False:
                self.add_queueing(b, a, self.before(b, a))

    def add_groups(self) -> None:
        """A stranger runs before all of a group's members, or after all."""
        for group in range(self.problem.arrays.group.max() + 1):
            members = [i for i, node in enumerate(self.nodes) if node.group == group]
            for stranger in (i for i, node in enumerate(self.nodes) if node.group != group):
                for a, b in pairwise([*members, members[0]]):
                    self.require_any(self.before(a, stranger), self.before(stranger, b))

    def add_hints(self) -> None:
        """What precedes an early node outranks it, or precedes one of its predecessors too. Late ones mirror that."""
        for hinted, node in enumerate(self.nodes):
            if not node.hint:
                continue
            is_early = node.hint == EARLY
            anchors = node.predecessors if is_early else self.problem.successors[hinted]
            for other, rival in enumerate(self.nodes):
                outranks = rival.hint == node.hint and (other < hinted) == is_early
                if other == hinted or outranks or other in anchors:
                    continue
                if is_early:
                    self.require_any(self.before(hinted, other), *(self.before(other, each) for each in anchors))
                else:
                    self.require_any(self.before(other, hinted), *(self.before(each, other) for each in anchors))

    def add_in_flight_limit(self) -> None:
        """No collective starts while the most allowed are in flight."""
        if self.problem.max_in_flight == UNLIMITED:
            return
        collectives = [i for i in self.starts if self.problem.arrays.is_capped[i]]
        for start in collectives:
            in_flight = []
            for other in self._windows(collectives):
                if other != start and not any(literal is True for literal in self._outside(start, other)):
                    in_flight.append(self.new_literal())
                    self.require_any(in_flight[-1], *self._outside(start, other))
            self.add_at_most(in_flight, self.problem.max_in_flight - 1)

    def add_lanes(self) -> None:
        """No collective starts while one is in flight with which it could deadlock."""
        for outer, inner in permutations([i for i in self.starts if self.nodes[i].clashes], 2):
            if self.nodes[inner].clashes_with(self.nodes[outer]) and self.problem.arrays.opens_window[outer]:
                self.require_any(*self._outside(inner, outer))

    def add_running_alone(self) -> None:
        """A collective that is synchronous, or whose window holds no work, shares time with no other."""
        starts = [i for i in self.starts if self.nodes[i].communicates]
        windows, runs_alone = set(self._windows(starts)), self.problem.arrays.runs_alone
        is_busy = {start: self._holds_work(start) for start in starts}
        for outer, inner in permutations(starts, 2):
            if outer not in windows:
                continue
            outside = self._outside(inner, outer)
            if runs_alone[inner] or (runs_alone[outer] and not self.nodes[inner].exempt):
                self.require_any(*outside)
            self.require_any(is_busy[outer], *outside)
            self.require_any(is_busy[inner], *outside)

    def _holds_work(self, start: int) -> Boolean:
        node = self.nodes[start]
        if not self.problem.arrays.runs_alone_if_idle[start] or node.partner == NONE:
            return True
        witnesses = []
        for work in (i for i, each in enumerate(self.nodes) if each.is_work and i not in (start, node.partner)):
            witnesses.append(self.new_literal())
            self.require_any(self.no(witnesses[-1]), self.before(start, work))
            self.require_any(self.no(witnesses[-1]), self.before(work, node.partner))
        is_busy = self.new_literal()
        self.require_any(self.no(is_busy), *witnesses)
        return is_busy

    def _windows(self, starts: Iterable[int]) -> Iterator[int]:
        return (i for i in starts if self.problem.arrays.opens_window[i])

    def _outside(self, node: int, start: int) -> list[Boolean]:
        """One of these holds unless the node runs between the start and its done."""
        done = self.nodes[start].partner
        return [self.before(node, start), False if done == NONE else self.before(done, node)]
