"""The values that a kernel gives, with stacks followed row by row and indices as lines."""

from __future__ import annotations

from autoreorder.verify import integers
from autoreorder.verify.integers import Line, Listed
from autoreorder.verify.kernels import Core, Expression, Kernel, Role, StackRow
from autoreorder.verify.series import Piece, Walk
from autoreorder.verify.values import Put, Symbols, Trip


class Launch:
    """One run of a kernel."""

    def __init__(self, kernel: Kernel, operands: list[int], values: Symbols, trip: Trip) -> None:
        self.kernel, self.operands, self.values, self.trip = kernel, operands, values, trip
        self._integers: dict[Expression, Line | None] = {}
        self._lists: dict[Expression, Listed | None] = {}
        self._inputs: dict[Expression, int] = {}
        given = [[self._input(term) for term in core.inputs] for core in kernel.cores]
        self.inputs = [value for inputs in given for value in inputs]
        self.cores = [values.numbers[core.signature, *inputs] for core, inputs in zip(kernel.cores, given, strict=True)]
        self.moved: list[int] = []  # the values that it hands on or stores in a row
        self.outputs = [self._output(term) for term in kernel.outputs]

    def _input(self, term: Expression) -> int:
        if term.place is None:
            assert isinstance(term.label, int)
            return self.operands[term.label]
        if term not in self._inputs:
            whole, place = self._input(term.operands[0]), term.place
            if term.role is Role.WRITE:
                self._inputs[term] = self._write(term, whole, self._input(term.operands[1]))
            elif isinstance(place, Piece):
                self._inputs[term] = self.values.piece(whole, place, self.trip)
            else:
                self._inputs[term] = self.values.read(whole, place.geometry, self._row(place), self.trip)
        return self._inputs[term]

    def _write(self, term: Expression, whole: int, part: int) -> int:
        assert term.place
        if isinstance(term.place, Piece):
            return self.values.patch(whole, term.place, part, self.trip)
        return self.values.write(Put(whole, term.place.geometry, self._row(term.place), part), self.trip)

    def _output(self, term: Expression) -> int:
        writes = []
        while term.role is Role.WRITE:
            writes.append((term, term.operands[1]))
            term = term.operands[0]
        if term.role is Role.PADDED:
            writes.append((term, term.operands[0]))
            value = self.values.numbers["padding", self._payload(term.operands[1])]
        else:
            value = self._payload(term)
        if not writes:
            self.moved.append(value)
        for write, part in reversed(writes):
            self.moved.append(self._payload(part))
            value = self._write(write, value, self.moved[-1])
        return value

    def _payload(self, term: Expression) -> int:
        if term.is_input:
            return self._input(term)
        if term.is_constant:
            value, element_bytes = self.kernel.constants[term]
            value = self.values.uniform(value, element_bytes) if element_bytes else value
        else:
            core, place = self.kernel.computed[term]
            value = self.values.numbers["result", self.cores[core], place]
        if term.integer_depth and (line := self._integer(term)):
            self.values.integers[value] = line
        elif listed := self._listed(term):
            self.values.listed[value] = listed
        return value

    def _integer(self, term: Expression) -> Line | None:
        if not term.integer_depth:
            return None
        if term.instruction is None:
            line = self.values.integers.get(self._input(term))
            return None if line and line.step and line.depth != self.trip.depth else line
        if term not in self._integers:
            found = [(self._integer(each), shape) for each, shape in zip(term.operands, term.shapes, strict=True)]
            known = [integers.held_as(line, shape) for line, shape in found]
            self._integers[term] = integers.evaluate(term.instruction, known)
        return self._integers[term]

    def _listed(self, term: Expression) -> Listed | None:
        if not term.integer_depth:
            return None
        if term not in self._lists:
            number: Line | Listed | None = self._integer(term)
            if number is None and term.instruction is None:
                number = self.values.listed.get(self._input(term))
            elif number is None and term.instruction and all(map(self._is_known, term.operands)):
                found = zip(map(self._listed, term.operands), term.shapes, strict=True)
                given = [(each, shape) for each, shape in found if each]
                number = integers.evaluate_each(term.instruction, given) if len(given) == len(term.operands) else None
            self._lists[term] = integers.listed(number, self.trip.depth, self.trip.count)
        return self._lists[term]

    def _is_known(self, term: Expression) -> bool:
        """Asked first, so that no list is made for work that depends on data."""
        return bool(self._integer(term) or self._listed(term))

    def _row(self, row: StackRow) -> Walk | int:
        """An index and a stated offset must agree, since it is XLA's choice which of them counts."""
        rows, index = row.geometry.rows, row.position
        if isinstance(index, int):
            walk = _along_line(integers.fixed(index), rows)
        else:
            walk = _along_line(self._integer(index), rows) or _along_list(self._listed(index), rows)
        if walk and (row.offsets is None or row.offsets.agree(walk, row.geometry.inner, self.trip.count)):
            return walk
        return self._unknown(row.fallback)

    def _unknown(self, index: Core) -> int:
        inputs = [self._input(each) for each in index.inputs]
        self.trip.see(inputs)
        return self.values.numbers["index", self.trip.depth, index.signature, *inputs]


def _along_line(line: Line | None, rows: int) -> Walk | None:
    if line is None:
        return None
    ends = [Walk(rows, each).at(0) for each in (line.start, line.end)]
    walk = Walk(rows, ends[0]) if ends[0] == ends[1] else Walk(rows, line.first, line.step, line.depth)
    return walk if ends == [walk.at(0), walk.at(line.trips - 1)] else None


def _along_list(listed: Listed | None, rows: int) -> Walk | None:
    """An index may step evenly by its values, although its arithmetic could wrap around."""
    if listed is None:
        return None
    taken = [Walk(rows, each).at(0) for each in listed.values]
    walk = Walk(rows, taken[0], taken[1] - taken[0], listed.depth) if len(set(taken)) > 1 else Walk(rows, taken[0])
    return walk if all(walk.at(trip) == each for trip, each in enumerate(taken)) else None
