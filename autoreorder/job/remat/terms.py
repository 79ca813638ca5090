"""The check's symbolic values. Equal numbers stand for equal arrays, by the few laws that are written here.

A term is an operation and the terms that it was applied to, interned. Small integers are computed, so that a loop's
counter is known, and so is the row that it picks.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

Term = int


class TermTable:
    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], Term] = {}
        self._forms: list[tuple[Any, ...]] = []

    def of(self, *form: Any) -> Term:
        term = self._numbers.setdefault(form, len(self._forms))
        if term == len(self._forms):
            self._forms.append(form)
        return term

    def parts(self, term: Term, operation: str) -> tuple[Any, ...] | None:
        """Its arguments, if that operation made it."""
        form = self._forms[term]
        return form[1:] if form[0] == operation else None

    def constant(self, array: np.ndarray[Any, Any]) -> Term:
        return self.of("constant", array.dtype, array.shape, array.tobytes())

    def scalar(self, term: Term) -> np.ndarray[Any, Any] | None:
        parts = self.parts(term, "constant")
        return np.frombuffer(parts[2], parts[0]).reshape(()) if parts and not parts[1] and parts[2] else None

    def integer(self, term: Term) -> int | None:
        scalar = self.scalar(term)
        return int(scalar) if scalar is not None and scalar.dtype.kind in "iu" else None

    def row(self, array: Term, index: int, length: int) -> Term:
        rows = self.parts(array, "stack")
        return rows[index] if rows else self.of("row", array, index, length)

    def stack(self, rows: Sequence[Term]) -> Term:
        """All rows of an array, in their order, are that array."""
        first = self.parts(rows[0], "row")
        if first and all(self.parts(row, "row") == (first[0], index, len(rows)) for index, row in enumerate(rows)):
            return int(first[0])
        return self.of("stack", *rows)

    def with_row(self, array: Term, index: int, row: Term, length: int) -> Term:
        """Once each row has been written, nothing is left of the array that was written into."""
        before = self.parts(array, "with row")
        writes = before[3] + 1 if before else 1
        term = written = self.of("with row", array, index, row, writes)
        if writes != length:
            return term
        rows: dict[int, Term] = {}
        while parts := self.parts(written, "with row"):
            written = parts[0]
            rows.setdefault(parts[1], parts[2])
        return self.stack([rows[each] for each in range(length)]) if len(rows) == length else term

    def span(self, array: Term, axis: int, start: int, stop: int, size: int) -> Term:
        return array if (start, stop) == (0, size) else self.of("span", array, axis, start, stop, size)

    def joined(self, axis: int, first: Term, second: Term) -> Term | None:
        """Two spans of one array that meet."""
        one, other = self.parts(first, "span"), self.parts(second, "span")
        if one and other and one[:2] == other[:2] and one[1] == axis and one[3] == other[2]:
            return self.span(one[0], axis, one[2], other[3], one[4])
        return None

    def product(self, operation: Hashable, left: Term, right: Term, result_axes: dict[int, int]) -> Term:
        """Some rows of the left factor give the same rows of the product. `result_axes` is by the left's free axes."""
        span = self.parts(left, "span")
        if span and span[1] in result_axes:
            return self.span(self.product(operation, span[0], right, result_axes), result_axes[span[1]], *span[2:])
        return self.of(operation, 0, left, right)

    def shard(self, split: Hashable, array: Term) -> Term:
        """A GPU gets back what it gave, unless GPUs were free to differ where the array takes one of theirs."""
        whole = self.parts(array, "whole")
        return int(whole[2]) if whole and whole[:2] == (split, True) else self.of("shard", split, array)
