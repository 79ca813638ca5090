"""Step time against memory. Each point is a fresh search from the input, so `--memory-limit` repeats it exactly."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import replace
from decimal import ROUND_CEILING, Context, Decimal
from itertools import pairwise

from autoreorder import pipeline
from autoreorder.errors import NoLegalOrderError
from autoreorder.lowering.lower import MAX_STEP_NS
from autoreorder.results import Figures, Result
from autoreorder.solvers.options import SearchOptions

_SEARCHES = 8  # beside the result's own
_FOUR_DIGITS_UP = Context(prec=4, rounding=ROUND_CEILING)
_LEAST_STEP = 0.001  # of the time or the memory; no point is sought between two that are closer


def trace_frontier(
    result: Result, options: SearchOptions, progress: pipeline.Progress, stop: threading.Event
) -> dict[str, Figures]:
    """By memory limit, from the least memory to the least time. A search that `stop` cuts short is left out."""
    study, options_for_time = result._study, replace(options, minimize="time")
    found: dict[str, Figures | None] = {}

    def search(limit: str) -> None:
        if limit in found or stop.is_set():
            return
        found[limit] = None
        with suppress(NoLegalOrderError):
            outcome = pipeline.optimize_study(study, limit, options_for_time, stop=stop)
            found[limit] = None if outcome.interrupted else outcome.output
        progress(len(found) / (_SEARCHES + 1))

    if options.minimize == "time" and not result.interrupted:
        found["none" if result.memory_limit_bytes is None else _spelled(result.memory_limit_bytes)] = result.output
    search("none")
    unhurried = replace(study, input=replace(study.input, step_us=MAX_STEP_NS / 1000))
    least = pipeline.optimize_study(unhurried, None, replace(options, minimize="memory"), stop=stop).output
    search(_spelled(_rounded_up(least.temporary_bytes)))
    while len(found) < _SEARCHES and not stop.is_set() and (limit := _next_limit(found, least)):
        search(limit)
    return _undominated({limit: figures for limit, figures in found.items() if figures})


def _next_limit(found: dict[str, Figures | None], least: Figures) -> str | None:
    """Halves the stretch of the curve that leaves the largest area unknown."""
    known = []
    for limit, figures in found.items():
        size = figures.temporary_bytes if figures else pipeline.parse_memory_limit(limit) or 0
        known.append((size, (figures or least).step_us))
    stretches = [
        ((high - low) * (slow - fast), _spelled(_rounded_up((low + high) // 2)))
        for (low, slow), (high, fast) in pairwise(sorted(set(known)))
        if slow - fast > _LEAST_STEP * slow and high - low > _LEAST_STEP * high
    ]
    return max((each for each in stretches if each[1] not in found), default=(0, None))[1]


def _undominated(points: dict[str, Figures]) -> dict[str, Figures]:
    kept: dict[str, Figures] = {}
    for limit, figures in sorted(points.items(), key=lambda each: (each[1].temporary_bytes, each[1].step_us)):
        if all(figures.step_us < each.step_us for each in kept.values()):
            kept[limit] = figures
    return kept


def _rounded_up(size: int) -> int:
    return int(_FOUR_DIGITS_UP.create_decimal(size))


def _spelled(size: int) -> str:
    """Exactly: with a unit if four digits hold it, else in bytes."""
    for power, unit in ((9, "GB"), (6, "MB")):
        if size >= 10**power and size == _rounded_up(size):
            return f"{Decimal(size).scaleb(-power).normalize():f}{unit}"
    return str(size)
