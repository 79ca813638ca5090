"""What a tune has found, as something to paste."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autoreorder.allocation.device_memory import RESERVE_PERCENT, usable_bytes
from autoreorder.options import Use, keywords
from autoreorder.report.explain.memory_limit import AGREEMENT
from autoreorder.report.text import Table, counted, format_time
from autoreorder.sizes import format_size
from autoreorder.studies.sweep.rows import rate_columns
from autoreorder.studies.tune.flags import Flags, short_flags, spelled_flags
from autoreorder.studies.tune.rows import distinct, label_of, setting_of
from autoreorder.studies.tune.trials import Order, Trial, best_first, most_promising
from autoreorder.target import Target

CAVEAT = (
    "Times are simulated, and nothing was autotuned. Flags that differ from your job's can change the last digits of "
    "its results."
)
_SAME_GPU = 0.1  # of its memory: how far a description may be from the cluster's data sheet
_JOB = "python", "train.py"  # stands for the user's own command


@dataclass(frozen=True)
class Tuned:
    trials: Sequence[Trial]  # best first
    base: Flags
    given: Mapping[str, Any]  # the options as the command had them

    @property
    def heading(self) -> str:
        build, modules = self.trials[0].setting.build, {each.compiled.digest for each in self.trials} - {""}
        counts = f"{counted(len(self.trials), 'point')}, {counted(len(modules), 'distinct module')}"
        return f"{build.program.name} on {build.cluster.name}: {counts}"

    def best(self, order: Order) -> Trial | None:
        first = best_first(self.trials, order)[0]
        return first if first.fits(order) else None

    @property
    def verdict(self) -> str:
        ours, xla = self.best(Order.OURS), self.best(Order.XLA)
        if ours is None:
            return self._why_none()
        if xla is None:
            return "No point fits in XLA's own order."
        measure = "more tokens a second" if ours.setting.tokens else "more steps a second"
        gain = xla.cost(Order.XLA) / ours.cost(Order.OURS) - 1 if ours.cost(Order.OURS) else 0.0
        if round(gain, 3) <= 0:
            return "XLA alone is as fast here, under its best flags."
        return f"The best point has {gain:.1%} {measure} than the best that XLA reaches alone."

    def _why_none(self) -> str:
        if not distinct(self.trials):
            return "Every point failed."
        nearest = most_promising(self.trials, Order.OURS)
        hint = "" if self.given.get("rewrite") else " Try --rewrite all."
        excess = format_size(int(nearest.excess_bytes(Order.OURS)))
        return f"No point fits. The nearest is {label_of(nearest)}, with {excess} too much.{hint}"

    @property
    def comparison(self) -> Table:
        found = [(order, best, best.figures(order)) for order in Order if (best := self.best(order))]
        shown = [best.row._replace(outcome=replace(best.outcome, output=figures)) for _, best, figures in found]
        rates = rate_columns(shown)
        rows = [
            (
                order.value,
                setting_of(best),
                format_time(figures.step_us),
                *(each[at] for each in rates.values()),
                format_size(figures.temporary_bytes),
                short_flags(best.flags),
            )
            for at, (order, best, figures) in enumerate(found)
            if figures
        ]
        header = ("The best that fits", "Knobs", "Step time", *rates, "Temporaries", "Flags")
        return Table(header, "<<" + ">" * (2 + len(rates)) + "<", rows)

    def commands(self, order: Order) -> list[str]:
        """Lines for a shell, if a point fits."""
        best = self.best(order)
        if best is None:
            return []
        lines = [f"# {order.value}: {setting_of(best)}"]
        lines.append(f"export XLA_FLAGS={shlex.quote(spelled_flags({**self.base, **best.flags}))}")
        lines += [f"export {name}={shlex.quote(value)}" for name, value in best.setting.build.environment]
        if not best.setting.lowering.has_pool:  # JAX's default is less than what the point was fitted to
            lines.append(f"export XLA_CLIENT_MEM_FRACTION={1 - RESERVE_PERCENT / 100}")
        if order is Order.OURS:
            only = f"^{re.escape(best.compiled.name)}$"
            lines.append(shlex.join(["autoreorder", "run", *_words(self.given), "--only", only, "--", *_JOB]))
        return lines

    @property
    def confirmation(self) -> str:
        best = self.best(Order.OURS)
        if best is None or best.outcome.output is None:
            return ""
        if best.confirmed_bytes is None:
            return "The best point was not confirmed by a full compile, as those before it failed theirs."
        predicted = best.outcome.output.temporary_bytes
        if abs(best.confirmed_bytes - predicted) > AGREEMENT * predicted:
            return (
                f"A full compile allocates {best.confirmed_bytes:,} temporary bytes, not the predicted {predicted:,}."
            )
        return f"A full compile confirms it: {best.confirmed_bytes:,} temporary bytes, for {predicted:,} predicted."

    @property
    def warnings(self) -> list[str]:
        """Those of the search are the best point's alone."""
        settings = list({each.setting: None for each in self.trials if not each.setting.lowering.error})
        found = list(self.trials[0].outcome.warnings)
        build = self.trials[0].setting.build
        described, assumed = (
            re.search(r"device_memory_size: *(\d+)", build.target),
            usable_bytes(Target(cluster=build.cluster)),
        )
        if described and abs(int(described[1]) - assumed) > _SAME_GPU * assumed:
            found.append(
                f"XLA compiled for a GPU with {format_size(int(described[1]))}, but points are priced on "
                f"{build.cluster.name}, whose GPUs have {format_size(assumed)}. Name the right one with --cluster"
            )
        if any(each.lowering.sets_flags for each in settings):
            found.append(
                f"{build.program.name} sets XLA_FLAGS. That had no effect here, but in the job it may "
                "replace the flags that were found: export them instead"
            )
        if mixed := [each for each in self.trials if each.setting.lowering.mixes_domains]:
            found.append(
                f"{setting_of(mixed[0])}: the mesh takes the devices out of their order, but is priced as if it did "
                "not, so its times may be far off. Only reshape the devices, and put the axis that stays on NVLink last"
            )
        if len(settings) > 1 and not all(each.lowering.tokens for each in settings):
            found.append(
                "points are compared by step time, as if each had the same tokens. If the knobs or the nodes change "
                "the batch, have the function return the lowered step and its tokens"
            )
        return found


def _words(given: Mapping[str, Any]) -> Iterator[str]:
    for name in (name for name in keywords(Use.PASS) if name in given):
        flag, value = f"--{name.replace('_', '-')}", given[name]
        for each in value if isinstance(value, list) else [value]:
            yield from () if each is False else (flag,) if each is True else (flag, str(each))
