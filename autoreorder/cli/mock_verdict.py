"""What `run --mock-nodes` ends with."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from autoreorder.cli.console import complain
from autoreorder.compiler.mock_devices import target_config
from autoreorder.compiler.mock_job import MockJob, MockStep
from autoreorder.options import DEFAULT_CLUSTER, Options, Use
from autoreorder.report.records import gain_table, remat_blocks, what_was_done
from autoreorder.report.text import Table, aligned, counted, format_change, format_time, one_line
from autoreorder.sizes import format_size
from cost_models import Cluster


def run_on_mock_nodes(
    command: list[str], nodes: int, description: str | None, options: dict[str, Any], launch: dict[str, Any]
) -> int:
    options = {"cluster": DEFAULT_CLUSTER} | options
    cluster = Options.of(Use.PASS, options).cluster
    job = MockJob(command, nodes, target_config(cluster, description), options, launch, os.environ)
    with tempfile.TemporaryDirectory() as scratch:
        step = job.run(Path(scratch))
    if step.error:
        complain("error", step.error)
        return 1
    for warning in step.warnings[len(step.record["warnings"]) :]:  # the job has shown the others
        complain("warning", warning)
    for block in _blocks(step, cluster):
        print("", *(aligned(block) if isinstance(block, Table) else [one_line(block)]), sep="\n")
    return 0


def _blocks(step: MockStep, cluster: Cluster) -> list[Table | str]:
    before, after, record = step.input, step.output, step.record
    assert before
    assert after
    table, times = gain_table(before, after.step_us, step.allocated_bytes), (before.step_us, after.step_us)
    fits = ("no" if step.excess_bytes(each) else "yes" for each in (before.temporary_bytes, step.allocated_bytes))
    rows = [*table.rows, ("Fits", *fits, "")]
    if step.argument_tokens and all(times):
        rates = [1e6 * step.argument_tokens / us / step.gpus for us in times]
        label = f"Tokens a second for each GPU, of {step.argument_tokens:,} a step"
        rows.insert(1, (label, *(f"{each:,.0f}" for each in rates), format_change(*rates)))
    spare = step.room_bytes - step.allocated_bytes
    fit = f"It fits, with {format_size(spare)} to spare" if spare >= 0 else f"It does not fit, by {format_size(-spare)}"
    return [
        f"{record['module']} on {counted(step.gpus, 'mock GPU')} of {cluster.name}",
        table._replace(rows=rows),
        *remat_blocks(record["remat"]),
        what_was_done(record),
        f"{fit}, and a step takes {format_time(after.step_us)}. The memory is what XLA allocated; times are simulated.",
    ]
