"""The baseline that the program has to beat: wherever memory stands highest, free the cheapest bytes."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

import numpy as np

from autoreorder.model.problem import NONE
from autoreorder.model.vectors import Integers, zeros
from autoreorder.solvers.choice.decisions import IN_TRANSIT, MEMORY, QUEUED, TRACKS, Menu
from autoreorder.solvers.choice.scales import Scales, capacities
from autoreorder.solvers.choice.timeline import DIRECTIONS, TO_HOST, Forecast


class Ledger:
    """Prices a set of decisions as the program's rows do, where the main stream never stalls."""

    def __init__(self, menu: Menu) -> None:
        self.menu, self.taken = menu, dict[int, int]()  # how many times, by decision
        self.tracks = zeros(TRACKS, menu.checkpoint_count)
        self.tracks[MEMORY] = np.concatenate([each.timeline.memory[each.positions] for each in menu.checkpoints])
        self.time = self.host_size = 0
        links = menu.question.links
        self._capacities = [[capacities(each, links[d], d) for d in DIRECTIONS] for each in menu.checkpoints]

    def toggle(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.take(number, 0 if number in self.taken else self.menu.decisions[number].most)

    def take(self, number: int, times: int) -> None:
        decision, more = self.menu.decisions[number], times - self.taken.pop(number, 0)
        self.taken |= {number: times} if times else {}
        self.time += more * decision.time
        self.host_size += more * decision.host_size
        for track, first, stop, size in decision.changes:
            self.tracks[track, first:stop] += more * size

    def added_time(self) -> int:
        overruns = defaultdict[int, int](int)
        for index, free_time, times in self.menu.bottlenecks:
            overrun = round(sum(time * self.taken.get(number, 0) for number, time in times.items())) - free_time
            overruns[index] = max(overruns[index], overrun * self.menu.question.timelines[index].runs)
        return self.time + sum(overruns.values())

    def is_affordable(self) -> bool:
        question = self.menu.question
        return self.added_time() <= question.spare_time and self.host_size <= question.spare_host_size

    def trim(self, count: int) -> None:
        """To as many parts as can be afforded, and no more than meet the limit."""

        def is_too_many(parts: int) -> bool:
            self.take(count, parts - 1)
            is_enough = self.levels()[-1].max() <= (self.menu.question.memory_limit or 0)
            self.take(count, parts)
            return bool(is_enough) or not self.is_affordable()

        self.take(count, bisect_left(range(1, self.menu.decisions[count].most + 1), True, key=is_too_many))

    def levels(self) -> list[Integers]:
        """By timeline and checkpoint: the memory, with the peaks of callees."""
        found: list[Integers] = []
        for checkpoints, by_direction in zip(self.menu.checkpoints, self._capacities, strict=True):
            tracks = self.tracks[:, checkpoints.first : checkpoints.stop]
            own = tracks[MEMORY] + sum(_backlog(tracks, d, *by_direction[d]) for d in DIRECTIONS)
            level = own.copy()
            for position, callee in checkpoints.timeline.calls:
                at = checkpoints.stage(position) - checkpoints.first
                level[at] = max(level[at], own[at] + found[callee].max())
            found.append(level)
        return found

    def forecast(self) -> Forecast:
        return Forecast(int(self.levels()[-1].max()), self.added_time())


def _backlog(tracks: Integers, direction: int, whole: Integers, inner: Integers) -> Integers:
    queued, step = tracks[QUEUED[direction]], 1 if direction == TO_HOST else -1
    surplus = np.cumsum((queued - whole)[::step])
    least = ((queued - inner) * (2 * inner < whole)).clip(0)[::step]
    backlog = surplus + np.maximum.accumulate(least - surplus).clip(0)
    found: Integers = np.maximum(backlog[::step], tracks[IN_TRANSIT[direction]])
    return found


class _Bid(NamedTuple):
    """Decisions that together free an array for a whole gap."""

    price: float
    spans: tuple[tuple[int, int], ...]  # of checkpoints
    decisions: tuple[int, ...]


def choose_greedily(menu: Menu, scales: Scales) -> Ledger:
    ledger, question = Ledger(menu), menu.question
    clauses_of = defaultdict(list)
    for number, clause in enumerate(menu.clauses):
        for literal in clause:
            clauses_of[literal.decision].append(number)
    bids, levels = sorted(_bids(menu, scales)), ledger.levels()
    while levels[-1].max() > (question.memory_limit or 0):
        highest = list(_highest(menu, levels))
        bid = next((b for b in bids if any(first <= at < stop for first, stop in b.spans for at in highest)), None)
        if bid is None:
            break
        bids.remove(bid)
        added = _completed(menu, clauses_of, ledger.taken.keys(), bid.decisions)
        ledger.toggle(added)
        for count in set(added).intersection(menu.counts.values()):
            ledger.trim(count)
        new = ledger.levels()
        if ledger.is_affordable() and _rank(new) < _rank(levels):
            levels = new
        else:
            ledger.toggle([number for number in added if number in ledger.taken])
    return ledger


def _rank(levels: list[Integers]) -> list[tuple[int, int]]:
    """Each timeline's peak and how often it is reached, from the entry inwards."""
    return [(int(level.max()), int((level == level.max()).sum())) for level in reversed(levels)]


def _highest(menu: Menu, levels: list[Integers]) -> Iterator[int]:
    """The checkpoints that are running at the peak, from the entry inwards."""
    index = len(levels) - 1
    while index != NONE:
        checkpoints = menu.checkpoints[index]
        at = checkpoints.first + int(levels[index].argmax())
        yield at
        callees = [callee for position, callee in checkpoints.timeline.calls if position == checkpoints.position(at)]
        index = max(callees, key=lambda callee: int(levels[callee].max()), default=NONE)


def _bids(menu: Menu, scales: Scales) -> Iterator[_Bid]:
    def bid(decisions: tuple[int, ...]) -> _Bid:
        chosen = [menu.decisions[number] for number in decisions]
        freed = [change for each in chosen for change in each.changes if change.track == MEMORY and change.size < 0]
        cost = sum(scales.time(each.time) * scales.time_weight + scales.host_cost(each.host_size) for each in chosen)
        area = sum((first - stop) * size for _, first, stop, size in freed)
        return _Bid(cost / max(area, 1), tuple((change.first, change.stop) for change in freed), decisions)

    for number in range(len(menu.question.switches)):
        yield bid((number, menu.counts[number]) if number in menu.counts else (number,))
    for gap in (gap for gap in menu.gaps if gap.end != NONE):
        absent, last = tuple(each.is_absent.decision for each in gap.absences), gap.absences[-1]
        yield from (bid((*absent, source)) for source in (last.load, last.clone) if source != NONE)


def _completed(menu: Menu, clauses_of: dict[int, list[int]], taken: Set[int], wanted: tuple[int, ...]) -> list[int]:
    """What must be newly taken, with the operands that then stay longer. Empty if that breaks a clause."""
    added = [number for number in wanted if number not in taken]
    for number in added:  # it grows meanwhile
        for clause in (menu.clauses[at] for at in clauses_of[number]):
            if any((each.decision in taken or each.decision in added) == each.is_taken for each in clause):
                continue
            if not clause[0].is_taken:  # the first literal says that an array stays
                return []
            added.append(clause[0].decision)
    return added
