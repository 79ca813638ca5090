"""The part of a job's line that tells of a result. The job adds the memory, once XLA has allocated it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autoreorder.job.dispatch import step_change
from autoreorder.sizes import format_size

if TYPE_CHECKING:
    from autoreorder.report.results import Result

NO_FIGURES = (
    "there are no figures for this GPU, so another order might be slower. A cluster file or a profile gives some"
)
_DEAR = 0.1  # of the step


def change(result: Result, has_figures: bool) -> str:
    time = step_change(result.input.step_us, result.output.step_us)
    sizes: dict[str, list[int]] = {}
    for each in result.rewrites:
        sizes.setdefault(each.kind, []).append(each.size_bytes)
    kinds = ", ".join(f"{kind} x{len(each)} ({format_size(sum(each))})" for kind, each in sizes.items())
    if not kinds and result.stages:  # a plan's, which are not priced one by one
        kinds = f"{sum(len(stage.candidates) for stage in result.stages)} rewrites"
    return "; ".join(filter(None, [time if has_figures else "step time not known", kinds]))


def dear_fit(result: Result) -> str:
    """For a limit that was met at more than a tenth of the step."""
    before, after = result.input, result.output
    share = after.step_us / (before.step_us or 1) - 1
    if share <= _DEAR or result.goal.minimize == "memory":
        return ""
    waits, work = after.exposed_us - before.exposed_us, after.kernels_us - before.kernels_us
    offloaded = after.host_bytes - before.host_bytes
    if work > waits:
        cause = f"{work / 1e3:,.0f} ms go to computing values again"
    elif offloaded > 0:
        link = result.target.cluster.host_copy_gb_per_s(to_host=True, all_gpus=True)
        cause = f"{waits / 1e3:,.0f} ms go to waiting, as {format_size(offloaded)} cross a host link of {link:.0f} GB/s"
    else:
        cause = f"{waits / 1e3:,.0f} ms go to collectives that have no room to overlap"
    shed = format_size(before.temporary_bytes - after.temporary_bytes)
    return (
        f"making it fit costs {share:.0%} of the step: to shed {shed}, {cause}. It would cost less to store less for "
        "the backward pass (--remat auto, or jax.checkpoint), to take a smaller batch, or to shard over more GPUs"
    )
