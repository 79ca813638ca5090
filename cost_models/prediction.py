"""Predicts the rows of a table, each on the hardware that its own columns describe."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from cost_models.algorithms import NCCL, Tuning
from cost_models.calibration import fit_constants, predicted_us, with_corrections
from cost_models.cluster import Cluster, overlaid
from cost_models.errors import CostModelError
from cost_models.hardware import GPUS, NICS, gpu_named, nic_named
from cost_models.measurement import Hardware, Measurement
from cost_models.tables import QueryTable

_FALLBACK = Hardware("H100", "InfiniBand")
_DIRECT_NVLINK_GPUS = 4  # on a board with no NVSwitch


def recognized(table: QueryTable) -> tuple[list[Measurement], list[str]]:
    """The rows with our names for their hardware, and a warning for each name that was guessed."""
    if not table.has_nodes:
        raise CostModelError(f"{table.source}: no column `nodes` or `gpus_per_node` in the header")
    rows = []
    warnings: dict[str, str] = {}
    for row, line in zip(table.rows, table.lines, strict=True):
        given, place = row.hardware, f"{table.source}:{line}"
        if not given.gpu:
            raise CostModelError(f"{place}: gpu: the cell is empty")
        gpu, nic = gpu_named(given.gpu), nic_named(given.nic)
        if not gpu:
            warnings.setdefault(
                given.gpu, f"{place}: gpu: {given.gpu!r} is not one of {', '.join(GPUS)}; taken as H100"
            )
        if re.search(r"NVL|NVSWITCH", given.nic.upper()) and not nic:  # hosts of one NVLink domain
            row = replace(row, nodes=1)
        elif row.nodes > 1 and not (given.nic and given.nic_gbit_per_gpu):
            raise CostModelError(
                f"{place}: a group on {row.nodes} nodes needs `nic` and `nic_gbit_per_gpu`; an NVL72 rack is one node"
            )
        elif row.nodes > 1 and not nic:
            warnings.setdefault(
                given.nic, f"{place}: nic: {given.nic!r} is not one of {', '.join(NICS)}; taken as InfiniBand"
            )
        network = (nic or _FALLBACK.nic, given.nic_gbit_per_gpu) if given.nic and given.nic_gbit_per_gpu else ("", 0.0)
        rows.append(replace(row, hardware=Hardware(gpu or _FALLBACK.gpu, *network)))
    return rows, list(warnings.values())


@cache
def data_sheet_cluster(hardware: Hardware) -> Cluster:
    values = {"name": hardware.gpu, "gpu": hardware.gpu, "nic": hardware.nic or _FALLBACK.nic}
    cluster = Cluster(**overlaid({}, values))
    per_node = cluster.gpus_per_node if cluster.nvlink_switch else _DIRECT_NVLINK_GPUS
    return replace(
        cluster, gpus_per_node=per_node, nic_gbit_per_gpu=hardware.nic_gbit_per_gpu or cluster.nic_gbit_per_gpu
    )


def predict(
    rows: Sequence[Measurement],
    known: Sequence[Measurement] = (),
    cluster_for: Callable[[Hardware], Cluster] = data_sheet_cluster,
    tuning: Tuning = NCCL,
) -> list[float]:
    """Microseconds for each row, after a fit to the `known` rows of the same hardware, if there are any."""
    numbers: dict[Hardware, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, row in enumerate(rows):
        numbers[row.hardware][row.layout].append(number)
    times = [0.0] * len(rows)
    for hardware, by_layout in numbers.items():
        cluster, same = cluster_for(hardware), same_hardware(known, hardware)
        cluster = fit_constants(cluster, same, tuning) if same else cluster
        for layout, chosen in by_layout.items():
            corrected = with_corrections(cluster, _nearest_layout(same, layout), tuning)
            for number, us in zip(
                chosen, predicted_us(corrected, [rows[each] for each in chosen], tuning), strict=True
            ):
                times[number] = us
    return times


def same_hardware(known: Sequence[Measurement], hardware: Hardware) -> list[Measurement]:
    """The timed rows of this GPU and network. Failing those, the ones inside a node, which use no network."""
    timed = [row for row in known if row.time_us and row.hardware.gpu == hardware.gpu]
    return [row for row in timed if row.hardware == hardware] or [row for row in timed if row.nodes == 1]


def _nearest_layout(rows: Sequence[Measurement], layout: str) -> list[Measurement]:
    """Where a collective was timed in several layouts, only the rows of this one."""
    matched = {(row.op, row.nodes, row.ranks) for row in rows if row.layout == layout}
    return [row for row in rows if row.layout == layout or (row.op, row.nodes, row.ranks) not in matched]
