"""What is known of values besides their numbers: which are whole numbers, and what the rows of stacks hold.

A row that is read has the number of the value that was written there, whatever stacks and windows it went through.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from autoreorder.verify.integers import Line, Listed
from autoreorder.verify.series import Member, Piece, Series, Walk, Write, joined, last_written, read_along
from autoreorder.verify.signatures import Numbers

_LONGEST_PERIOD = 1024  # trips; a series with a longer one is taken as unknown


class Geometry(NamedTuple):
    """A stack's bytes are `outer` runs, each of `rows` pieces of `inner` bytes."""

    outer: int
    rows: int
    inner: int


class Put(NamedTuple):
    """A stack with one row replaced. A row that is no walk is the number of its index."""

    under: int
    geometry: Geometry
    row: Walk | int
    value: int


class Filled(NamedTuple):
    """A stack as a loop leaves it."""

    under: int
    geometry: Geometry
    writes: tuple[Write, ...]


class OpenStack(NamedTuple):
    """An element of a loop's state in which each trip writes these rows. With no geometry, they are not known yet."""

    element: int
    given: int
    geometry: Geometry | None = None
    walks: tuple[Walk, ...] = ()


@dataclass(eq=False)
class Trip:
    """Any one trip of a loop, or a run of a computation that is no loop's body.

    A private value has a number that the other module cannot have. So it proves nothing if work depends on it.
    """

    depth: int = 0
    count: int | None = None  # of the loop's trips, where XLA knows it
    invariants: set[int] = field(default_factory=set)
    open: dict[int, OpenStack] = field(default_factory=dict)
    private: dict[int, frozenset[int]] = field(default_factory=dict)  # with the elements of the state behind it
    seen: set[int] = field(default_factory=set)  # elements on whose private values work depends
    reread: set[int] = field(default_factory=set)  # open stacks of which a trip reads what an earlier one wrote

    def see(self, values: Iterable[int]) -> None:
        for value in self.private.keys() & values:
            self.seen |= self.private[value]

    def derive(self, value: int, *sources: int) -> int:
        if elements := frozenset().union(*(self.private.get(each, ()) for each in sources)):
            self.private[value] = elements
        return value


