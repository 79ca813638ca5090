"""The command that turns the pass on in a job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from autoreorder.cli.console import OutputFile, check_writable, complain
from autoreorder.cli.flags import takes_flags
from autoreorder.errors import InputError
from autoreorder.options import Use


@takes_flags(Use.PASS)
def run(
    *command: Annotated[str, Parameter(name="COMMAND")],
    trial: bool = False,
    plan: str | None = None,
    only: str | None = None,
    strict: bool = False,
    record: Path | None = None,
    dump_to: Path | None = None,
    report: OutputFile | None = None,
    check_hosts: Annotated[bool, Parameter(negative="--no-check-hosts")] = True,
    mock_nodes: int | None = None,
    gpu_target_config: str | None = None,
    **options: Any,
) -> int:
    """Run a JAX job, reorder what it compiles, and make it fit. The job's environment needs nothing of autoreorder.

    Parameters
    ----------
    command
        The job, after two hyphens: `autoreorder run -- python train.py`. AUTOREORDER_DISABLE=1 runs it as it is.
    trial
        On a step's first call, time XLA's executable and ours, compare their results, and go on with the faster.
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
    report
        Where to write a page of the step, with what --remat auto stores and what a trial measured.
    check_hosts
        Have the processes of a `jax.distributed` job agree on one result. Without that, each decides alone.
    mock_nodes
        Show the job so many nodes of --cluster, which need not exist. It ends once it has compiled its step.
    gpu_target_config
        With --mock-nodes, for a GPU whose description is not shipped: a folder that XLA dumped to on that GPU.
    """
    from autoreorder.compiler import launcher
    from autoreorder.job.dispatch import OFF_SWITCH, is_switched_off

    if not command:
        raise InputError("give the job's command after two hyphens, as in: autoreorder run -- python train.py")
    if gpu_target_config and mock_nodes is None:
        raise InputError("--gpu-target-config describes mock GPUs, so it needs --mock-nodes")
    if trial and mock_nodes is not None:
        raise InputError("--trial runs the step, and nothing can run on the GPUs of --mock-nodes")
    if is_switched_off() and mock_nodes is None:
        complain("note", f"{OFF_SWITCH} is set, so the job runs without autoreorder")
        launcher.become(list(command), dict(os.environ))
    inputs = (plan, options.get("profile"), options.get("cluster"))
    for name in filter(None, inputs):
        if name == "-" or Path(name).is_fifo():
            raise InputError(f"{name}: a stream cannot be used here, because it is read again for each module")
    launch: dict[str, Any] = {"plan": plan, "only": only, "strict": strict, "record": record, "dump_to": dump_to}
    features = {"page": report and os.path.abspath(report), "trial": trial}
    launch |= {"check_hosts": check_hosts, "features": {name: value for name, value in features.items() if value}}
    variables = launcher.job_variables(options, **launch)
    check_writable(record, report, inputs=inputs)
    if dump_to:
        _make_folder(dump_to)
    if mock_nodes is None:
        launcher.launch(list(command), variables)
    from autoreorder.cli.mock_verdict import run_on_mock_nodes

    return run_on_mock_nodes(list(command), mock_nodes, gpu_target_config, options, launch)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be created: {error.strerror or error}") from error
    check_writable(folder / "a module")
