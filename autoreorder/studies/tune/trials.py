"""A point of a tune with all that is known of it, and the order of merit among points."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from autoreorder.report.findings import Figures
from autoreorder.studies.sweep.rows import Row
from autoreorder.studies.sweep.settings import Value
from autoreorder.studies.tune.compiles import Compiled, Lowering
from autoreorder.studies.tune.flags import Flags
from autoreorder.studies.tune.pricing import Priced
from autoreorder.studies.tune.program import Build


class Order(Enum):
    XLA = "XLA alone"
    OURS = "With autoreorder"


@dataclass(frozen=True, eq=False)
class Setting:
    """A node count with a value for each knob."""

    build: Build
    lowering: Lowering
    tokens: int | None = None
    model_flops: float | None = None  # as the user stated them

    @property
    def coordinates(self) -> dict[str, Value]:
        return {"nodes": self.build.nodes or self.lowering.nodes, **dict(self.build.knobs)}


@dataclass(frozen=True, eq=False)
class Trial:
    setting: Setting
    flags: Flags  # its own, over those that all points have
    outcome: Priced
    compiled: Compiled = field(default_factory=Compiled)
    confirmed_bytes: int | None = None  # the temporaries of a full compile

    @property
    def row(self) -> Row:
        """Where the user has not stated the model's FLOPs, they are the hardware's without recomputation."""
        setting, compute = self.setting, self.outcome.compute
        flops = setting.model_flops or (compute and compute.hardware_flops - compute.recomputed_flops)
        return Row(setting.coordinates, self.outcome, setting.tokens, flops or None)

    def figures(self, order: Order) -> Figures | None:
        if order is Order.XLA:
            return None if self.outcome.is_rematerialized else self.outcome.input
        return None if self.outcome.error else self.outcome.output

    def excess_bytes(self, order: Order) -> float:
        """What the temporaries take beyond their room: 0 for a point that fits."""
        figures, room = self.figures(order), self.outcome.room_bytes
        if figures is None or room is None:
            return math.inf
        confirmed = self.confirmed_bytes if order is Order.OURS else None
        return max((confirmed or figures.temporary_bytes) - room, 0)

    def fits(self, order: Order) -> bool:
        return self.excess_bytes(order) == 0

    def cost(self, order: Order) -> float:
        """Microseconds for a token or, where the tokens are not known, for a step."""
        figures = self.figures(order)
        return figures.step_us / (self.setting.tokens or 1) if figures else math.inf


def best_first(trials: Iterable[Trial], order: Order) -> list[Trial]:
    """Of equals, the one with the fewest flags, and then the one that was tried first."""
    return sorted(trials, key=lambda each: (not each.fits(order), each.cost(order), len(each.flags)))


def most_promising(trials: Iterable[Trial], order: Order) -> Trial:
    """The best that fits or, if none does, the nearest to fitting."""
    return min(trials, key=lambda each: (each.excess_bytes(order), each.cost(order), len(each.flags)))
