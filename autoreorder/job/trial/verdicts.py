"""From times to a winner, and from a trial's record to its line."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median

from ..dispatch import Fields

XLA, OURS = "xla", "ours"
_STANDARD_ERRORS = 2
# For normal noise: the standard error of a median, over the median absolute deviation and times the root of the count.
_ERROR_OF_MEDIAN = 1.4826 * 1.2533
_LEAST_NOISE = 0.001  # of a step: a GPU's clock drifts by more than a few runs can show
_MOST_NAMES = 3


def noise_us(a: Sequence[float], b: Sequence[float]) -> float:
    """How far the medians of two sets of runs may differ by chance. One stalled run does not widen it."""
    errors = (median(abs(us - median(each)) for us in each) * _ERROR_OF_MEDIAN / len(each) ** 0.5 for each in (a, b))
    return max(_STANDARD_ERRORS * math.hypot(*errors), _LEAST_NOISE * median(a))


def is_faster(runs_us: Sequence[float], than_us: Sequence[float]) -> bool:
    return median(runs_us) < median(than_us) - noise_us(than_us, runs_us)


def breaks_promise(trial: Fields) -> bool:
    return trial.get("same_bits") is False and bool(trial["promised_same_bits"])


def sentence(trial: Fields) -> str:
    if "skipped" in trial:
        return f"no trial, since {trial['skipped']}"
    devices = f"{trial['devices']:,} {trial['platform'].upper()}{'s' if trial['devices'] > 1 else ''}"
    parts = [f"measured {'earlier ' if trial.get('is_recalled') else ''}on {devices}: {_times(trial)}", _bits(trial)]
    if trial["unrepeatable"]:
        parts.append(f"not compared, as XLA's own bits vary: {_names(trial['unrepeatable'])}")
    if trial["is_refined"]:
        parts.append("ours was searched again with the measured durations")
    used = "ours is used" if trial["used"] == OURS else "XLA's is used"
    return "; ".join(filter(None, [*parts, f"{used}, {trial['reason']}" if trial["reason"] else used]))


def _times(trial: Fields) -> str:
    theirs, ours = trial["xla_step_us"], trial["our_step_us"]
    if theirs is None:
        return f"ours {_milliseconds(ours)} (predicted {_milliseconds(trial['predicted_our_step_us'])})"
    if ours is None:
        return f"XLA {_milliseconds(theirs)}"
    change = f"{ours / theirs - 1:+.1%}"
    if trial["predicted_xla_step_us"] and trial["predicted_our_step_us"]:
        change += f"; predicted {trial['predicted_our_step_us'] / trial['predicted_xla_step_us'] - 1:+.1%}"
    return f"XLA {_milliseconds(theirs)}, ours {_milliseconds(ours)} ({change})"


def _bits(trial: Fields) -> str:
    if trial["same_bits"]:
        return "the same bits"
    if not trial["differing"]:
        return ""
    how = f"{_names(trial['differing'])}, by up to {trial['difference']:.2g} in relative norm"
    return f"THE BITS DIFFER in {how}" if breaks_promise(trial) else f"other bits, as --remat allows, in {how}"


def _names(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:_MOST_NAMES]))
    return listed if len(names) <= _MOST_NAMES else f"{listed} and {len(names) - _MOST_NAMES:,} more"


def _milliseconds(us: float | None) -> str:
    return "nothing" if us is None else f"{us / 1000:,.0f} ms" if us >= 1e5 else f"{us / 1000:.3g} ms"
