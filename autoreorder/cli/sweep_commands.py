"""The command that covers many modules and clusters."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators

from autoreorder import files
from autoreorder.cli.console import OutputFile, check_writable, complain, progress_bar
from autoreorder.cli.flags import takes_flags
from autoreorder.errors import InputError
from autoreorder.options import Options, Use
from autoreorder.report.text import aligned, counted, one_line

if TYPE_CHECKING:
    from autoreorder.studies.sweep.pools import Pool
    from autoreorder.studies.sweep.rows import Row
    from autoreorder.studies.sweep.settings import Settings

_MOST_WARNINGS = 10

Workers = Annotated[int | None, Parameter(validator=validators.Number(gte=1))]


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
    rows = _run(settings, chosen, output.with_suffix(".points"), workers, scheduler)
    files.write_bytes(output, format_csv(rows).encode())
    files.write_bytes(page, sweep_page(rows).encode())
    _print(rows)
    print(one_line(f"Wrote {output} and {page}. {SCOPE}"))
    return 1 if all(row.outcome.error for row in rows) else 0


def _settings(inputs: tuple[str, ...], preset: str | None, vary: list[str], **flags: Any) -> Settings:
    from autoreorder.studies.sweep.settings import Settings, parse_vary, preset_path, read_settings

    sweep_files = [each for each in inputs if each.lower().endswith(".toml")]
    flags["modules"] = tuple(each for each in inputs if each not in sweep_files)
    sweep_files += [preset_path(preset)] if preset else []
    if len(sweep_files) > 1:
        raise InputError(f"{sweep_files[1]}: a second sweep file; give one. A cluster file goes after --cluster")
    base = read_settings(sweep_files[0]) if sweep_files else Settings()
    given = {key: each for key, each in flags.items() if each}
    return base.model_copy(update=given | {"vary": base.vary | parse_vary(vary)})


def page_for(output: Path, report: Path | None, kind: str, workers: int | None, scheduler: str | None) -> Path:
    """Checks the flags that sweeps and tunes share. A page that the user did not name replaces only its own kind."""
    from autoreorder.report.markup import opening

    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: the name of the output must end in .csv")
    if scheduler and workers:
        raise InputError("--workers counts local processes, and --scheduler uses Dask's; give only one")
    page = output.with_suffix(".html")
    if not report and page.is_file() and not files.read_bytes(page).startswith(opening(kind).encode()):
        command = kind.split()[-1]
        raise InputError(f"{page}: this file is not a {command}'s page, and would be replaced; name one with --report")
    return report or page


def _run(settings: Settings, options: Options, folder: Path, workers: int | None, scheduler: str | None) -> list[Row]:
    from autoreorder.studies.sweep.outcome import Outcome, SavedPoints
    from autoreorder.studies.sweep.points import plan
    from autoreorder.studies.sweep.rows import Row
    from autoreorder.studies.sweep.runner import Run
    from autoreorder.studies.sweep.worker import pack

    points, subjects = plan(settings, options)
    run = Run(lambda digest: pack(subjects[digest]), SavedPoints(folder, Outcome))
    run.require(point.job for point in points)
    if saved := sum(point.job.key in run.outcomes for point in points):
        complain("note", f"{saved:,} of {counted(len(points), 'point')} found in {folder}")
    if run.missing_count:
        with closing(open_pool(workers, scheduler)) as pool, progress_bar(counted(len(points), "point")) as progress:
            run.finish(pool, progress)
    counts = options.tokens_per_step, options.model_flops
    return [Row(point.coordinates, run.outcomes[point.job.key], *counts) for point in points]


def open_pool(workers: int | None, scheduler: str | None) -> Pool:
    from autoreorder.studies.sweep.pools import DaskPool, LocalPool

    if not scheduler:
        return LocalPool(workers)
    pool = DaskPool(scheduler)
    if not pool.has_workers:
        complain("note", f"{scheduler} has no workers yet; waiting for one")
    return pool


def warn_of(messages: list[str]) -> None:
    for message in messages[:_MOST_WARNINGS]:
        complain("warning", message)
    if len(messages) > _MOST_WARNINGS:
        complain("warning", f"and {len(messages) - _MOST_WARNINGS:,} more")


def _print(rows: list[Row]) -> None:
    from autoreorder.studies.sweep.curves import findings_table
    from autoreorder.studies.sweep.rows import failures, rows_table, warnings

    warn_of(warnings(rows))
    warn_of(failures(rows))
    for table in (rows_table(rows), findings_table(rows)):
        if table.rows:
            print(*aligned(table), "", sep="\n")
