"""The measurements in a log or a table that a cluster can be fitted to."""

from __future__ import annotations

import math
from dataclasses import replace

from cost_models.cluster import Cluster
from cost_models.errors import CostModelError
from cost_models.hardware import gpu_named, nic_named
from cost_models.measurement import Measurement, check_shape
from cost_models.nccl_logs import parse_log
from cost_models.tables import QueryTable, is_table, parse_table


def parse_measurements(
    text: str, source: str, cluster: Cluster, op: str | None = None, ranks: int | None = None, nodes: int | None = None
) -> tuple[list[Measurement], list[str]]:
    """The timed rows, and warnings. Of a table of several clusters, only this one's rows."""
    skipped: list[str] = []
    if is_table(text):
        rows = _placed(parse_table(text, source, needed=["time_us"]), cluster, nodes)
    else:
        rows, skipped = parse_log(text, source, cluster, op, ranks, nodes)
    rows = [row for row in rows if row.time_us and row.size_bytes and row.ranks > 1]
    if not rows:
        raise CostModelError(f"{source}: no row times a collective of two or more GPUs")
    own = [row for row in rows if _was_measured_on(row, cluster)]
    described = f"{cluster.name} ({cluster.gpu}, {cluster.nic} at {cluster.nic_gbit_per_gpu:g} Gbit/s)"
    if own:
        others = (
            f"{source}: {len(rows) - len(own):,} rows are left out, since their hardware is not that of {described}"
        )
        return own, [*skipped, others] if len(own) < len(rows) else skipped
    if len({row.hardware for row in rows}) > 1:
        raise CostModelError(f"{source}: the rows are of several clusters, and none is {described}")
    hardware = " ".join(filter(None, [rows[0].hardware.gpu, rows[0].hardware.nic]))
    differs = f"{source}: measured on {hardware.upper()}, which differs from {described}; the fit goes ahead"
    return rows, [*skipped, differs]


def _placed(table: QueryTable, cluster: Cluster, nodes: int | None) -> list[Measurement]:
    """Where a table gives only the ranks, they fill whole nodes."""
    if table.has_nodes:
        return table.rows
    rows = [replace(row, nodes=nodes or math.ceil(row.ranks / cluster.domain_gpus)) for row in table.rows]
    for row, line in zip(rows, table.lines, strict=True):
        try:
            check_shape(row.nodes, row.ranks)
        except ValueError as error:
            raise CostModelError(f"{table.source}:{line}: {error}; add a column `nodes`") from None
    return rows


def _was_measured_on(row: Measurement, cluster: Cluster) -> bool:
    hardware = row.hardware
    if hardware.gpu and (gpu_named(hardware.gpu) or "").removesuffix("-40GB") != cluster.gpu.removesuffix("-40GB"):
        return False
    same_nic = not hardware.nic or nic_named(hardware.nic) == cluster.nic
    return row.nodes == 1 or (same_nic and hardware.nic_gbit_per_gpu in (0, cluster.nic_gbit_per_gpu))
