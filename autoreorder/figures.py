"""What one order of a step costs, as plain numbers."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figures:
    """One order's simulated cost, for each GPU."""

    step_us: float
    exposed_us: float  # the main stream stands idle, waiting for a transfer
    temporary_bytes: int  # what XLA will allocate, its `temp_size_in_bytes`; arguments and results are extra
    live_bytes: int = field(default=0, kw_only=True)  # the peak of the temporaries that are alive at once
    host_bytes: int = field(default=0, kw_only=True)  # temporaries in host memory
    overlap_us: float = field(default=0.0, kw_only=True)  # that kernels lose, since collectives run beside them

    @property
    def kernels_us(self) -> float:
        """The rest of the step: what the main stream's work takes with nothing beside it."""
        return round(self.step_us - self.exposed_us - self.overlap_us, 3)


@dataclass(frozen=True)
class FrontierPoint(Figures):
    """The fastest order that was found within a memory limit."""

    memory_limit: str  # as `--memory-limit` takes it
