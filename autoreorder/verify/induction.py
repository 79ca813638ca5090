"""Runs a loop's body on a state that stands for any trip, so that the cost does not grow with the trips.

What each element of the state is in any trip is guessed from one run of the body, and the next run tests the guess.
Only the run that bears out its own guess counts.

Elements that merely hold data (stacks, and the windows in which slices cross the back edge) are no part of the loop's
number. So two loops that do the same work are equal, wherever they keep their slices.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from autoreorder.verify import integers
from autoreorder.verify.integers import Line
from autoreorder.verify.series import Series, Walk, Write
from autoreorder.verify.values import Filled, Geometry, OpenStack, Put, Symbols, Trip, numbered

_MOST_GUESSES = 12  # three are enough, unless windows or counters feed one another


class Unknown(Enum):
    SAME = auto()  # no trip changes it
    WORK = auto()  # anything: a symbol stands for it
    LATCH = auto()  # no work reads it: it only holds a value of the trip before


class Fetched(NamedTuple):
    """It holds what the trip before read from a stack that the loop does not change."""

    value: int


class RowWrites(NamedTuple):
    """A stack of which no work reads more than rows."""

    geometry: Geometry
    walks: tuple[Walk, ...]


Guess: TypeAlias = "Unknown | Line | Fetched | RowWrites"


class Induction:
    """For one run of one loop. `owner` keeps its private values apart from all others."""

    def __init__(self, values: Symbols, owner: Hashable, given: list[int], depth: int, trips: int | None) -> None:
        self.values, self.owner, self.given = values, owner, given
        self.trip = Trip(depth, trips or None)
        self.guesses: list[Guess] = []
        self.state: list[int] = []
        self.results: list[int] = []

    def settle(self, updated: tuple[int, ...], run: Callable[[list[int], Trip], list[int]], guesses: bool) -> None:
        """`run` gives the body's results. Without `guesses`, each element that may change is just a symbol."""
        plain: list[Guess] = [Unknown.WORK if at in updated else Unknown.SAME for at in range(len(self.given))]
        if guesses:
            self._try([self._first_guess(at) if at in updated else each for at, each in enumerate(plain)], run)
            following = [self._second_guess(at) for at in range(len(self.given))]
            for _ in range(_MOST_GUESSES):
                self._try(following, run)
                following = self._next_guesses()
                if following == self.guesses:
                    return
        self._try(plain, run)

    def _try(self, guesses: list[Guess], run: Callable[[list[int], Trip], list[int]]) -> None:
        self.guesses, self.trip = guesses, Trip(self.trip.depth, self.trip.count)
        self.state = [self._assumed(at, each) for at, each in enumerate(guesses)]
        self.results = run(self.state, self.trip)

    def _assumed(self, at: int, guess: Guess) -> int:
        given, trip, numbers = self.given[at], self.trip, self.values.numbers
        if guess is Unknown.SAME:
            trip.invariants.add(given)
            return given
        if isinstance(guess, Fetched):
            return guess.value
        if guess is Unknown.LATCH or isinstance(guess, RowWrites):
            value = numbers["private", self.owner, at, given]
            trip.private[value] = frozenset({at})
            trip.open[value] = OpenStack(at, given, *guess if isinstance(guess, RowWrites) else ())
            return value
        value = numbers["state", trip.depth, at, guess]
        if isinstance(guess, Line):
            self.values.integers[value] = guess
        return value

    def _first_guess(self, at: int) -> Guess:
        """Whole numbers are what they are in the first trip. What steps with an outer loop is not known here."""
        line = self.values.integers.get(self.given[at])
        return line if line and not line.step else Unknown.LATCH if self.trip.count else Unknown.WORK

    def _second_guess(self, at: int) -> Guess:
        guess, line = self.guesses[at], self.values.integers.get(self.results[at])
        if self.results[at] == self.state[at]:
            return Unknown.SAME
        if not isinstance(guess, Line) or self.trip.count == 1:
            return guess
        if line and (self.trip.count or line == guess):
            return integers.stepping(guess.first, line.first - guess.first, self.trip.depth, self.trip.count or 1)
        return Unknown.WORK

    def _next_guesses(self) -> list[Guess]:
        found = [self._next_guess(at) for at in range(len(self.given))]
        latches = {self.state[at] for at, each in enumerate(found) if each is Unknown.LATCH}
        for at, guess in enumerate(found):
            kept = [put.value for put in self._puts(at)] if isinstance(guess, RowWrites) else [self.results[at]]
            rereads = at in self.trip.reread and guess == self.guesses[at]
            is_holder = (guess is Unknown.LATCH or isinstance(guess, RowWrites)) and not rereads
            wholes = (self.values.pieces.get(each, (each,))[0] for each in kept)
            self.trip.see([each for each in wholes if not (is_holder and each in latches)])
        return [
            Unknown.WORK if (each is Unknown.LATCH or isinstance(each, RowWrites)) and at in self.trip.seen else each
            for at, each in enumerate(found)
        ]

    def _next_guess(self, at: int) -> Guess:
        guess, result, trip = self.guesses[at], self.results[at], self.trip
        if guess is Unknown.SAME:
            return guess if result == self.state[at] else Unknown.WORK
        if isinstance(guess, Line):
            following = integers.stepping(guess.first + guess.step, guess.step, guess.depth, guess.trips)
            return guess if trip.count == 1 or self.values.integers.get(result) == following else Unknown.WORK
        if series := self.values.series(result, trip):
            return Fetched(self.values.of_series(series.delayed(self.values.member(self.given[at])), trip))
        if guess is Unknown.WORK or isinstance(guess, Fetched) or self._comes_back(at):
            return Unknown.WORK
        puts = self._puts(at)
        walks = tuple(each.row for each in puts if isinstance(each.row, Walk))
        if puts and len(walks) == len(puts) and len({each.geometry for each in puts}) == 1:
            return RowWrites(puts[0].geometry, walks)
        return Unknown.WORK if at in trip.reread or isinstance(guess, RowWrites) else Unknown.LATCH

    def _puts(self, at: int) -> list[Put]:
        """Those that lead from the element to its result, if nothing else does."""
        found, value = [], self.results[at]
        while value != self.state[at] and isinstance(put := self.values.layers.get(value), Put):
            found.append(put)
            value = put.under
        return found[::-1] if value == self.state[at] else []

    def _comes_back(self, at: int) -> bool:
        """Whether its value only circles among the elements of the state."""
        passed = set()
        while at not in passed:
            passed.add(at)
            whole = self.values.pieces.get(self.results[at], (self.results[at],))[0]
            if whole not in self.trip.open:
                return False
            at = self.trip.open[whole].element
        return True

    @property
    def working(self) -> list[int]:
        """The elements that work reads and changes."""
        return [at for at, each in enumerate(self.guesses) if each is Unknown.WORK or isinstance(each, Line)]

    def reread(self) -> Hashable:
        """What is written to the stacks whose rows the loop reads again. That is a part of its work."""
        return tuple((at, *[put.value for put in self._puts(at)]) for at in sorted(self.trip.reread))

    def outputs(self, loop: int) -> list[int]:
        """The state after the last trip. `loop` is the number of its work."""
        return [self._output(at, guess, loop) for at, guess in enumerate(self.guesses)]

    def _output(self, at: int, guess: Guess, loop: int) -> int:
        values, result, trips = self.values, self.results[at], self.trip.count
        if guess is Unknown.SAME:
            return self.given[at]
        if isinstance(guess, RowWrites):
            histories = (self._history(put.value, loop) for put in self._puts(at))
            return values.filled(Filled(self.given[at], guess.geometry, tuple(map(Write, guess.walks, histories))))
        value = values.of_member(self._history(result, loop).at(trips - 1)) if trips else values.numbers[loop, at]
        line = values.integers.get(result)
        if line and (trips or isinstance(guess, Line)) and (not line.step or line.depth == self.trip.depth):
            values.integers[value] = integers.fixed(line.end)
        return value

    def _history(self, value: int, loop: int) -> Series:
        """What a value of the body is in each trip."""
        whole, piece = self.values.pieces.get(value, (value, None))
        found = self._history(whole, loop) if piece else None
        if found and not any(each.piece for each in found.samples()):
            return found.cut(piece)
        opened = self.trip.open.get(value)
        if opened and self.guesses[opened.element] is Unknown.LATCH:
            return self._history(self.results[opened.element], loop).delayed(self.values.member(opened.given))
        return self.values.series(value, self.trip) or numbered((loop, value), self.trip.count or 0)
