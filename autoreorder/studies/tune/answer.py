"""What a tune has found, as something to paste."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autoreorder.report.text import Table, counted, format_time
from autoreorder.sizes import format_size
from autoreorder.studies.rows import place, varying
from autoreorder.studies.tune.flags import short_flags, spelled_flags
from autoreorder.studies.tune.grid import Grid
from autoreorder.studies.tune.points import TunePoint, WhoseOrder, best_first, most_promising, scaling_efficiencies
from autoreorder.studies.tune.rows import distinct, format_price, points_table, speed_columns, table_of

CAVEAT = (
    "Times are simulated, and nothing was autotuned. Flags that differ from your job's can change the last digits of "
    "its results."
)
_JOB = "python", "train.py"  # stands for the user's own command


@dataclass(frozen=True)
class Tuned:
    points: Sequence[TunePoint]  # best first
    grid: Grid

    @property
    def heading(self) -> str:
        clusters = ", ".join(dict.fromkeys(each.cluster_name for each in self.grid.settings))
        return f"{self.grid.program.name} on {clusters}: {counted(len(self.points), 'point')}"

    @cached_property
    def listed(self) -> list[TunePoint]:
        return distinct(self.points)

    @cached_property
    def keys(self) -> list[str]:
        return varying([each.row() for each in self.points]) or ["nodes"]

    def label(self, point: TunePoint) -> str:
        return ", ".join(filter(None, (place(point.row(), self.keys), short_flags(point.flags))))

    def table(self, points: Sequence[TunePoint]) -> Table:
        scales = len({each.nodes for each in self.grid.settings}) > 1
        return points_table(points, self.keys, scaling_efficiencies(self.points) if scales else {})

    @cached_property
    def fitting(self) -> list[TunePoint]:
        return [each for each in self.points if each.fits(WhoseOrder.OURS)]

    @cached_property
    def fastest(self) -> TunePoint | None:
        return max(self.fitting, key=lambda each: each.speed(WhoseOrder.OURS), default=None)

    @cached_property
    def cheapest(self) -> TunePoint | None:
        """Unless every cluster has a price, the one that takes the fewest GPU hours."""
        counted_ = [each for each in self.fitting if each.tokens]
        if counted_ and all(each.price for each in counted_):
            return min(counted_, key=lambda each: each.price or 0)
        return counted_[0] if counted_ else None

    @cached_property
    def rival(self) -> TunePoint | None:
        """The best that XLA reaches alone, on the machine of the fastest point."""
        own = self.fastest and (self.fastest.setting.cluster_name, self.fastest.setting.nodes)
        alike = (p for p in self.points if (p.setting.cluster_name, p.setting.nodes) == own and p.fits(WhoseOrder.XLA))
        return next(iter(best_first(alike, WhoseOrder.XLA)), None)

    @property
    def winners(self) -> list[tuple[str, TunePoint, WhoseOrder]]:
        cheapest = self.cheapest if self.cheapest is not self.fastest else None
        named = (
            (WhoseOrder.XLA.value, self.rival, WhoseOrder.XLA),
            (WhoseOrder.OURS.value, self.fastest, WhoseOrder.OURS),
            ("The cheapest", cheapest, WhoseOrder.OURS),
        )
        return [(name, point, order) for name, point, order in named if point]

    @property
    def verdict(self) -> list[str]:
        fastest = self.fastest
        if fastest is None:
            return [self._why_none()]
        rate = f"{fastest.speed(WhoseOrder.OURS):,.0f} tokens a second"
        speed = rate if fastest.tokens else f"{format_time(1e6 / (fastest.speed(WhoseOrder.OURS) or 1e300))} a step"
        memory = (
            f"XLA compiled it in full, and allocated {format_size(fastest.temporary_bytes(WhoseOrder.OURS))} for "
            "temporaries. Its speed is only simulated: run the job with --trial to measure that."
        )
        found = f"The fastest point is {self.label(fastest)}, with {speed}. {self._gain(fastest)}"
        return [found, *self._cheapest_verdict(), memory]

    def _gain(self, fastest: TunePoint) -> str:
        if self.rival is None:
            return "With XLA alone, no point fits those GPUs."
        gain = fastest.speed(WhoseOrder.OURS) / (self.rival.speed(WhoseOrder.XLA) or 1e300) - 1
        if round(gain, 3) <= 0:
            return "XLA alone is as fast there."
        measure = "more tokens a second" if fastest.tokens else "more steps a second"
        return f"That is {gain:.1%} {measure} than the best that XLA reaches alone on those GPUs."

    def _cheapest_verdict(self) -> Iterator[str]:
        if point := self.cheapest:
            name, rate = self.label(point), f"{point.merit(WhoseOrder.OURS):,.0f} tokens a second for each GPU"
            if all(each.price for each in self.fitting):
                yield f"The cheapest point is {name}, at {format_price(point)} for a million tokens, with {rate}."
            else:
                advice = "To compare prices, give each cluster a price_per_gpu_hour."
                yield f"The cheapest point in GPU hours is {name}, with {rate}. {advice}"

    def _why_none(self) -> str:
        if not self.listed:
            return "Every point failed."
        nearest = most_promising(self.points, WhoseOrder.OURS)
        hint = "" if self.grid.options.get("remat") == "auto" or self.grid.program.stablehlo else " Try --remat auto."
        excess = format_size(int(nearest.excess_bytes(WhoseOrder.OURS)))
        return f"No point fits. The nearest is {self.label(nearest)}, with {excess} too much.{hint}"

    @property
    def comparison(self) -> Table:
        names, points, orders = zip(*self.winners, strict=True)
        shown = list(zip(points, orders, strict=True))
        numbers = {
            "Step time": [format_time(point.figures(order).step_us) for point, order in shown],
            **speed_columns(points, orders),
            "Temporaries": [format_size(point.temporary_bytes(order)) for point, order in shown],
        }
        return table_of({"The best that fits": names, "Point": list(map(self.label, points))}, numbers, {})

    @property
    def commands(self) -> list[list[str]]:
        """For each winner, lines for a shell."""
        return [list(self._lines(*each)) for each in self.winners]

    def _lines(self, name: str, point: TunePoint, order: WhoseOrder) -> Iterator[str]:
        grid, setting, step = self.grid, point.setting, point.compiled.step
        yield f"# {name}: {place(point.row(), list(setting.coordinates))}"
        yield f"export XLA_FLAGS={shlex.quote(spelled_flags({**grid.base, **point.flags}))}"
        yield from (f"export {variable}={shlex.quote(value)}" for variable, value in grid.environment)
        job = list(map(setting.filled, grid.program.command))
        if order is WhoseOrder.OURS:
            options = {"cluster": setting.cluster_word, "only": f"^{re.escape(step.record['module'])}$"} | grid.options
            yield shlex.join(["autoreorder", "run", *_words(options), "--", *(job or _JOB)])
        elif job:
            yield shlex.join(job)

    @property
    def warnings(self) -> list[str]:
        """Those of the search are the winners' alone."""
        steps = {each: each.compiled.step for each in self.listed}
        told = [self.fastest, self.cheapest] if self.fastest else self.listed[:1]
        found = list(dict.fromkeys(warning for each in told if each for warning in each.compiled.warnings))
        if any(each.replaces_flags for each in steps.values()):
            found.append(
                f"{self.grid.program.name} replaces XLA_FLAGS. Here its flags were added to the tune's, but in the "
                "job those that you export would be lost: have it append to the variable"
            )
        if any(point.tokens and not (step.tokens or point.setting.tokens) for point, step in steps.items()):
            found.append(
                "the tokens of a step were taken to be its largest argument of integers with two axes or more "
                f"({self.listed[0].tokens or 0:,} at the best point); if that is wrong, give --tokens-per-step"
            )
        if len(self.grid.settings) > 1 and not all(each.tokens for each in self.listed):
            found.append(
                "points are compared by step time, as if each had the same tokens. If the knobs or the nodes change "
                "the batch, give --tokens-per-step, such as '4096*{batch}*{gpus}'"
            )
        return found


def _words(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        for each in value if isinstance(value, list) else [value]:
            yield from () if each is False else (flag,) if each is True else (flag, str(each))
