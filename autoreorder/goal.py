"""What a search is for: what to minimize, within which limits, by which rewrites, at what effort."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Objective = Literal["time", "memory"]
EffortName = Literal["low", "normal", "high"]
SolverName = Literal["auto", "local-search", "cp-sat", "milp"]
MemoryLimit = int | Literal["input", "device"] | None

HOST_WORTH = 0.001  # of the step time: what offloading as much as the input's peak must gain


@dataclass(frozen=True, kw_only=True)
class Goal:
    minimize: Objective = "time"
    # `fit` is `input` for a step that fits the device, and `device` for one that does not.
    memory_limit: MemoryLimit | Literal["fit"] = "input"
    host_memory_limit: int | Literal["pool"] | None = "pool"  # that is the target's `host_pool_bytes`
    max_slowdown: float | None = None  # None: less memory may cost no time, but meeting a limit may cost any
    rewrite: tuple[str, ...] = ()
    rewrites_only_to_fit: bool = False  # an input within its limit is only reordered
    effort: EffortName = "normal"
    solver: SolverName = "auto"
    time_limit: float | None = None  # seconds
