"""The high points of memory. The program has rows for these alone, and treats the stretch before each as one stage."""

from __future__ import annotations

from bisect import bisect_left
from itertools import pairwise

import numpy as np

from autoreorder.model.vectors import Integers, integers
from autoreorder.solvers.choice.timeline import Timeline

_CHECKPOINTS_FOR_A_SLOT = 3  # the time is cut into slots, and each has at least one


class Checkpoints:
    """Of one timeline. Numbers run on through all timelines, so this one has those from `first` up to `stop`."""

    def __init__(self, timeline: Timeline, first: int, most: int) -> None:
        self.timeline, self.first = timeline, first
        self.positions = _high_points(timeline, most)
        self.stop = first + len(self.positions)
        self._listed: list[int] = self.positions.tolist()

    def stage(self, position: int) -> int:
        """The number of the first checkpoint at or after the position."""
        return self.first + bisect_left(self._listed, position)

    def position(self, checkpoint: int) -> int:
        return self._listed[checkpoint - self.first]


def _high_points(timeline: Timeline, most: int) -> Integers:
    """Every call, the last position, and the highest of each run of local maxima.

    Where memory only rises or falls for long, more are added, since transfers are timed only as finely as the stages.
    """
    memory, calls = timeline.memory, [position for position, _ in timeline.calls]
    durations = np.diff(timeline.clock)
    durations[calls] = 0  # one loop may take nearly all of the time
    elapsed = np.cumsum(durations) / max(durations.sum(), 1)
    padded = np.concatenate(([-1], memory, [-1]))
    maxima = np.flatnonzero((memory > padded[:-2]) & (memory >= padded[2:]))
    if len(maxima) > most:
        # Runs are equal in a blend of time and count, so that neither long kernels nor many short ones hide a peak.
        progress = (elapsed[maxima] + np.arange(len(maxima)) / len(maxima)) / 2
        edges = np.unique(np.searchsorted(progress, np.arange(most + 1) / most))
        maxima = integers([maxima[a + memory[maxima[a:b]].argmax()] for a, b in pairwise(edges.tolist())])
    slots = (elapsed * (most // _CHECKPOINTS_FOR_A_SLOT)).astype(np.int64)
    firsts = np.flatnonzero(np.diff(slots, prepend=-1))
    fillers = firsts[~np.isin(slots[firsts], slots[maxima])]
    before_calls = integers([max(position - 1, 0) for position in calls])
    return np.unique(np.concatenate((maxima, fillers, before_calls, integers(calls), [len(memory) - 1])))