class Symbols:
    def __init__(self) -> None:
        self.numbers = Numbers()
        self.integers: dict[int, Line] = {}
        self.listed: dict[int, Listed] = {}  # the whole numbers that are no lines
        self.layers: dict[int, Put | Filled] = {}
        self.pieces: dict[int, tuple[int, Piece]] = {}
        self._uniform: dict[int, int] = {}  # arrays of any length that repeat one element, with its bytes
        self._members: dict[int, Member] = {}
        self._patches: dict[int, tuple[tuple[Piece, int], ...]] = {}
        self._alike: dict[Hashable, list[tuple[Series, int]]] = {}
        self._series: dict[tuple[int, int, int | None], Series] = {}

    def uniform(self, element: int, element_bytes: int) -> int:
        self._uniform[number := self.numbers["uniform", element]] = element_bytes
        return number

    def series(self, value: int, trip: Trip) -> Series | None:
        """Of a value that the loop only fetches from what was there before it began."""
        if value in self._uniform and trip.count:
            return _constant(Member(value), trip.count)
        return self._series.get((value, trip.depth, trip.count))

    def member(self, value: int) -> Member:
        whole, piece = self.pieces.get(value, (value, None))
        return self._members.get(whole, Member(whole))._replace(piece=piece)

    def of_member(self, member: Member) -> int:
        origin, place, piece = member
        whole = origin if isinstance(origin, int) and place is None else self.numbers["member", origin, place]
        if whole != origin:
            self._members[whole] = Member(origin, place)
        return self.piece(whole, piece, Trip()) if piece else whole

    def of_series(self, series: Series, trip: Trip, is_fetched: bool = True) -> int:
        """Equal series get one number, however they came about."""
        members = set(series.samples())
        first = series.at(0)
        if len(members) == 1 and isinstance(first.origin, int) and first.origin in self._uniform and not first.piece:
            return first.origin
        key = trip.depth, series.length, first, series.at(series.length - 1)
        alike = self._alike.setdefault(key, [])
        number = next((number for other, number in alike if series.equals(other)), None)
        if number is None:
            alike.append((series, number := self.numbers["series", key, len(alike)]))
        if is_fetched:
            self._series.setdefault((number, trip.depth, trip.count), series)
            self._members |= {number: first} if len(members) == 1 and not first.piece else {}
        return number

    def piece(self, whole: int, piece: Piece, trip: Trip) -> int:
        self.pieces[number := self.numbers["piece", whole, piece]] = whole, piece
        return trip.derive(number, whole)

    def patch(self, under: int, piece: Piece, value: int, trip: Trip) -> int:
        """An array that has been given all pieces of another, each in its place, is that one."""
        patches = (*self._patches.get(under, ()), (piece, value))
        places = sorted(place for place, _ in patches)
        if [0, *(each.stop for each in places)] == [*(each.start for each in places), piece.total]:
            whole, _ = self.pieces.get(value, (None, None))
            if whole is not None and all(self.pieces.get(each) == (whole, place) for place, each in patches):
                return whole
            fetched = {place: series for place, each in patches if (series := self.series(each, trip))}
            if len(fetched) == len(patches):
                return self.of_series(joined(fetched), trip)
        self._patches[number := self.numbers["patch", under, piece, value]] = patches
        return trip.derive(number, under, value)

    def write(self, put: Put, trip: Trip) -> int:
        self.layers[number := self.numbers["put", put]] = put
        return trip.derive(number, put.under, put.value)

    def filled(self, filled: Filled) -> int:
        """Once all rows are written, nothing is left of what the stack held before."""
        rows, writes, hole = filled.geometry.rows, filled.writes, Member("hole")
        held = read_along(Walk(rows, 0, 1), rows, [writes], [], lambda row: last_written(writes, row) or hole)
        under = filled.under if held.period > _LONGEST_PERIOD or hole in held.samples() else None
        written = [(each.walk, self.of_series(each.values, Trip(-1), False)) for each in filled.writes]
        number = self.numbers["filled", under, filled.geometry, *written]
        self.layers.setdefault(number, filled)  # an equal one may have been copied from the first, and refer to it
        return number

    def read(self, stack: int, geometry: Geometry, row: Walk | int, trip: Trip) -> int:
        while stack not in trip.invariants and isinstance(top := self.layers.get(stack), Put):
            if (top.geometry, top.row) == (geometry, row):
                return top.value
            if top.geometry != geometry or not _are_apart(top.row, row, trip):
                break
            stack = top.under
        if isinstance(row, Walk) and (found := self._in_each_trip(stack, geometry, row, trip)) is not None:
            return found
        trip.see([stack])
        if isinstance(row, Walk) and not row.step:
            return self.of_member(self._held(stack, geometry, row.first))
        return self.numbers["row", stack, geometry, row]

    def _in_each_trip(self, stack: int, geometry: Geometry, walk: Walk, trip: Trip) -> int | None:
        opened = trip.open.get(stack)
        if opened and opened.geometry is None:
            trip.reread.add(opened.element)
            return self.numbers["not known yet", stack]
        trips = trip.count
        if not trips or not (opened.geometry == geometry if opened else stack in trip.invariants):
            return None
        given, own = opened.given if opened else stack, list[Write]()
        origins = [("own", trip.depth, opened.element, n) for n in range(len(opened.walks))] if opened else []
        if opened:
            own = [Write(each, numbered(origin, trips)) for each, origin in zip(opened.walks, origins, strict=True)]
        loops = [writes for _, writes in self._under(given, geometry)]
        series = read_along(walk, trips, loops, own, lambda row: self._held(given, geometry, row))
        if series.period > _LONGEST_PERIOD:
            return None
        rereads = any(each.origin in origins for each in series.samples())
        if opened and rereads:
            trip.reread.add(opened.element)
        return self.of_series(series, trip, is_fetched=not rereads)

    def _held(self, stack: int, geometry: Geometry, row: int) -> Member:
        for under, writes in self._under(stack, geometry):
            if found := last_written(writes, row):
                return found
            stack = under
        if stack in self._uniform and not geometry.inner % self._uniform[stack]:
            return Member(stack)
        return Member(("row", stack, geometry), row)

    def _under(self, stack: int, geometry: Geometry) -> Iterator[tuple[int, tuple[Write, ...]]]:
        """The writes whose rows are known, the newest first, each with the stack that they were made in."""
        while (layer := self.layers.get(stack)) and layer.geometry == geometry:
            if isinstance(layer, Filled):
                yield layer.under, layer.writes
            elif isinstance(layer.row, Walk) and not layer.row.step:
                yield layer.under, (Write(layer.row, _constant(self.member(layer.value), 1)),)
            else:
                return
            stack = layer.under


def numbered(origin: Hashable, trips: int) -> Series:
    """What `origin` is in each trip."""
    return Series(trips, lambda trip: Member(origin, trip))


def _constant(member: Member, trips: int) -> Series:
    return Series(trips, lambda _: member)


def _are_apart(first: Walk | int, second: Walk | int, trip: Trip) -> bool:
    """In every trip. Their gap can only shrink towards the ends, where clamping bends them."""
    if not isinstance(first, Walk) or not isinstance(second, Walk):
        return False
    if any(each.step and each.depth != trip.depth for each in (first, second)):
        return False
    start, end = (first.at(k) - second.at(k) for k in (0, (trip.count or 1) - 1))
    return start * end > 0
