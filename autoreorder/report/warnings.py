"""What a user has to know before running a module, or the result of a search."""

from __future__ import annotations

from collections.abc import Iterator

from autoreorder.allocation.device_memory import DeviceMemory, device_memory, host_state_bytes
from autoreorder.allocation.rematerialization import rematerialization_limit, rematerialized
from autoreorder.allocation.rules import AGREEMENT, CHECKED_JAX_RELEASES, is_checked_release
from autoreorder.figures import Figures
from autoreorder.goal import Goal
from autoreorder.hlo.module import Module
from autoreorder.hlo.writer import output_warnings
from autoreorder.job.pools import PINNED_GIB, PINNED_VARIABLE
from autoreorder.report.limits import exactly
from autoreorder.rewrites.inlining import inline_calls
from autoreorder.rewrites.kinds import KINDS
from autoreorder.search.baseline import Baseline
from autoreorder.search.outcome import Outcome
from autoreorder.sizes import format_size
from autoreorder.target import Target

_GIB = 1 << 30
_NEGLIGIBLE = 1 << 16  # bytes


def of_input(baseline: Baseline, goal: Goal, temporary_bytes: int) -> Iterator[str]:
    """In an order that takes `temporary_bytes`."""
    source = baseline.source
    yield from baseline.warnings
    if not source.is_scheduled:
        yield (
            f"{source.source}: the module has no schedule, so its text order stands for the input. Estimates "
            "before fusion are rough, and XLA's copy insertion has not run on it"
        )
    yield from _device_warnings(source, baseline.device, temporary_bytes, goal)
    yield from _prediction_warnings(source, baseline.target, baseline.figures.temporary_bytes)


def of_search(outcome: Outcome, output: Figures) -> Iterator[str]:
    source = outcome.baseline.source
    yield from output_warnings(source)
    if outcome.goal.time_limit is not None:
        yield "a time limit gives up determinism: another run, or another host, may reach another order"
    if outcome.best.time > outcome.budget.deadline and not outcome.baseline.target.passes_follow:  # its line tells
        yield f"{source.source}: the input breaks the limits that were set, so the result is slower than the input"
    for each in outcome.unproven:
        yield f"{source.source}: {each.instruction} is left as it is, although {each.kind} would help: {each.reason}"
    if outcome.best.rewritten.has_rewrites:
        yield from (f"{source.source}: {each}" for each in _rewrite_warnings(outcome, output))


def of_workspaces(outcome: Outcome, limit: int, reached: int) -> Iterator[str]:
    """The limit was kept by the sizes that all hosts agree on, and this host's own are larger."""
    tolerance = AGREEMENT if outcome.goal.memory_limit == "input" else 0
    if not outcome.missed and reached > limit * (1 + tolerance):
        yield (
            f"{outcome.baseline.source.source}: with the workspaces that autotuning chose on this host, XLA will "
            f"allocate {exactly(reached)} of temporaries, against a limit of {exactly(limit)}. The order stays, as "
            "all hosts must have the same"
        )


def replay_warnings(source: Module) -> Iterator[str]:
    """Each completes a sentence that begins with the file of a plan for this module."""
    if inline_calls(source) is not source:
        yield "has the module's calls inlined, so it will not fit a compile that keeps them"
    if copies := rematerialized(source):
        yield (
            f"comes from a module that XLA has rematerialized ({copies[0].name} is such a copy), so it will not fit "
            "what the pass sees. Dump and run the job with --xla_disable_hlo_passes=rematerialization in XLA_FLAGS, "
            "or with a higher --xla_gpu_memory_limit_slop_factor, and make the plan again"
        )


def _rewrite_warnings(outcome: Outcome, output: Figures) -> Iterator[str]:
    baseline, best, target = outcome.baseline, outcome.best, outcome.baseline.target
    kinds = {each.kind for stage in best.rewritten.stages for each in stage.candidates}
    yield from (kind.warning for name, kind in KINDS.items() if name in kinds and kind.warning)
    counted = best.footprint.counted_bytes
    if target.rematerializes and counted > (limit := rematerialization_limit(baseline.source, target)):
        yield (
            f"XLA will still rematerialize after the rewrites, as it counts {format_size(counted)}, host memory "
            f"included, against its limit of {format_size(limit)}. That adds work and changes the allocation; to "
            "prevent it, set xla_disable_hlo_passes=rematerialization"
        )
    pinned = output.host_bytes + host_state_bytes(baseline.source)
    is_new = output.host_bytes > baseline.figures.host_bytes
    if is_new and pinned > PINNED_GIB * _GIB and target.host_pool_bytes is None:
        yield (
            f"the step needs {format_size(pinned)} of pinned host memory for each GPU, and JAX allows "
            f"{PINNED_GIB} GiB unless told otherwise: set {PINNED_VARIABLE}={pinned // _GIB + 1} or more before JAX "
            "starts, or set a host memory limit"
        )


def _device_warnings(module: Module, device: DeviceMemory, temporary_bytes: int, goal: Goal) -> Iterator[str]:
    if device.fits(temporary_bytes):
        return
    needed, capacity = device.needed_bytes(temporary_bytes), format_size(device.capacity_bytes)
    parts = (
        f"{format_size(device.argument_bytes)} of arguments, {format_size(device.result_bytes)} of results and "
        f"{format_size(temporary_bytes)} of temporaries"
    )
    if needed > device.capacity_bytes:
        finding = f"does not fit: it needs {format_size(needed)}, more than the device's memory of {capacity}"
    else:
        reserve = format_size(device.reserve_bytes)
        finding = f"may not fit: it needs {format_size(needed)} of {capacity}, which cuts into a reserve of {reserve}"
    advice = "" if goal.memory_limit == "device" else "; try --memory-limit device"
    yield f"{module.source}: the step {finding} ({parts}){advice}"


def _prediction_warnings(module: Module, target: Target, predicted_bytes: int) -> Iterator[str]:
    """Reasons to doubt our figure for the module as it is written."""
    if target.jax_version and not is_checked_release(target.jax_version):
        yield (
            f"XLA's allocation is predicted by the rules of JAX {CHECKED_JAX_RELEASES[0]} to "
            f"{CHECKED_JAX_RELEASES[-1]}, and has not been checked against JAX {target.jax_version}; read "
            "`compiled.memory_analysis()` before a tight job runs"
        )
    at_stake = min(device_memory(module, target).result_bytes, predicted_bytes)
    if not (target.jax_version or target.temp_buffer_mode) and at_stake > max(AGREEMENT * predicted_bytes, _NEGLIGIBLE):
        yield (
            f"{module.source}: nothing tells which JAX compiled it, so the allocation is that of JAX "
            f"{CHECKED_JAX_RELEASES[-1]}. Earlier ones keep temporaries in results, and allocate up to about "
            f"{format_size(at_stake)} less; --jax-version names the release"
        )
    stated = module.stated_temporary_bytes
    if stated is not None and abs(predicted_bytes - stated) > AGREEMENT * stated:
        yield (
            f"{module.source}: XLA allocated {exactly(stated)} of temporaries, but {exactly(predicted_bytes)} are "
            "predicted, so its release or its flags have other rules; leave a margin under the memory limit"
        )
