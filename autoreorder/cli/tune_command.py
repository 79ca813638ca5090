"""The command that chooses the cluster, knobs and XLA's flags."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from autoreorder import files
from autoreorder.cli.console import OutputFile, check_writable
from autoreorder.cli.flags import takes_flags
from autoreorder.cli.studies import Workers, note_saved, open_runner, page_for, warn_of
from autoreorder.errors import InputError
from autoreorder.options import DEFAULT_CLUSTER, Options, Use
from autoreorder.report.text import aligned, one_line

if TYPE_CHECKING:
    from autoreorder.studies.tune.answer import Tuned

_MOST_ROWS = 12


# A profile goes by the names of one module's instructions, and each point has others.
@takes_flags(Use.PASS | Use.TUNE, "profile")
def tune(
    *step: Annotated[str, Parameter(name="STEP")],
    output: Annotated[OutputFile, Parameter(name=["--output", "-o"])],
    cluster: list[str] | None = None,
    nodes: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    vary: list[str] | None = None,
    flag: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    search_flags: bool = False,
    only: str | None = None,
    memory_limit: str = "device",
    tokens_per_step: str | None = None,
    gpu_target_config: str | None = None,
    report: OutputFile | None = None,
    workers: Workers = None,
    scheduler: str | None = None,
    **options: Any,
) -> int:
    """Find the best cluster, knobs and XLA flags for a training step, with no GPU. A tune that was stopped resumes.

    Each point is compiled by the real XLA:GPU, optimized and priced. Flags in XLA_FLAGS hold for all points.

    Parameters
    ----------
    step
        A command after two hyphens, in which {NAME}, {nodes} and {gpus} are filled in. Or FILE.py:FUNCTION, where
        FUNCTION(devices, **knobs) returns a lowered step, or that and its tokens. Or a StableHLO file.
    output
        The CSV file, best first. Finished work is saved beside it, in a folder named NAME.points.
    cluster
        A preset or a cluster file; dgx-h100 by default. May be repeated.
    nodes
        One or more counts of nodes; 1 by default.
    vary
        NAME=V1,V2 for a knob, such as batch=1,2,4. May be repeated.
    flag
        NAME=V1,V2 for a flag of XLA. May be repeated. With none, a shipped set is searched, except for a command.
    search_flags
        Search that set for a command too.
    only
        A regular expression for the name of a command's step; by default its first program that multiplies matrices.
    memory_limit
        The most that our order may take for temporaries: device, input, none, or a size such as 40GB.
    tokens_per_step
        On all GPUs: a number, or a product such as '4096*{batch}*{gpus}'. By default, from the step's arguments.
    gpu_target_config
        For a GPU whose description is not shipped: a folder that XLA dumped to on it, or the file of this name there.
    report
        Where to write the page of plots; NAME.html beside the CSV by default.
    workers
        How many local processes; by default one for each core, if memory allows.
    scheduler
        The address of a Dask scheduler, to run there instead.
    """
    from autoreorder.studies.tune import flag_search
    from autoreorder.studies.tune.answer import Tuned
    from autoreorder.studies.tune.grid import grid_of
    from autoreorder.studies.tune.page import KIND, tune_page
    from autoreorder.studies.tune.points import WhoseOrder, best_first
    from autoreorder.studies.tune.program import read_program
    from autoreorder.studies.tune.rows import format_csv
    from autoreorder.studies.tune.tuner import Tuner, with_model_flops
    from autoreorder.studies.tune.worker import CompiledPoint

    page, program = page_for(output, report, KIND, workers, scheduler), read_program(step)
    options["memory_limit"] = memory_limit
    flops = Options.of(Use.PASS | Use.TUNE, options).model_flops
    if search_flags and flag:
        raise InputError("--search-flags tries the shipped set, and --flag your own; give only one")
    options.pop("model_flops", None)
    grid = grid_of(
        program,
        options | ({} if only is None else {"only": only}),
        clusters=cluster or [DEFAULT_CLUSTER],
        nodes=nodes or (),
        vary=vary or (),
        flags=flag or (),
        description=gpu_target_config,
        tokens=tokens_per_step,
    )
    check_writable(output, page, inputs=(program.path, *program.command, *(cluster or ()), gpu_target_config))
    with open_runner(CompiledPoint, output, workers, scheduler) as runner:
        tuner = Tuner(grid, runner)
        if search_flags or not (flag or program.command):
            flag_search.search_flags(tuner, grid.settings)
        else:
            tuner.evaluate((setting, flags) for setting in grid.settings for flags in grid.flag_sets or [{}])
    note_saved(tuner.saved_count, len(tuner.points), output)
    points = with_model_flops(tuner.points, flops, grid.settings[0].tokens)
    tuned = Tuned(best_first(points, WhoseOrder.OURS), grid)
    files.write_bytes(output, format_csv(tuned.points, grid.base, grid.flag_sets[0] if flag else ()).encode())
    files.write_bytes(page, tune_page(tuned).encode())
    _print(tuned)
    print(one_line(f"Wrote {output} and {page}."))
    return 0 if tuned.listed else 1


def _print(tuned: Tuned) -> None:
    from autoreorder.studies.rows import failures
    from autoreorder.studies.tune.answer import CAVEAT

    warn_of(tuned.warnings)
    warn_of(failures([each.row() for each in tuned.points]))
    listed = tuned.listed
    more = [f"and {len(listed) - _MOST_ROWS:,} more"] if listed[_MOST_ROWS:] else []
    blocks = [
        [tuned.heading],
        [*aligned(tuned.table(listed[:_MOST_ROWS])), *more] if listed else [],
        aligned(tuned.comparison) if tuned.winners else [],
        tuned.verdict,
        *tuned.commands,
        [CAVEAT] if listed else [],
    ]
    print("\n\n".join("\n".join(map(one_line, block)) for block in blocks if block))
