"""The commands about clusters and the cost model."""

from __future__ import annotations

import sys
from typing import Annotated

from cyclopts import Parameter, validators

import cost_models
from autoreorder import files
from autoreorder.cli.console import InputFile, OutputFile, check_writable, complain
from autoreorder.errors import InputError
from autoreorder.report.text import Table, aligned, one_line
from cost_models import format_cluster, load_cluster, preset_names

_Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]


def clusters(cluster: str | None = None, /) -> None:
    """List the cluster presets, or print one cluster with every key.

    Parameters
    ----------
    cluster
        A preset's name or a cluster file. The output is itself a cluster file.
    """
    if cluster is not None:
        sys.stdout.write(format_cluster(load_cluster(cluster)))
        return
    rows = []
    for each in map(load_cluster, preset_names()):
        link = f"NVLink {each.nvlink_gb_per_s:g}" if each.nvlink_gb_per_s else f"PCIe {each.pcie_gb_per_s:g}"
        network = f"{each.nic} {each.nic_gbit_per_gpu:g} Gbit/s"
        rows.append((each.name, f"{each.domain_gpus} x {each.gpu}", f"{link} GB/s", network, each.description))
    print(*aligned(Table(("Name", "GPUs", "Link", "Network, a GPU", "Description"), "<<<<<", rows)), sep="\n")


def calibrate(
    *logs: InputFile,
    cluster: str,
    output: Annotated[OutputFile, Parameter(name=["--output", "-o"])],
    op: str | None = None,
    ranks: _Count | None = None,
    nodes: _Count | None = None,
) -> None:
    """Fit a cluster file to measured collectives, and print the error before and after.

    Parameters
    ----------
    logs
        Logs of nccl-tests, or CSV tables with the columns op, nodes, ranks, bytes and time_us.
    cluster
        The preset or cluster file to start from.
    output
        The cluster file to write.
    op
        The collective, for logs that do not show it.
    ranks
        How many GPUs took part, for logs that do not show it.
    nodes
        On how many nodes. By default, the log's host names tell, or else the ranks fill whole nodes.
    """
    if not logs:
        raise InputError("calibrate needs at least one nccl-tests log or CSV table")
    check_writable(output, inputs=logs)
    name = output.name.split(".toml")[0]
    report = cost_models.calibrate(load_cluster(cluster), map(_document, logs), name, op, ranks, nodes)
    files.write_bytes(output, report.text.encode(errors="replace"))
    for warning in report.warnings:
        complain("warning", warning)
    print(*map(one_line, [*report.summary, f"wrote {output}"]), sep="\n")


def predict(table: InputFile, /, *, calibrate_on: str | None = None) -> None:
    """Print a table of collectives as CSV, with the model's time added as predicted_us.

    If the table has measured times, a summary of the error goes to standard error.

    Parameters
    ----------
    table
        CSV with the columns gpu, nodes, gpus_per_node, ranks, nic, nic_gbit_per_gpu, op and bytes, and optionally
        time_us and group_layout.
    calibrate_on
        Another such table. Its rows of the same hardware are fitted first.
    """
    report = cost_models.predict_table(_document(table), _document(calibrate_on) if calibrate_on else None)
    sys.stdout.write(report.text)
    for warning in report.warnings:
        complain("warning", warning)
    print(*report.summary, sep="\n", file=sys.stderr)


def _document(path: str) -> tuple[str, str]:
    return files.read_text(path), files.display_name(path)
