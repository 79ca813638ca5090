"""A value for each trip of a loop, held in a form whose size does not depend on the number of trips."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple


class Piece(NamedTuple):
    """A run of bytes in an array of `total` bytes."""

    start: int
    stop: int
    total: int


class Member(NamedTuple):
    """One value: that of `origin` in the trip or the row `place`. With no place, `origin` is the value's number."""

    origin: Hashable
    place: int | None = None
    piece: Piece | None = None


class Series(NamedTuple):
    """From one break to the next, members that lie `period` apart differ only in their places, which step evenly."""

    length: int
    at: Callable[[int], Member]
    breaks: frozenset[int] = frozenset()
    period: int = 1

    def samples(self) -> list[Member]:
        """Each origin and each piece that occurs is among these."""
        return [self.at(k) for k in _telling(self.length, self.breaks, self.period)]

    def equals(self, other: Series) -> bool:
        telling = _telling(self.length, self.breaks | other.breaks, math.lcm(self.period, other.period))
        return self.length == other.length and all(self.at(k) == other.at(k) for k in telling)

    def cut(self, piece: Piece | None) -> Series:
        """The same piece of each member, in place of the one that it had."""
        return self._replace(at=lambda k: self.at(k)._replace(piece=piece))

    def delayed(self, first: Member) -> Series:
        """What a loop's state holds, if it starts as `first` and each trip leaves this series in it."""
        breaks = frozenset({1, *(each + 1 for each in self.breaks)})
        return self._replace(at=lambda k: self.at(k - 1) if k else first, breaks=breaks)


def joined(pieces: dict[Piece, Series]) -> Series:
    """An array that is put together from these. In a trip in which they are the pieces of one value, it is that."""

    def at(trip: int) -> Member:
        members = tuple((piece, each.at(trip)) for piece, each in pieces.items())
        whole = members[0][1]._replace(piece=None)
        return whole if all(each == whole._replace(piece=piece) for piece, each in members) else Member(members)

    lengths, _, breaks, periods = zip(*pieces.values(), strict=True)
    return Series(lengths[0], at, frozenset().union(*breaks), math.lcm(*periods))


def _telling(length: int, breaks: Iterable[int], period: int) -> set[int]:
    """Two periods after each break: one gives the origins and the first places, and the other their steps."""
    return {k for each in (0, *breaks) for k in range(max(each, 0), min(each + 2 * period, length))}


class Walk(NamedTuple):
    """The row `first + step * trip` of a stack of `rows`, clamped, in the loop at `depth`."""

    rows: int
    first: int
    step: int = 0
    depth: int = 0

    def at(self, trip: int) -> int:
        return min(max(self.first + self.step * trip, 0), self.rows - 1)

    def last_visit(self, row: int, trips: int) -> int | None:
        """The last of so many trips in which it takes the row."""
        stays = not self.step or row == (self.rows - 1 if self.step > 0 else 0)
        trip = trips - 1 if stays else min(trips - 1, (row - self.first) // self.step)
        return trip if trip >= 0 and self.at(trip) == row else None

    def crossings(self, borders: Iterable[int]) -> set[int]:
        """For the border below each of these rows, the first trip that is past it."""
        return {(2 * (row - self.first) - 1) // (2 * self.step) + 1 for row in borders if self.step}

    def bends(self) -> set[int]:
        return self.crossings((1, self.rows - 1))

    def meeting(self, other: Walk) -> int:
        """The trip in which the two lines cross, rounded down. Parallel lines give 0."""
        return (other.first - self.first) // (self.step - other.step) if self.step != other.step else 0


class Write(NamedTuple):
    """What one instruction wrote in all trips of its loop."""

    walk: Walk
    values: Series


def last_written(writes: Sequence[Write], row: int, trips: int | None = None) -> Member | None:
    """What one loop leaves in the row, after so many trips or else after all. `writes` is in the order of its body."""
    visits = (each.walk.last_visit(row, each.values.length if trips is None else trips) for each in writes)
    found = [(trip, number) for number, trip in enumerate(visits) if trip is not None]
    return writes[max(found)[1]].values.at(max(found)[0]) if found else None


def read_along(
    walk: Walk, trips: int, loops: Sequence[Sequence[Write]], own: Sequence[Write], held: Callable[[int], Member]
) -> Series:
    """What a loop reads. `held` gives the rows as `loops` have left them, and `own` are its own writes."""
    borders, period = {1, walk.rows - 1}, 1
    for writes in (*loops, own):
        turns = [(each.walk, trip) for each in writes for trip in (0, each.values.length, *each.values.breaks)]
        rows = [line.first + line.step * trip for line, trip in turns]
        for (a, _), (b, _) in combinations(writes, 2):  # where they cross, the later of the two changes
            rows += [(a.step * b.first - b.step * a.first) // (a.step - b.step)] if a.step != b.step else []
        borders.update(row + side for row in rows for side in (0, 1))
        period = math.lcm(period, *((each.walk.step or 1) * each.values.period for each in writes))
    breaks = walk.crossings(borders)
    for each in own:
        breaks.update(trip + later for trip in (0, walk.meeting(each.walk), *each.walk.bends()) for later in (0, 1, 2))
    return Series(trips, lambda k: last_written(own, walk.at(k), k) or held(walk.at(k)), frozenset(breaks), period)
