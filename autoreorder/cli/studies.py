"""What `sweep` and `tune` share: their files, their workers and their warnings."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from autoreorder import files
from autoreorder.cli.console import complain, progress_bar
from autoreorder.errors import InputError
from autoreorder.report.text import counted

if TYPE_CHECKING:
    from autoreorder.studies.pools import Pool
    from autoreorder.studies.runner import AnyPriced, Runner

_MOST_WARNINGS = 10

Workers = Annotated[int | None, Parameter(validator=validators.Number(gte=1))]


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


def open_runner(kind: type[AnyPriced], output: Path, workers: int | None, scheduler: str | None) -> Runner[AnyPriced]:
    from autoreorder.studies.runner import Runner

    return Runner(kind, output.with_suffix(".points"), partial(open_pool, workers, scheduler), progress_bar)


def note_saved(count: int, total: int, output: Path) -> None:
    if count:
        complain("note", f"{count:,} of {counted(total, 'point')} found in {output.with_suffix('.points')}")


def open_pool(workers: int | None, scheduler: str | None) -> Pool:
    from autoreorder.studies.pools import DaskPool, LocalPool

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
