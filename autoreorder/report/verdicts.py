"""What a result or an analysis comes to, in a few sentences."""

from __future__ import annotations

from autoreorder.report.explain.causes import Cause
from autoreorder.report.explain.compute import remat_hint
from autoreorder.report.explain.waits import time_by_cause
from autoreorder.report.results import Analysis, Result
from autoreorder.report.summary import orders_of
from autoreorder.report.text import format_time
from autoreorder.sizes import format_size

_NEGLIGIBLE_GAP = 0.0005
_NOTABLE_SHARE = 0.005  # of the step
_INHERENT = (Cause.SATURATED, Cause.SCARCE, Cause.DEPENDENT)
_REMEDIES = {
    Cause.MEMORY: "The memory limit accounts for {}: see `optimize --frontier`.",
    Cause.GROUP: "Scheduling groups account for {}: see `optimize --ignore-groups`.",
    Cause.EDGE: "Control edges and hazards account for {}: no order may break them.",
    Cause.SYNCHRONOUS: "Collectives that must stay synchronous account for {}.",
}


def result_verdict(result: Result) -> str:
    return " ".join(filter(None, (_fit_verdict(result), _order_verdict(result))))


def _fit_verdict(findings: Analysis | Result) -> str:
    """Nothing, if it fits and always did."""
    room, orders = findings.device.room_bytes, orders_of(findings)
    before, after = (each.temporary_bytes - room for each in (orders[0], orders[-1]))
    if not findings.device.fits(orders[-1].temporary_bytes):
        return f"The step does not fit the GPU: its temporaries are {format_size(after)} more than their room."
    return f"Before, the step did not fit the GPU, by {format_size(before)}. Now it fits." if before > 0 else ""


def _order_verdict(result: Result) -> str:
    """With rewrites, the bounds hold for every choice of them, and not only for the orders of this one."""
    if result.interrupted:
        return "The search was stopped early; this is the best order so far."
    order = "choice of rewrites" if result.rewrites else "order"
    unused = "No rewrite was found to help. " if result.goal.rewrite and not result.rewrites else ""
    if (floor := result.lower_bound_bytes) is not None:
        if not floor and result.output.temporary_bytes:
            return f"{unused}This is the least memory that was found; no bound on it is proven."
        least = format_size(floor) if floor < result.output.temporary_bytes else "this one"
        return f"{unused}No {order}, however slow, needs less memory than {least}."
    return unused + " ".join(filter(None, (_time_verdict(result, order), _with_more_memory(result))))


def _with_more_memory(result: Result) -> str:
    """Where the bounds with and without the limit are alike, it is not proven that the limit is what costs time."""
    unlimited_us, step_us = result.unlimited_bound_us, result.output.step_us
    if result.memory_limit_bytes is None or unlimited_us >= (1 - _NOTABLE_SHARE) * step_us:
        return ""
    if result.frontier:  # other limits were tried, so there is no need to guess
        fastest = min(result.frontier, key=lambda each: each.step_us)
        gain = 1 - fastest.step_us / step_us
        found = f"With --memory-limit {fastest.memory_limit}, it is {gain:.1%} faster."
        return found if gain >= _NEGLIGIBLE_GAP else "No other memory limit was found to be faster."
    if unlimited_us >= (1 - _NOTABLE_SHARE) * result.lower_bound_us:
        return "More memory could gain a part of that: try --memory-limit none."
    return f"More memory could gain up to {1 - unlimited_us / step_us:.1%}: try --memory-limit none."


def _time_verdict(result: Result, order: str) -> str:
    within = "" if result.memory_limit_bytes is None else " within the memory limit"
    if result.gap > _NEGLIGIBLE_GAP:
        most = 1 - result.lower_bound_us / result.output.step_us
        return f"No {order}{within} is more than {most:.2%} faster than this one."
    if result.output.step_us == result.input.step_us:
        return _at_the_bound(order + within)
    return f"This {order} is optimal{within}" + (f", to {_NEGLIGIBLE_GAP:.2%}." if result.gap else ".")


def _at_the_bound(order: str) -> str:
    return f"No {order} can make this step faster: the input is at the lower bound."


def analysis_verdict(analysis: Analysis) -> list[str]:
    gain_us, notable_us = analysis.step_us - analysis.lower_bound_us, _NOTABLE_SHARE * analysis.step_us
    by_cause, found = time_by_cause(analysis.waits), [_at_the_bound("order")]
    waited_us, saving_us = sum(by_cause.values()), sum(wait.saving_us for wait in analysis.waits)
    if analysis.gap > _NEGLIGIBLE_GAP:
        found = [f"Reordering can gain at most {gain_us / analysis.step_us:.1%} ({format_time(gain_us)})."]
        if waited_us - saving_us > notable_us:
            found.append(f"Hiding a wait saves about {saving_us / waited_us:.0%} of it, since overlap slows kernels.")
    hideable_us = gain_us * waited_us / saving_us if saving_us else 0.0
    inherent_us = sum(by_cause.get(cause, 0.0) for cause in _INHERENT)
    if (stuck_us := min(analysis.exposed_us - hideable_us, inherent_us)) > notable_us:
        found.append(
            f"Only another sharding, pipelining or a faster link can remove {format_time(stuck_us)} of waiting."
        )
    notable = [cause for cause in _REMEDIES if by_cause.get(cause, 0.0) > notable_us]
    remedies = (_REMEDIES[cause].format(format_time(by_cause[cause])) for cause in notable)
    free_bytes = analysis.device.room_bytes - analysis.temporary_bytes
    hint = remat_hint(analysis.explanations[0].lowered, analysis.target.cluster, free_bytes, analysis.step_us)
    return [*filter(None, [_fit_verdict(analysis), *found, *remedies, hint])]
