"""What is said when a step does not fit: its limit, its device, or the limit over which XLA rematerializes."""

from __future__ import annotations

from collections.abc import Iterator

from autoreorder.allocation.device_memory import DeviceMemory, device_memory
from autoreorder.allocation.rules import AGREEMENT, CHECKED_JAX_RELEASES, is_checked_release
from autoreorder.goal import Goal
from autoreorder.hlo.module import Module
from autoreorder.report.explain.peak import Peak
from autoreorder.sizes import format_size
from autoreorder.target import Target

_ARRAYS_NAMED = 3
_NEGLIGIBLE = 1 << 16  # bytes


def limit_missed(limit: int, reached: int) -> str:
    return (
        f"no order was found within the memory limit of {_exactly(limit)} of temporaries; the lowest found needs "
        f"{_exactly(reached)}"
    )


def workspaces_differ(limit: int, reached: int) -> str:
    return (
        f"with the workspaces that autotuning chose on this host, XLA will allocate {_exactly(reached)} of "
        f"temporaries, against {_exactly(limit)} for its own order. The order stays, as all hosts must have the same"
    )


def verdict(limit: int, floor: int) -> str:
    """`floor` holds for XLA's allocation, not only for live bytes."""
    if floor > limit:
        return f"The limit is provably impossible: every order needs at least {_exactly(floor)}"
    proven = f": only less than {_exactly(floor)} is" if floor else ""
    return f"The limit is not proven impossible{proven}. A higher effort may reach it"


def in_the_way(peak: Peak) -> str:
    named = [
        f"{each.name} ({each.shape}, {format_size(each.size_bytes)}{f', from {each.source}' if each.source else ''})"
        for each in peak.buffers[:_ARRAYS_NAMED]
    ]
    return f"The largest arrays in the way, during {peak.instruction}: {', '.join(named)}" if named else ""


def device_arithmetic(device: DeviceMemory) -> str:
    return (
        f"That limit is the GPU's {format_size(device.capacity_bytes)}, less {format_size(device.argument_bytes)} of "
        f"arguments, {format_size(device.result_bytes)} of results and a reserve of {format_size(device.reserve_bytes)}"
    )


def rematerialization_starts(counted: int, limit: int) -> str:
    return (
        f"XLA will rematerialize after the pass, as it counts {_exactly(counted)} against its limit of "
        f"{_exactly(limit)}, and what it would then allocate for another order cannot be known"
    )


def rematerialization_follows(counted: int, limit: int) -> str:
    return (
        f"XLA will still rematerialize after the rewrites, as it counts {format_size(counted)}, host memory included, "
        f"against its limit of {format_size(limit)}. That adds work and changes the allocation; to prevent it, set "
        "xla_disable_hlo_passes=rematerialization"
    )


REMATERIALIZATION_REMEDY = (
    "To reorder it, raise xla_gpu_memory_limit_slop_factor, or set xla_disable_hlo_passes=rematerialization"
)


def device_warnings(module: Module, device: DeviceMemory, temporary_bytes: int, goal: Goal) -> Iterator[str]:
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


def prediction_warnings(module: Module, target: Target, predicted_bytes: int) -> Iterator[str]:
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
            f"{module.source}: XLA allocated {_exactly(stated)} of temporaries, but {_exactly(predicted_bytes)} are "
            "predicted, so its release or its flags have other rules; leave a margin under the memory limit"
        )


def _exactly(count: int) -> str:
    return f"{format_size(count)} ({count:,} bytes)" if count >= 1000 else format_size(count)
