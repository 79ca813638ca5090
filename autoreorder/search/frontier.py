"""Step time against memory. Each point is a fresh search from the input, so `--memory-limit` repeats it exactly."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from decimal import ROUND_CEILING, Context, Decimal
from itertools import pairwise

from autoreorder.figures import Figures, FrontierPoint
from autoreorder.goal import Goal
from autoreorder.search.baseline import Baseline
from autoreorder.search.loop import search
from autoreorder.search.outcome import Outcome
from autoreorder.sizes import format_size, parse_size

_SEARCHES = 8  # for time, beside the one for the least memory
_FOUR_DIGITS_UP = Context(prec=4, rounding=ROUND_CEILING)
_LEAST_STEP = 0.001  # of the time or the memory; no point is sought between two that are closer


def with_frontier(
    baseline: Baseline, goal: Goal, progress: Callable[[float], None] | None, stop: threading.Event | None
) -> tuple[Outcome, tuple[FrontierPoint, ...]]:
    """A search that `stop` cuts short is left out of the frontier."""
    tell, stop = progress or (lambda _: None), stop or threading.Event()
    own = search(baseline, goal, progress=lambda share: tell(share / (_SEARCHES + 1)), stop=stop)
    if own.interrupted or own.missed:
        return own, ()
    found: dict[str, Figures | None] = {}

    def add(limit: int | None) -> None:
        if _spelled(limit) not in found and not stop.is_set():
            point = search(baseline, replace(goal, minimize="time", memory_limit=limit, max_slowdown=None), stop=stop)
            found[_spelled(limit)] = None if point.interrupted or point.missed else point.figures
            tell((len(found) + 1) / (_SEARCHES + 1))

    if goal.minimize == "time":
        found[_spelled(own.limit_bytes)] = own.figures
    add(None)
    least = search(
        baseline, replace(goal, minimize="memory", memory_limit=None, max_slowdown=math.inf), stop=stop
    ).figures
    add(_rounded_up(least.temporary_bytes))
    while len(found) < _SEARCHES and not stop.is_set() and (limit := _next_limit(found, least)):
        add(parse_size(limit))
    points = (FrontierPoint(**vars(figures), memory_limit=limit) for limit, figures in found.items() if figures)
    return own, _apart(_undominated(points), own.figures)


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


def _spelled(size: int | None) -> str:
    """Exactly: with a unit if four digits hold it, else in bytes."""
    if size is None:
        return "none"
    for power, unit in ((9, "GB"), (6, "MB")):
        if size >= 10**power and size == _rounded_up(size):
            return f"{Decimal(size).scaleb(-power).normalize():f}{unit}"
    return str(size)
