"""The commands about clusters and the cost model."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from autoreorder.cli.console import InputFile, complain
from autoreorder.errors import InputError

if TYPE_CHECKING:
    from cost_models import Cluster
    from cost_models._measurement import Measurement

_Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]


def clusters(cluster: str | None = None, /) -> None:
    """List the cluster presets, or print one cluster with every key.

    Parameters
    ----------
    cluster
        A preset's name or a cluster file. The output is itself a cluster file.
    """
    from cost_models._cluster_files import format_cluster, load_cluster, preset_names

    if cluster is not None:
        sys.stdout.write(format_cluster(load_cluster(cluster)))
        return
    rows = [("Name", "GPUs", "Link", "Network, a GPU", "Description")]
    for each in map(load_cluster, preset_names()):
        link = f"NVLink {each.nvlink_gb_per_s:g}" if each.nvlink_gb_per_s else f"PCIe {each.pcie_gb_per_s:g}"
        network = f"{each.nic} {each.nic_gbit_per_gpu:g} Gbit/s"
        rows.append((each.name, f"{each.domain_gpus} x {each.gpu}", f"{link} GB/s", network, each.description))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def calibrate(
    *logs: InputFile,
    cluster: str,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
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
    from dataclasses import replace

    from cost_models import _files
    from cost_models._calibration import FITTED_KEYS, calibrated, held_out_us, predicted_us
    from cost_models._cluster_files import format_cluster, load_cluster
    from cost_models._measurement_files import read_measurements

    if not logs:
        raise InputError("calibrate needs at least one nccl-tests log or CSV table")
    if any(output.resolve() == Path(log).resolve() for log in logs):
        raise InputError(f"{output}: the output would replace one of the logs")
    base = load_cluster(cluster)
    rows: list[Measurement] = []
    for log in logs:
        found, warnings = read_measurements(log, base, op, ranks, nodes)
        _warn(warnings)
        print(f"{_files.display_name(log)}: {_contents(found)}")
        rows += found
    name = output.name.split(".toml")[0]
    fitted = replace(calibrated(base, rows), name=name, description=f"{base.name}, fitted to {len(rows)} measurements")
    _files.write_bytes(output, format_cluster(fitted).encode(errors="replace"))
    for key in FITTED_KEYS:
        if getattr(fitted, key) != getattr(base, key):
            print(f"{key}: {getattr(base, key):g} -> {getattr(fitted, key):g}")
    print(_error_summary("error before", rows, predicted_us(base, rows)))
    print(_error_summary("error after", rows, predicted_us(fitted, rows)))
    print(_error_summary("error after, with each size held out of the corrections", rows, held_out_us(fitted, rows)))
    _warn(_faster_than_links(base, rows))
    print(f"wrote {output}")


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
    from cost_models import _files, _prediction
    from cost_models._tables import format_table, parse_table

    cases = parse_table(_files.read_text(table), _files.display_name(table), needed=["gpu"])
    rows, warnings = _prediction.recognized(cases)
    known: list[Measurement] = []
    if calibrate_on is not None:
        measured = parse_table(_files.read_text(calibrate_on), _files.display_name(calibrate_on), ["gpu", "time_us"])
        known, more = _prediction.recognized(measured)
        alone = {each for each in {row.hardware for row in rows} if not _prediction.same_hardware(known, each)}
        warnings += more + sorted(
            f"{measured.source}: no row was measured on {f'{each.gpu} {each.nic}'.strip()}; data sheets are used"
            for each in alone
        )
    times_us = _prediction.predict(rows, known)
    sys.stdout.write(format_table(cases, times_us))
    _warn(warnings)
    print(_error_summary("error of the prediction", rows, times_us), file=sys.stderr)


def _contents(rows: Sequence[Measurement]) -> str:
    curves = list(dict.fromkeys(f"{row.op} on {row.nodes} x {row.ranks // row.nodes} GPUs" for row in rows))
    return f"{len(rows)} rows of " + (", ".join(curves) if len(curves) < 4 else f"{len(curves)} collectives and groups")


def _error_summary(title: str, rows: Sequence[Measurement], times_us: Sequence[float]) -> str:
    from cost_models._measurement import LARGE_BYTES, errors

    every, large = errors(rows, times_us), errors(rows, times_us, LARGE_BYTES)
    if not every:
        return f"{title}: unknown, since no row has a time_us"
    return f"{title}: {every}" + (f"; from 1 MiB: {large}" if large and large != every else "")


def _faster_than_links(base: Cluster, rows: Sequence[Measurement]) -> list[str]:
    from cost_models._calibration import beats_the_links

    count = sum(beats_the_links(base, rows))
    cause = f"{count} rows are faster than the links of {base.name} allow; check its gpu and nic_gbit_per_gpu"
    return [cause] if count else []


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        complain("warning", warning)
