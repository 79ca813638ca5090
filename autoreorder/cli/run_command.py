"""The command that turns the pass on in a job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from autoreorder.cli.console import check_writable, complain
from autoreorder.cli.flags import takes_flags
from autoreorder.errors import InputError
from autoreorder.options import Use


@takes_flags(Use.PASS)
def run(
    *command: Annotated[str, Parameter(name="COMMAND")],
    plan: str | None = None,
    only: str | None = None,
    strict: bool = False,
    record: Path | None = None,
    dump_to: Path | None = None,
    check_hosts: Annotated[bool, Parameter(negative="--no-check-hosts")] = True,
    **options: Any,
) -> None:
    """Run a JAX job, reorder what it compiles, and make it fit. The job's environment needs nothing of autoreorder.

    Parameters
    ----------
    command
        The job, after two hyphens: `autoreorder run -- python train.py`. AUTOREORDER_DISABLE=1 runs it as it is.
    plan
        A plan, or a folder of plans, to replay instead of searching.
    only
        A regular expression. Modules whose names do not contain a match keep XLA's order.
    strict
        Fail the compile on a refused plan, an unmet memory limit or a profile with holes.
    record
        A file to which one line of JSON is appended for each module.
    dump_to
        A folder for each module in XLA's order. Its folder `reordered` gets them in ours.
    check_hosts
        Have the processes of a `jax.distributed` job agree on one result. Without that, each decides alone.
    """
    from autoreorder.compiler import launcher
    from autoreorder.job.dispatch import OFF_SWITCH, is_switched_off

    if not command:
        raise InputError("give the job's command after two hyphens, as in: autoreorder run -- python train.py")
    if is_switched_off():
        complain("note", f"{OFF_SWITCH} is set, so the job runs without autoreorder")
        launcher.become(list(command), dict(os.environ))
    inputs = (plan, options.get("profile"), options.get("cluster"))
    for name in filter(None, inputs):
        if name == "-" or Path(name).is_fifo():
            raise InputError(f"{name}: a stream cannot be used here, because it is read again for each module")
    variables = launcher.job_variables(options, plan, only, strict, record, dump_to, check_hosts)
    check_writable(record, inputs=inputs)
    if dump_to:
        _make_folder(dump_to)
    launcher.launch(list(command), variables)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be created: {error.strerror or error}") from error
    check_writable(folder / "a module")
