"""The command that covers many modules and clusters."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from autoreorder import files
from autoreorder.cli.console import OutputFile, check_writable
from autoreorder.cli.flags import takes_flags
from autoreorder.cli.studies import Workers, note_saved, open_runner, page_for, warn_of
from autoreorder.errors import InputError
from autoreorder.options import Options, Use
from autoreorder.report.text import aligned, one_line

if TYPE_CHECKING:
    from autoreorder.studies.rows import Row
    from autoreorder.studies.sweep.settings import SweepSettings


@takes_flags(Use.OPTIMIZE)
def sweep(
    *inputs: str,
    output: Annotated[OutputFile, Parameter(name=["--output", "-o"])],
    preset: str | None = None,
    cluster: list[str] | None = None,
    vary: list[str] | None = None,
    memory_limit: list[str] | None = None,
    profile: list[str] | None = None,
    profile_cluster: str | None = None,
    keep_kernel_times: bool = False,
    report: OutputFile | None = None,
    workers: Workers = None,
    scheduler: str | None = None,
    **options: Any,
) -> int:
    """Optimize modules on many clusters, and tabulate the results. A sweep that was stopped resumes.

    A dump fixes the device count and the sharding: only the hardware varies.

    Parameters
    ----------
    inputs
        Modules or dump folders, a sweep file (.toml), or both. Flags replace what the file says.
    output
        The CSV file. Finished points are saved beside it, in a folder named NAME.points.
    preset
        A sweep file that comes with autoreorder: network, gpus or nvlink.
    cluster
        A preset or a cluster file; dgx-h100 by default. May be repeated.
    vary
        KEY=V1,V2 for a key of a cluster file, such as nic_gbit_per_gpu=100,400. May be repeated.
    memory_limit
        input (the default), device, none, or a size such as 40GB. May be repeated.
    profile
        Measured kernel times, once for each module. Collectives always come from the cost model.
    profile_cluster
        Where the profiles were recorded; the first cluster by default. On other GPUs, kernels are rescaled.
    keep_kernel_times
        Do not rescale the profiles' kernels.
    report
        Where to write the page of plots; NAME.html beside the CSV by default.
    workers
        How many local processes; one for each core by default.
    scheduler
        The address of a Dask scheduler, to run there instead.
    """
    from autoreorder.studies.sweep.page import KIND, sweep_page
    from autoreorder.studies.sweep.rows import SCOPE, format_csv
    from autoreorder.studies.sweep.settings import parse_memory_limits

    page = page_for(output, report, KIND, workers, scheduler)
    settings = _settings(
        inputs,
        preset,
        vary or [],
        clusters=tuple(cluster or ()),
        memory_limits=parse_memory_limits(memory_limit or ()),
        profiles=tuple(profile or ()),
        profile_cluster=profile_cluster,
        keep_kernel_times=keep_kernel_times,
    )
    check_writable(output, page, inputs=(*inputs, *settings.modules, *settings.profiles, *settings.clusters))
    chosen = Options.of(Use.OPTIMIZE, settings.options | options)
    rows = _run(settings, chosen, output, workers, scheduler)
    files.write_bytes(output, format_csv(rows).encode())
    files.write_bytes(page, sweep_page(rows).encode())
    _print(rows)
    print(one_line(f"Wrote {output} and {page}. {SCOPE}"))
    return 1 if all(row.priced.error for row in rows) else 0


def _settings(inputs: tuple[str, ...], preset: str | None, vary: list[str], **flags: Any) -> SweepSettings:
    from autoreorder.studies.sweep.settings import SweepSettings, parse_vary, preset_path, read_settings

    sweep_files = [each for each in inputs if each.lower().endswith(".toml")]
    flags["modules"] = tuple(each for each in inputs if each not in sweep_files)
    sweep_files += [preset_path(preset)] if preset else []
    if len(sweep_files) > 1:
        raise InputError(f"{sweep_files[1]}: a second sweep file; give one. A cluster file goes after --cluster")
    base = read_settings(sweep_files[0]) if sweep_files else SweepSettings()
    given = {key: each for key, each in flags.items() if each}
    return base.model_copy(update=given | {"vary": base.vary | parse_vary(vary)})


def _run(
    settings: SweepSettings, options: Options, output: Path, workers: int | None, scheduler: str | None
) -> list[Row]:
    from autoreorder.studies.rows import Row
    from autoreorder.studies.sweep.points import complete, plan
    from autoreorder.studies.sweep.worker import Searched

    points, subjects = plan(settings, options)
    searches = [point.search for point in points]
    with open_runner(Searched, output, workers, scheduler) as runner:
        found = runner.saved(searches)
        note_saved(sum(each.key in found for each in searches), len(points), output)
        complete(searches, subjects, runner, found)
    counts = options.tokens_per_step, options.model_flops
    return [Row(point.coordinates, found[point.search.key], *counts) for point in points]


def _print(rows: list[Row]) -> None:
    from autoreorder.studies.rows import failures
    from autoreorder.studies.sweep.curves import findings_table
    from autoreorder.studies.sweep.rows import rows_table, warnings

    warn_of(warnings(rows))
    warn_of(failures(rows))
    for table in (rows_table(rows), findings_table(rows)):
        if table.rows:
            print(*aligned(table), "", sep="\n")
