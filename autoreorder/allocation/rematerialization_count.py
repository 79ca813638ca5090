"""The count by which XLA decides whether to rematerialize (`hlo_rematerialization.cc`): a peak of live bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autoreorder.allocation.assignment import Ragged, united
from autoreorder.allocation.clock import Frame
from autoreorder.model.problem import NONE, Flags, Integers, identity, zeros


@dataclass(frozen=True, eq=False)
class CountedArrays:
    """Each is by array, and each array belongs to one frame."""

    size: Integers
    frame: Integers
    is_free: Flags  # a parameter or a result of its computation
    pair: Integers  # the collective that makes it, or NONE
    is_async_only: Flags
    birth: Integers  # a point; a synchronous collective's arrays are born at `synchronous_birth`
    synchronous_birth: Integers
    uses: Ragged
    in_place: Integers  # rows of (result, operand), which are one array while the result's pair is asynchronous


def counted_peak(arrays: CountedArrays, frames: Sequence[Frame], time: Integers, is_sync: Flags) -> int:
    """The peaks of all that an instruction calls are added to what is alive at it."""
    made_sync = np.append(is_sync, False)[arrays.pair]
    label = united(identity(len(made_sync)), arrays.in_place[~made_sync[arrays.in_place[:, 0]]])
    start = time[np.where(made_sync, arrays.synchronous_birth, arrays.birth)]
    end = np.maximum.reduceat(time[arrays.uses.values], arrays.uses.offsets[:-1])
    np.maximum.at(end, label, end.copy())
    size = np.where((label == identity(len(label))) & ~(made_sync & arrays.is_async_only), arrays.size, 0)
    size[label[arrays.is_free]] = 0

    by_frame = np.argsort(arrays.frame, kind="stable")
    bounds = np.searchsorted(arrays.frame[by_frame], identity(len(frames) + 1))
    called, peak = zeros(len(time)), 0
    for index, frame in reversed(list(enumerate(frames))):
        own, slots = by_frame[bounds[index] : bounds[index + 1]], frame.first_point + identity(len(frame.widths))
        slots = slots[np.argsort(time[slots])]
        change = zeros(len(slots) + 1)
        np.add.at(change, np.searchsorted(time[slots], start[own]), size[own])
        np.subtract.at(change, np.searchsorted(time[slots], end[own], "right"), size[own])
        peak = int((np.cumsum(change[:-1]) + called[slots]).max())
        if frame.caller != NONE:
            called[frame.caller] += peak
    return peak
