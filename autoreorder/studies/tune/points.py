"""A point of a tune with all that is known of it, and the order of merit among points."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

from autoreorder.figures import Figures
from autoreorder.studies.rows import Row
from autoreorder.studies.tune.flags import XlaFlags
from autoreorder.studies.tune.worker import CompiledPoint, Setting


class WhoseOrder(Enum):
    XLA = "XLA alone"
    OURS = "With autoreorder"


@dataclass(frozen=True, eq=False)
class TunePoint:
    setting: Setting
    flags: XlaFlags  # its own, over those that all points have
    compiled: CompiledPoint
    model_flops: float | None = None  # as the user stated them

    @property
    def tokens(self) -> int | None:
        step = self.compiled.step
        return step.tokens or self.setting.tokens or step.argument_tokens

    def row(self, order: WhoseOrder = WhoseOrder.OURS) -> Row:
        """Where the user has not stated the model's FLOPs, they are the hardware's without recomputation."""
        compute = self.compiled.compute
        flops = self.model_flops or (compute and compute.hardware_flops - compute.recomputed_flops)
        priced = replace(self.compiled, output=self.figures(order))
        return Row(self.setting.coordinates, priced, self.tokens, flops or None)

    def figures(self, order: WhoseOrder) -> Figures | None:
        return self.compiled.input if order is WhoseOrder.XLA else self.compiled.output

    def temporary_bytes(self, order: WhoseOrder) -> int:
        """Ours are what XLA did allocate."""
        figures = self.compiled.input
        return figures.temporary_bytes if order is WhoseOrder.XLA and figures else self.compiled.step.allocated_bytes

    def excess_bytes(self, order: WhoseOrder) -> float:
        """What the temporaries take beyond their room: 0 for a point that fits."""
        return self.compiled.step.excess_bytes(self.temporary_bytes(order)) if self.figures(order) else math.inf

    def fits(self, order: WhoseOrder) -> bool:
        return self.excess_bytes(order) == 0

    def speed(self, order: WhoseOrder) -> float:
        """Tokens a second or, where the tokens are not known, steps."""
        figures = self.figures(order)
        return 1e6 * (self.tokens or 1) / figures.step_us if figures and figures.step_us else 0.0

    def merit(self, order: WhoseOrder) -> float:
        """Tokens count for each GPU, or more nodes would always win."""
        return self.speed(order) / (self.compiled.step.gpus if self.tokens and self.figures(order) else 1)

    @property
    def price(self) -> float | None:
        """Of a million tokens."""
        hourly, rate = self.setting.cluster.price_per_gpu_hour, self.merit(WhoseOrder.OURS)
        return hourly / 3600 / rate * 1e6 if hourly and rate and self.tokens else None


def best_first(points: Iterable[TunePoint], order: WhoseOrder) -> list[TunePoint]:
    """Of equals, the one with the fewest flags, and then the one that was tried first."""
    return sorted(points, key=lambda each: (not each.fits(order), -each.merit(order), len(each.flags)))


def most_promising(points: Iterable[TunePoint], order: WhoseOrder) -> TunePoint:
    """The best that fits or, if none does, the nearest to fitting."""
    return min(points, key=lambda each: (each.excess_bytes(order), -each.merit(order), len(each.flags)))


def scaling_efficiencies(points: Iterable[TunePoint]) -> dict[TunePoint, float]:
    """Tokens a second for each GPU, as a share of the best on the fewest nodes that fit, with the same knobs."""
    families: dict[object, list[TunePoint]] = {}
    for point in (each for each in points if each.tokens and each.merit(WhoseOrder.OURS)):
        families.setdefault((point.setting.cluster_name, point.setting.knobs), []).append(point)
    found: dict[TunePoint, float] = {}
    for family in families.values():
        if fitting := [each for each in family if each.fits(WhoseOrder.OURS)]:
            base = min(fitting, key=lambda each: (each.setting.nodes, -each.merit(WhoseOrder.OURS)))
            found |= {each: each.merit(WhoseOrder.OURS) / base.merit(WhoseOrder.OURS) for each in family}
    return found
