"""XLA's one clock for a whole module, on which a callee runs just before its caller (`hlo_live_range.cc`).

A slot is an instruction, or a half of a collective that may be split. A point is a time that moves with the orders.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoreorder.model.problem import NONE, Flags, Integers, Order


class Frame(NamedTuple):
    """A sequence at one place from which it is called. Its points are its slots, its beginning and its end."""

    sequence: int
    first_point: int
    widths: Integers  # by slot: its own tick, and the ticks of all that it calls
    caller: int = NONE  # a point
    lead: int = 0  # the ticks from its beginning to its caller


class Pairs(NamedTuple):
    """The collectives that may be either synchronous or a start and a done."""

    start: Integers  # points
    done: Integers


def times(frames: Sequence[Frame], orders: Sequence[Order]) -> Integers:
    """By point. `frames` has callers before their callees, and `orders` has the slots of each sequence."""
    found = np.empty(frames[-1].first_point + len(frames[-1].widths) + 2, np.int64)
    for sequence, first, widths, caller, lead in frames:
        order = orders[sequence]
        beginning = 0 if caller == NONE else found[caller] - lead
        ends = beginning + np.cumsum(widths[order])
        found[first + order] = ends - 1
        found[first + len(order)], found[first + len(order) + 1] = beginning, ends[-1]
    return found


def empty_windows(pairs: Pairs, work: Integers, time: Integers) -> Flags:
    """For each pair, whether none of the points in `work` lies between its start and its done."""
    worked = np.sort(time[work])
    return np.asarray(np.searchsorted(worked, time[pairs.start], "right") == np.searchsorted(worked, time[pairs.done]))
