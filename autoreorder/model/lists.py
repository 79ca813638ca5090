"""Many short lists of integers as two arrays, such as the predecessors of all nodes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from autoreorder.model.vectors import Integers


@dataclass(frozen=True, eq=False)
class Lists:
    """List i is `values[offsets[i] : offsets[i + 1]]`."""

    offsets: Integers
    values: Integers

    @classmethod
    def of(cls, lists: Sequence[Collection[int]]) -> Lists:
        lengths = np.fromiter(chain((0,), map(len, lists)), np.int64, len(lists) + 1)
        return cls(np.cumsum(lengths), np.fromiter(chain.from_iterable(lists), np.int64))

    @classmethod
    def of_pairs(cls, owners: Integers, values: Integers, count: int) -> Lists:
        """Each value joins its owner's list, in the order given."""
        offsets = np.cumsum(np.bincount(owners + 1, minlength=count + 1), dtype=np.int64)
        return cls(offsets, values[np.argsort(owners, kind="stable")])

    @classmethod
    def of_distinct(cls, owners: Integers, values: Integers, count: int) -> Lists:
        """Each list is sorted, and has no value twice. None may be negative."""
        span = int(values.max(initial=0)) + 1
        keys = np.sort(owners * span + values)
        return cls.of_pairs(*np.divmod(keys[np.diff(keys, prepend=-1) > 0], span), count)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, at: int) -> tuple[int, ...]:
        return tuple(self.values[self.offsets[at] : self.offsets[at + 1]].tolist())

    @cached_property
    def tuples(self) -> list[tuple[int, ...]]:
        """For a loop in Python that reads most of them."""
        values = tuple(self.values.tolist())
        return [values[first:stop] for first, stop in pairwise(self.offsets.tolist())]

    @cached_property
    def lengths(self) -> Integers:
        return np.diff(self.offsets)

    @cached_property
    def owners(self) -> Integers:
        """By value: the list that it is in."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def transposed(self) -> Lists:
        """Where values and lists are the same things, as the nodes of a graph are."""
        return Lists.of_pairs(self.values, self.owners, len(self))

    @cached_property
    def packed(self) -> Integers:
        """In one array that begins with the offsets, as compiled code takes them."""
        return np.concatenate((self.offsets + len(self.offsets), self.values))

    def taken(self, chosen: Integers) -> Lists:
        """The chosen lists, in that order."""
        lengths = self.lengths[chosen]
        offsets = np.concatenate(([0], np.cumsum(lengths)))
        return Lists(
            offsets, self.values[np.arange(offsets[-1]) + np.repeat(self.offsets[chosen] - offsets[:-1], lengths)]
        )

    def with_lists(self, changed: Mapping[int, tuple[int, ...]]) -> Lists:
        changed = {at: values for at, values in changed.items() if values != self[at]}
        if not changed:
            return self
        owners, added = np.array(list(changed), np.int64), Lists.of(list(changed.values()))
        stays = np.isin(self.owners, owners, invert=True)
        owners = np.append(self.owners[stays], owners[added.owners])
        return Lists.of_pairs(owners, np.append(self.values[stays], added.values), len(self))

    def most(self, keys: Integers, default: int) -> Integers:
        """For each list, the highest key of its values."""
        found, is_filled = np.full(len(self), default, np.int64), self.lengths > 0
        found[is_filled] = np.maximum.reduceat(keys[self.values], self.offsets[:-1][is_filled])
        return found
