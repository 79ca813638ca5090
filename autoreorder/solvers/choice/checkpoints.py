"""The high points of memory. The program has rows for these alone, and treats the stretch before each as one stage."""

from __future__ import annotations

from bisect import bisect_left
from itertools import pairwise

import numpy as np

from autoreorder.model.problem import Integers, integers
from autoreorder.solvers.choice.timeline import Timeline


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
    """Every call, the last position, and the highest of each run of local maxima."""
    memory = timeline.memory
    padded = np.concatenate(([-1], memory, [-1]))
    maxima = np.flatnonzero((memory > padded[:-2]) & (memory >= padded[2:]))
    if len(maxima) > most:
        # Runs are equal in a blend of time and count, so that neither long kernels nor many short ones hide a peak.
        # Calls are left out of the time, since one loop may take nearly all of it.
        durations = np.diff(timeline.clock)
        durations[[position for position, _ in timeline.calls]] = 0
        elapsed = np.cumsum(durations)
        progress = (elapsed[maxima] / max(elapsed[-1], 1) + np.arange(len(maxima)) / len(maxima)) / 2
        edges = np.unique(np.searchsorted(progress, np.arange(most + 1) / most))
        maxima = integers([maxima[a + memory[maxima[a:b]].argmax()] for a, b in pairwise(edges.tolist())])
    around_calls = [at for position, _ in timeline.calls for at in (max(position - 1, 0), position)]
    return np.unique(np.concatenate((maxima, integers(around_calls), [len(memory) - 1])))
