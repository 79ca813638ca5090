"""What is said when a limit is out of reach: by how much, which arrays are in the way and why, and the remedy."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import replace

from autoreorder.errors import NoLegalOrderError
from autoreorder.hlo import opcodes
from autoreorder.options.values import parse_rewrites
from autoreorder.report.explain.peak import LiveBuffer, Peak, find_peak
from autoreorder.report.explain.terms import Labels
from autoreorder.search.candidate import Candidate
from autoreorder.search.loop import search
from autoreorder.search.outcome import Outcome
from autoreorder.sizes import format_size

_ARRAYS_NAMED = 3
_MOSTLY = 0.75  # of the GPU
_REMATERIALIZATION_REMEDY = (
    "To reorder it, raise xla_gpu_memory_limit_slop_factor, or set xla_disable_hlo_passes=rematerialization"
)


def exactly(count: int) -> str:
    return f"{format_size(count)} ({count:,} bytes)" if count >= 1000 else format_size(count)


def may_be_used(outcome: Outcome) -> bool:
    """Whether its best candidate is of any use, although it misses the limit."""
    return outcome.goal.memory_limit != "input" and not _sets_off_rematerialization(outcome, outcome.best)


def miss_error(outcome: Outcome, hints: bool, stop: threading.Event | None) -> NoLegalOrderError:
    nearest, budget, name = outcome.missed, outcome.budget, outcome.plan_source or outcome.baseline.source.source
    assert nearest
    limits, reached = budget.limits_of(nearest), nearest.allocation.most_bytes
    if budget.fits(nearest):
        cost, allowed = nearest.time / 1000 / outcome.baseline.figures.step_us - 1, outcome.goal.max_slowdown or 0
        return NoLegalOrderError(
            f"{name}: the fastest step found within the memory limit of {exactly(budget.stated_bytes)} is {cost:.1%} "
            f"slower than the input, and max-slowdown allows {allowed:.1%}",
            outcome.best.allocation.most_bytes,
            outcome.bounds.memory,
        )
    if _sets_off_rematerialization(outcome, nearest):
        counted = max(
            nearest.allocation.footprint.counted_bytes,
            outcome.baseline.agreed.counted_bytes * (not outcome.plan_source),
        )
        cause = (
            f"XLA will rematerialize after the pass, as it counts {exactly(counted)} against its limit of "
            f"{exactly(limits.counted_bytes)}, and what it would then allocate for another order cannot be known"
        )
        if outcome.plan_source:
            return NoLegalOrderError(f"{name}: with its order, {cause}. {_REMATERIALIZATION_REMEDY}")
        remedy = f"No order was found that is as fast and small enough to prevent that. {_REMATERIALIZATION_REMEDY}"
        hint = _rewriting_hint(outcome, stop) if hints else ""
        return NoLegalOrderError(". ".join(filter(None, (cause, remedy, hint))))
    if outcome.plan_source:
        needs = f"{reached:,} temporary bytes here; the limit is {limits.temporary_bytes:,}"
        if budget.excess(nearest) <= 0:
            needs = (
                f"{nearest.allocation.footprint.host_bytes:,} bytes of host memory; the limit is {budget.host_bytes:,}"
            )
        return NoLegalOrderError(f"{name}: the plan's order needs {needs}", reached)
    sentences = [*_out_of_reach(outcome, nearest), _rewriting_hint(outcome, stop) if hints else ""]
    return NoLegalOrderError(f"{name}: {'. '.join(filter(None, sentences))}", reached, outcome.bounds.memory)


def _sets_off_rematerialization(outcome: Outcome, candidate: Candidate) -> bool:
    limits = outcome.budget.limits_of(candidate)
    return candidate.allocation.footprint.counted_bytes > limits.counted_bytes or not limits.may_be_slower


def _out_of_reach(outcome: Outcome, nearest: Candidate) -> Iterator[str]:
    limit, floor, device = (
        outcome.budget.limits_of(nearest).temporary_bytes,
        outcome.bounds.memory or 0,
        outcome.baseline.device,
    )
    what = "choice of rewrites" if outcome.goal.rewrite else "order"
    yield (
        f"no {what} was found within the memory limit of {exactly(limit)} of temporaries; the lowest found needs "
        f"{exactly(nearest.allocation.most_bytes)}"
    )
    if outcome.goal.memory_limit == "device":
        sizes = device.capacity_bytes, device.argument_bytes, device.result_bytes, device.reserve_bytes
        yield "That limit is the GPU's {}, less {} of arguments, {} of results and a reserve of {}".format(
            *map(format_size, sizes)
        )
    if floor > limit:
        yield f"The limit is provably impossible: every {what} needs at least {exactly(floor)}"
    elif not outcome.goal.rewrite:
        proven = f": only less than {exactly(floor)} is" if floor else ""
        yield f"The limit is not proven impossible{proven}. A higher effort may reach it"
    lowered = nearest.rewritten.lowered
    peak = find_peak(lowered, nearest.schedule, Labels(lowered))
    named = (
        f"{each.name} ({each.shape}, {format_size(each.size_bytes)}{f', from {each.source}' if each.source else ''}), "
        f"as {_why_it_stays(outcome, nearest, peak, each)}"
        for each in peak.buffers[:_ARRAYS_NAMED]
    )
    if peak.buffers:
        yield f"The largest arrays in the way, during {peak.instruction}: {'; '.join(named)}"
    yield _remedy(outcome, nearest, peak, limit)


def _is_in_use(nearest: Candidate, peak: Peak, array: LiveBuffer) -> bool:
    """Whether the instruction that runs at the peak makes or reads it."""
    if array.problem != peak.problem:
        return False
    schedule, source = nearest.schedule.schedules[peak.problem], nearest.rewritten.lowered.sources[peak.problem]
    node = int(schedule.order[peak.position])
    return any(
        size == array.size_bytes and node in (maker, *users) and source.instruction(maker).name == array.name
        for size, maker, users in schedule.problem.buffers
    )


def _is_host_full(outcome: Outcome, nearest: Candidate, peak: Peak) -> bool:
    idle = (each.size_bytes for each in peak.buffers[:_ARRAYS_NAMED] if not _is_in_use(nearest, peak, each))
    return max(idle, default=0) > outcome.budget.spare_host_bytes(nearest)


def _why_it_stays(outcome: Outcome, nearest: Candidate, peak: Peak, array: LiveBuffer) -> str:
    if _is_in_use(nearest, peak, array):
        return f"{peak.instruction} needs it"
    if array.size_bytes == outcome.bounds.memory and array.size_bytes > outcome.budget.stated_bytes:
        return "it alone is over the limit"
    if not outcome.goal.rewrite:
        return f"{array.last_user} reads it later"
    if array.size_bytes > outcome.budget.spare_host_bytes(nearest):
        return f"the host's {format_size(outcome.budget.host_bytes)} have no room for it"
    reasons = [
        each.reason
        for each in outcome.refusals
        if (each.computation, each.instruction) == (array.computation, array.name)
    ]
    if reasons:
        return reasons[0]
    return "a loop carries it" if array.problem != peak.problem else "no rewrite that was allowed frees it there"


def _remedy(outcome: Outcome, nearest: Candidate, peak: Peak, limit: int) -> str:
    in_use = sum(each.size_bytes for each in peak.buffers[: 4 * _ARRAYS_NAMED] if _is_in_use(nearest, peak, each))
    device = outcome.baseline.device
    if outcome.goal.memory_limit == "device" and device.argument_bytes > _MOSTLY * device.capacity_bytes:
        return (
            f"The arguments take {format_size(device.argument_bytes)}: shard them further, or keep the optimizer's "
            "state in pinned_host memory"
        )
    if max(in_use, (outcome.bounds.memory or 0) * bool(outcome.goal.rewrite)) > limit:
        return (
            "One instruction needs more than the limit: make its arrays smaller, by sharding them, by a smaller "
            "batch, or by computing them in tiles with jax.lax.map"
        )
    if not outcome.goal.rewrite:
        return ""
    if _is_host_full(outcome, nearest, peak):
        return "Allow more host memory with --host-memory-limit, or store less with --remat auto or jax.checkpoint"
    largest, module = peak.buffers[0] if peak.buffers else None, nearest.rewritten.lowered.module
    if largest and largest.problem != peak.problem:
        maker = module.computations[largest.computation].by_name[largest.name]
        if opcodes.kind(module, maker) == "all-gather":
            return "Those are gathered ahead of a loop: gather each layer's share inside the loop instead"
    return "Store less with --remat auto or jax.checkpoint, shard those arrays further, or take a smaller batch"


def _rewriting_hint(outcome: Outcome, stop: threading.Event | None) -> str:
    """What all rewrites would reach. Empty unless the order alone has missed a limit that the user set."""
    if outcome.goal.rewrite or outcome.goal.memory_limit == "input" or outcome.interrupted:
        return ""
    goal = replace(
        outcome.goal, rewrite=parse_rewrites("all"), rewrites_only_to_fit=False, minimize="time", max_slowdown=None
    )
    found = search(outcome.baseline, replace(goal, effort="low", solver="auto"), stop=stop)
    option = 'rewrite="all"' if outcome.baseline.target.passes_follow else "--rewrite all"
    if found.missed:
        return f"With {option}, a quick search reaches {format_size(found.missed.allocation.most_bytes)}"
    before, after = outcome.baseline.figures, found.figures
    change = after.step_us / before.step_us - 1 if before.step_us else 0.0
    return f"With {option} it fits: {format_size(after.temporary_bytes)}, at {change:+.1%} of the input's step time"
