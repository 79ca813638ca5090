"""Fits the collective model's constants to published timings, and scores it on datasets held out from the fit.

    python -m benchmarks.collective_accuracy FOLDER

FOLDER holds `measured.csv`: a table as `autoreorder predict` reads it, with a column `dataset`. Datasets named `xla-*`
time whole executables, so they are not scored, and are fitted only where nothing else has data.

Every fit starts from, and is drawn towards, the round figures below: never the constants that ship.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from autoreorder import files
from cost_models import Cluster
from cost_models.algorithms import Tuning, fastest
from cost_models.calibration import softened
from cost_models.cluster import with_unchecked
from cost_models.measurement import LARGE_BYTES, Hardware, Measurement, errors
from cost_models.ops import PERMUTE
from cost_models.prediction import data_sheet_cluster, predict, recognized
from cost_models.tables import parse_table

Constants = dict[str, float]  # `scope.key` multiplies `key` for one GPU generation, network or dataset
Row = tuple[str, Measurement]  # with its dataset
Predictor = Callable[[Sequence[Measurement], Sequence[Measurement]], list[float]]

GENERATIONS = ("Ampere", "Hopper", "Blackwell")
NETWORKS = ("InfiniBand", "EFA", "TCPXO", "Slingshot")
CLOUD_NETWORKS = ("EFA", "TCPXO")  # software transports, with several times the latency of RDMA in hardware
INSIDE_A_NODE: Constants = {
    "ll_share": 0.5, "nvlink_ll128_efficiency": 0.7, "ll128_hops": 3, "simple_hops": 10, "handshake_us": 5,
    "fill_us": 20, "copy_share": 0.25, "switch_share": 0.7, "switch_us": 25, "exchange_share": 0.9,
    "exchange_fill_us": 15, "channel_gb_per_s": 20, "pcie_share": 0.65, "nvlink_efficiency": 0.8,
    "nvlink_latency_us": 0.7, "pcie_efficiency": 0.65, "collective_launch_us": 8,
} | {
    f"{generation}.{key}": 1.0
    for generation in GENERATIONS
    for key in ("collective_launch_us", "nvlink_latency_us", "nvlink_efficiency", "nvlink_ll128_efficiency")
}  # fmt: skip
OWN_KEYS = ("nic_efficiency", "nic_latency_us")  # each dataset has its own in the fit, so that a long one counts once
ACROSS_NODES: Constants = {
    "net_ll_share": 0.1, "net_local_step_us": 2, "net_simple_steps": 4, "net_hops": 3, "net_chunk_kib": 128,
    "net_tree_fill": 2, "net_exchange_share": 0.9, "net_all_to_all_hops": 8, "nic_efficiency": 0.92,
    "nic_latency_us": 5, "nic_tree_efficiency": 0.75, "ring_step_us": 5, "cloud.nic_latency_us": 4,
    "Blackwell.nic_ring_efficiency": 0.95, "Blackwell.ring_step_us": 1,
} | {f"{network}.{key}": 1.0 for network in NETWORKS for key in OWN_KEYS}  # fmt: skip
TUNING_KEYS = [each.name for each in fields(Tuning)]
CLUSTER_KEYS = sorted({name.rpartition(".")[2] for name in INSIDE_A_NODE | ACROSS_NODES} - set(TUNING_KEYS))
SMALLEST_FITTED_BYTES = 8192
OUTLIER_ERROR = 0.07
ROWS_OF_FULL_WEIGHT = 60


def generation(gpu: str) -> str:
    return "Ampere" if gpu.startswith("A") else "Blackwell" if "B200" in gpu else "Hopper"


def cluster_with(constants: Constants, hardware: Hardware, dataset: str = "") -> Cluster:
    scopes = [generation(hardware.gpu), hardware.nic, "cloud" if hardware.nic in CLOUD_NETWORKS else "", dataset]
    values = {
        key: constants.get(key, 1) * math.prod(constants.get(f"{scope}.{key}", 1) for scope in scopes)
        for key in CLUSTER_KEYS
    }
    return with_unchecked(data_sheet_cluster(hardware), values)


def tuning_with(constants: Constants) -> Tuning:
    return replace(Tuning(), **{key: constants[key] for key in TUNING_KEYS})


def is_fitted(dataset: str, row: Measurement) -> bool:
    return row.size_bytes >= SMALLEST_FITTED_BYTES and (
        not dataset.startswith("xla") or row.op == PERMUTE or row.ranks in (16, 32, 72)
    )


def row_weight(dataset: str, row: Measurement, rows_in_dataset: int) -> float:
    trust = 0.3 if dataset.startswith("xla") else 0.5 if row.hardware.nic == "Slingshot" else 1  # noisy sets
    return (
        trust * math.sqrt(min(ROWS_OF_FULL_WEIGHT / rows_in_dataset, 1)) * (1 if row.size_bytes >= LARGE_BYTES else 0.2)
    )


def prior_weight(name: str) -> float:
    """Efficiencies differ by a few percent between clusters, and latencies by factors."""
    scope, _, key = name.rpartition(".")
    if key == "nic_efficiency":
        return 2 if scope in ("", *NETWORKS) else 1.2
    return 0.7 if scope and key == "nvlink_efficiency" else 0.15 if key == "nic_latency_us" else 0.25


def fit(constants: Constants, rows: Sequence[Row], across_nodes: bool) -> Constants:
    """Robust least squares on the logarithm of time, for the constants of one kind of row."""
    rows = [(dataset, row) for dataset, row in rows if is_fitted(dataset, row) and (row.nodes > 1) == across_nodes]
    counts = Counter(dataset for dataset, _ in rows)
    priors = (
        ACROSS_NODES | {f"{each}.{key}": 1.0 for each in counts for key in OWN_KEYS} if across_nodes else INSIDE_A_NODE
    )
    start, pull = np.log(list(priors.values())), np.array([prior_weight(name) for name in priors])
    weights = np.array([row_weight(dataset, row, counts[dataset]) for dataset, row in rows])
    measured = np.log([row.time_us or math.nan for _, row in rows])
    setups = list(dict.fromkeys((row.hardware, dataset) for dataset, row in rows))
    cases = [
        (setups.index((row.hardware, dataset)), row.op, row.size_bytes, row.placement(data_sheet_cluster(row.hardware)))
        for dataset, row in rows
    ]

    def with_logs(logs: NDArray[np.float64]) -> Constants:
        return constants | dict(zip(priors, map(math.exp, logs), strict=True))

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        trial = with_logs(logs)
        tuning, clusters = tuning_with(trial), [cluster_with(trial, *setup) for setup in setups]
        misses = np.log([fastest(clusters[at], op, size, group, tuning)[0] for at, op, size, group in cases]) - measured
        weighted = np.sqrt(weights) * [softened(miss, OUTLIER_ERROR) for miss in misses.tolist()]
        return np.concatenate([weighted, pull * (logs - start)])

    highest = [0 if name.endswith(("_share", "_ring_efficiency")) else np.inf for name in priors]
    return with_logs(least_squares(residuals, start, bounds=(-np.inf, highest), ftol=1e-3, max_nfev=30).x)


def predictor(constants: Constants) -> Predictor:
    tuning = tuning_with(constants)
    return lambda rows, known: predict(rows, known, lambda hardware: cluster_with(constants, hardware), tuning)


def every_third_size(rows: Sequence[Measurement], offset: int) -> tuple[list[Measurement], list[Measurement]]:
    """The rows to predict, and those to calibrate on."""
    curves = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.size_bytes):
        curves[row.op, row.nodes, row.ranks, row.layout].append(row)
    hidden = [row for curve in curves.values() for at, row in enumerate(curve) if at % 3 != offset]
    return hidden, [row for curve in curves.values() for row in curve[offset::3]]


def classes(dataset: str, row: Measurement) -> list[str]:
    if row.nodes == 1:
        return ["NVLink" if data_sheet_cluster(row.hardware).nvlink_gb_per_s else "PCIe", f"`{dataset}`"]
    networks = ["Slingshot"] if row.hardware.nic == "Slingshot" else ["Other networks"]
    return ["All multi-node", *networks, *(["InfiniBand"] if row.hardware.nic == "InfiniBand" else []), f"`{dataset}`"]


def print_scores(rows: Sequence[Row]) -> None:
    """Median and 90th percentile of the relative error, from 1 MiB."""
    inside = fit(INSIDE_A_NODE | ACROSS_NODES, rows, across_nodes=False)
    print_constants(fit(inside, rows, across_nodes=True), rows)
    columns = ("Data sheets, held out", "Calibrated, held out", "Data sheets, as shipped")
    scored: dict[str, dict[str, list[tuple[Measurement, float]]]] = defaultdict(lambda: defaultdict(list))
    for dataset in dict.fromkeys(dataset for dataset, _ in rows if not dataset.startswith("xla")):
        own, others = [row for name, row in rows if name == dataset], [row for row in rows if row[0] != dataset]
        constants = fit(inside, others, across_nodes=False) if any(row.nodes == 1 for row in own) else inside
        held_out = predictor(
            fit(constants, others, across_nodes=True) if any(row.nodes > 1 for row in own) else constants
        )
        trials = [(columns[0], own, held_out(own, [])), (columns[2], own, predict(own))]
        for hidden, known in (every_third_size(own, offset) for offset in range(3)):
            trials.append((columns[1], hidden, held_out(hidden, known)))
        for column, tested, times_us in trials:
            for row, us in zip(tested, times_us, strict=True):
                for name in classes(dataset, row):
                    scored[name][column].append((row, us))
    print(f"\n| | Rows | {' | '.join(columns)} |\n" + "|---" * 5 + "|")
    for name in sorted(scored, key=lambda name: name.startswith("`")):
        pairs = [scored[name][column] for column in columns]
        found = [errors([row for row, _ in each], [us for _, us in each], LARGE_BYTES) for each in pairs]
        cells = [f"{100 * each.median:.1f} / {each.ninetieth_percentile:.1%}" if each else "-" for each in found]
        print(f"| {name} | {found[0].rows if found[0] else 0} | {' | '.join(cells)} |")


def print_constants(constants: Constants, rows: Sequence[Row]) -> None:
    print("Fitted to every dataset:", ", ".join(f"{key} {constants[key]:.3g}" for key in TUNING_KEYS))
    for hardware in {
        (generation(row.hardware.gpu), row.hardware.nic): row.hardware for _, row in rows if row.nodes > 1
    }.values():
        cluster = cluster_with(constants, hardware)
        figures = ", ".join(f"{key} {getattr(cluster, key):.3g}" for key in CLUSTER_KEYS)
        print(f"{generation(hardware.gpu)} on {hardware.nic}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    path = parser.parse_args().folder / "measured.csv"
    table = parse_table(files.read_text(path), str(path), needed=["gpu", "time_us"])
    datasets = [cells[table.header.index("dataset")] for cells in table.cells]
    print_scores(list(zip(datasets, recognized(table)[0], strict=True)))


if __name__ == "__main__":
    main()
