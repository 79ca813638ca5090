"""Step time against memory. Each point is a fresh search from the input, so `--memory-limit` repeats it exactly."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from decimal import ROUND_CEILING, Context, Decimal
from itertools import pairwise

from autoreorder.errors import NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.options import parse_memory_limit
from autoreorder.report.findings import Figures, FrontierPoint
from autoreorder.report.results import Result
from autoreorder.search import pipeline
from autoreorder.search.rewriting import search as rewriting
from autoreorder.sizes import format_size, parse_size

_SEARCHES = 8  # for time, beside the one for the least memory
_FOUR_DIGITS_UP = Context(prec=4, rounding=ROUND_CEILING)
_LEAST_STEP = 0.001  # of the time or the memory; no point is sought between two that are closer


def search_with_frontier(
    baseline: pipeline.Baseline, goal: Goal, progress: pipeline.Progress | None, stop: threading.Event | None
) -> Result:
    """A search that `stop` cuts short is left out of the frontier."""
    tell, stop = progress or (lambda _: None), stop or threading.Event()
    result = rewriting.search(baseline, goal, lambda share: tell(share / (_SEARCHES + 1)), stop)
    if result.interrupted:
        return result
    found: dict[str, Figures | None] = {}

    def search(limit: str) -> None:
        if limit in found or stop.is_set():
            return
        found[limit] = None
        with suppress(NoLegalOrderError):
            within = replace(goal, minimize="time", memory_limit=parse_memory_limit(limit))
            point = rewriting.search(baseline, within, stop=stop)
            found[limit] = None if point.interrupted else point.output
        tell((len(found) + 1) / (_SEARCHES + 1))

    if goal.minimize == "time":
        found["none" if result.memory_limit_bytes is None else _spelled(result.memory_limit_bytes)] = result.output
    search("none")
    at_any_time = replace(goal, minimize="memory", memory_limit=None, max_slowdown=math.inf)
    least = rewriting.search(baseline, at_any_time, stop=stop).output
    search(_spelled(_rounded_up(least.temporary_bytes)))
    while len(found) < _SEARCHES and not stop.is_set() and (limit := _next_limit(found, least)):
        search(limit)
    points = (FrontierPoint(**vars(figures), memory_limit=limit) for limit, figures in found.items() if figures)
    return replace(result, frontier=_apart(_undominated(points), result.output))


def _next_limit(found: dict[str, Figures | None], least: Figures) -> str | None:
    """Halves the stretch of the curve that leaves the largest area unknown."""
    known = []
    for limit, figures in found.items():
        if figures or limit != "none":
            known.append((figures.temporary_bytes, figures.step_us) if figures else (parse_size(limit), least.step_us))
    stretches = [
        ((high - low) * (slow - fast), _spelled(_rounded_up((low + high) // 2)))
        for (low, slow), (high, fast) in pairwise(sorted(set(known)))
        if slow - fast > _LEAST_STEP * slow and high - low > _LEAST_STEP * high
    ]
    return max((each for each in stretches if each[1] not in found), default=(0, None))[1]


def _undominated(points: Iterable[FrontierPoint]) -> tuple[FrontierPoint, ...]:
    kept: list[FrontierPoint] = []
    for point in sorted(points, key=lambda each: (each.temporary_bytes, each.step_us)):
        if not kept or point.step_us < kept[-1].step_us:
            kept.append(point)
    return tuple(kept)


def _apart(points: tuple[FrontierPoint, ...], own: Figures) -> tuple[FrontierPoint, ...]:
    """Without each point that the next one beats for all but the same memory. The result's own point stays."""
    beaten = [
        point
        for point, faster in pairwise(points)
        if format_size(point.temporary_bytes) == format_size(faster.temporary_bytes) and point.step_us != own.step_us
    ]
    return tuple(point for point in points if point not in beaten)


def _rounded_up(size: int) -> int:
    return int(_FOUR_DIGITS_UP.create_decimal(size))


def _spelled(size: int) -> str:
    """Exactly: with a unit if four digits hold it, else in bytes."""
    for power, unit in ((9, "GB"), (6, "MB")):
        if size >= 10**power and size == _rounded_up(size):
            return f"{Decimal(size).scaleb(-power).normalize():f}{unit}"
    return str(size)
