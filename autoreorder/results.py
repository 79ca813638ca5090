"""What the library returns. Attributes that begin with an underscore are private."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autoreorder.hlo.module import Module
    from autoreorder.pipeline import Study


@dataclass(frozen=True)
class Figures:
    """One order's simulated cost, for each GPU."""

    step_us: float
    exposed_us: float  # the main stream stands idle, waiting for a transfer
    temporary_bytes: int  # at the peak; arguments, results and host memory are not counted


@dataclass(frozen=True)
class Analysis(Figures):
    """A module in the order that it has."""

    lower_bound_us: float  # no order is faster
    warnings: tuple[str, ...]
    _study: Study = field(repr=False, compare=False)

    @property
    def gap(self) -> float:
        """How far the step time is above the bound, as a share of the bound."""
        return _gap(self.step_us, self.lower_bound_us)


@dataclass(frozen=True)
class Result:
    """`module` is `source` in its new order, and has passed the legality check."""

    module: Module
    source: Module
    input: Figures
    output: Figures
    lower_bound_us: float  # no order within the memory limit is faster
    lower_bound_bytes: int | None  # no order, however slow, needs less; None unless memory was minimized
    memory_limit_bytes: int | None
    interrupted: bool  # the search was stopped early
    warnings: tuple[str, ...]
    _study: Study = field(repr=False, compare=False)

    @property
    def gap(self) -> float:
        """How far the new step time is above the bound, as a share of the bound."""
        return _gap(self.output.step_us, self.lower_bound_us)


def _gap(time: float, bound: float) -> float:
    return time / bound - 1 if bound else 0.0
