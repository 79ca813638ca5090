"""How a problem runs within a step: the problems that it calls, and the runs in which it skips transfers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Call:
    """A node that runs other problems. Their time is its duration, and their peak the size of `buffer`."""

    node: int
    buffer: int
    callees: tuple[int, ...]
    runs: tuple[int, ...]  # of each callee; a loop's are its condition and its body
    overhead: int = 0  # for which the host keeps the main stream idle
    is_choice: bool = False  # a conditional, priced by its slowest branch
    is_measured: bool = False  # the node's own duration stands
    lent: int = 0  # of its callees' peak, the bytes that the caller holds already; see `lending.py`

    def time(self, callee_times: Mapping[int, int]) -> int:
        times = [runs * callee_times[callee] for callee, runs in zip(self.callees, self.runs, strict=True)]
        return self.overhead + (max(times) if self.is_choice else sum(times))

    @property
    def trips(self) -> int:
        return self.runs[-1]

    def of_branch(self, callee: int) -> Call:
        """A conditional that always takes this branch."""
        return replace(self, callees=(callee,), runs=(1,), is_choice=False)


class Phase(NamedTuple):
    """So many runs of a problem, in which these sends and receives transfer nothing."""

    runs: int = 1
    skipped: tuple[int, ...] = ()


class Carry(NamedTuple):
    """An array of a loop's state that the body makes anew, after the nodes that read the old one."""

    size: int
    readers: tuple[int, ...]
    maker: int
