"""The command that chooses knobs and XLA's flags."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from autoreorder import files
from autoreorder.cli.console import OutputFile, check_writable, complain, progress_bar
from autoreorder.cli.flags import takes_flags
from autoreorder.cli.sweep_commands import Workers, open_pool, page_for, warn_of
from autoreorder.options import Options, Use
from autoreorder.report.text import aligned, counted, one_line

if TYPE_CHECKING:
    from autoreorder.studies.tune.answer import Tuned

_USE = Use.PASS | Use.TUNE
_MOST_ROWS = 12


# A profile goes by the names of one module's instructions, and each point has others.
@takes_flags(_USE, "profile")
def tune(
    step: str,
    /,
    *,
    output: Annotated[OutputFile, Parameter(name=["--output", "-o"])],
    nodes: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    vary: list[str] | None = None,
    flag: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    memory_limit: str = "device",
    gpu_target_config: str | None = None,
    report: OutputFile | None = None,
    workers: Workers = None,
    scheduler: str | None = None,
    **options: Any,
) -> int:
    """Find the best knobs and XLA flags for a training step, with no GPU. A tune that was stopped resumes.

    Each point is compiled by the real XLA:GPU, optimized and priced. Flags in XLA_FLAGS hold for all points.

    Parameters
    ----------
    step
        FILE.py:FUNCTION, where FUNCTION(devices, **knobs) returns a lowered step, or that and its tokens. Or a
        StableHLO file as JAX dumps it, for which only flags vary.
    output
        The CSV file, best first. Finished work is saved beside it, in a folder named NAME.points.
    nodes
        One or more counts of nodes; 1 by default.
    vary
        NAME=V1,V2 for a keyword of the function, such as batch=1,2,4. May be repeated.
    flag
        NAME=V1,V2 for a flag of XLA. May be repeated. With none, a shipped set of flags is searched.
    memory_limit
        The most that our order may take for temporaries: device, input, none, or a size such as 40GB.
    gpu_target_config
        For any GPU but the H100: a folder that XLA dumped to on that GPU, or the file of this name in it.
    report
        Where to write the page of plots; NAME.html beside the CSV by default.
    workers
        How many local processes; by default one for each core, if memory allows.
    scheduler
        The address of a Dask scheduler, to run there instead.
    """
    from autoreorder.studies.tune.answer import Tuned
    from autoreorder.studies.tune.flag_search import search_flags
    from autoreorder.studies.tune.grid import grid_of
    from autoreorder.studies.tune.page import KIND, tune_page
    from autoreorder.studies.tune.rows import format_csv
    from autoreorder.studies.tune.trials import Order, best_first
    from autoreorder.studies.tune.tuner import Tuner

    page, folder = page_for(output, report, KIND, workers, scheduler), output.with_suffix(".points")
    given = options | {"memory_limit": memory_limit}
    chosen = Options.of(_USE, given)
    grid = grid_of(step, chosen.cluster, gpu_target_config, nodes or [], vary or [], flag or [])
    check_writable(output, page, inputs=(grid.builds[0].program.path, given.get("cluster"), gpu_target_config))
    with closing(open_pool(workers, scheduler)) as pool:
        tuner = Tuner(chosen, grid.base, grid.stablehlo, folder, pool, progress_bar)
        settings = tuner.lower(grid.builds)
        if grid.flag_sets:
            tuner.evaluate((setting, flags) for setting in settings for flags in grid.flag_sets)
        else:
            search_flags(tuner, settings)
        tuner.confirm()
    if tuner.saved_count:
        complain("note", f"{counted(tuner.saved_count, 'compile')} found in {folder}")
    tuned = Tuned(best_first(tuner.trials, Order.OURS), grid.base, given)
    files.write_bytes(output, format_csv(tuned.trials, grid.base, grid.flag_sets[0] if grid.flag_sets else ()).encode())
    files.write_bytes(page, tune_page(tuned).encode())
    _print(tuned)
    print(one_line(f"Wrote {output} and {page}."))
    return 1 if all(each.outcome.error for each in tuned.trials) else 0


def _print(tuned: Tuned) -> None:
    from autoreorder.studies.tune.answer import CAVEAT
    from autoreorder.studies.tune.rows import distinct, failures, trials_table
    from autoreorder.studies.tune.trials import Order

    warn_of(tuned.warnings)
    warn_of(failures(tuned.trials))
    listed = distinct(tuned.trials)
    more = [f"and {len(listed) - _MOST_ROWS:,} more"] if listed[_MOST_ROWS:] else []
    blocks = [
        [tuned.heading],
        [*aligned(trials_table(listed[:_MOST_ROWS])), *more] if listed else [],
        aligned(tuned.comparison) if tuned.comparison.rows else [],
        [each for each in (tuned.verdict, tuned.confirmation) if each],
        *(tuned.commands(order) for order in Order),
        [CAVEAT] if listed else [],
    ]
    print("\n\n".join("\n".join(map(one_line, block)) for block in blocks if block))
