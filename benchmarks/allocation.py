"""The memory promise through the real compiler: what XLA allocates with and without the pass, against our figures.

    python -m benchmarks.allocation --seeds 200 --workloads fsdp_tp pipeline moe data_parallel offload

It prints a JSON line for each program, and fails if one breaks the promise. Needs the `compiler` extra.
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

import autoreorder
import autoreorder.jax
from autoreorder.allocation.allocator import footprint_of
from autoreorder.allocation.rematerialization import rematerialization_limit
from autoreorder.allocation.rules import AGREEMENT
from autoreorder.options import Options
from benchmarks.random_steps import random_step
from benchmarks.workloads import WORKLOADS
from benchmarks.xla_gpu import TRAINING_FLAGS, absent_gpus

_UNCOMBINED = {f"xla_gpu_{kind}_combine_threshold_bytes": 0 for kind in ("all_gather", "reduce_scatter")}
_TIGHTER = 0.9  # of XLA's own allocation: a limit that some programs can meet


def measure(lowered: Any, flags: Mapping[str, Any], with_limit: bool = False) -> dict[str, Any]:
    """Under `allocated` are XLA's own figures, and under `predicted` ours for the same compiles."""
    flags = {**TRAINING_FLAGS, "xla_gpu_autotune_level": 0, **flags}
    stock = lowered.compile(flags)
    own = stock.memory_analysis().temp_size_in_bytes
    limit = max(int(own * _TIGHTER), 1) if with_limit else None
    with tempfile.TemporaryDirectory() as folder:
        with autoreorder.jax.install(cache=False, dump_to=folder, memory_limit=limit or "input") as installed:
            ours = lowered.compile(flags).memory_analysis().temp_size_in_bytes
        counts = [_rematerialization(autoreorder.load(path)) for path in Path(folder).glob("*.pb")]
    record = installed.records[-1]
    allocated = {"dump": own}
    predicted = {"dump": autoreorder.analyze(autoreorder.load(stock)).temporary_bytes}
    if record["output"]:  # else the pass gave no figures: there was nothing to reorder, or XLA rematerializes
        allocated |= {"hook": own, "reordered": ours}
        predicted |= {"hook": record["input"]["temporary_bytes"], "reordered": record["output"]["temporary_bytes"]}
    return {
        "outcome": record["outcome"],
        "time_ratio": record["output"] and record["output"]["step_us"] / record["input"]["step_us"],
        "without": own,
        "with": ours,
        "limit": limit,
        "allocated": allocated,
        "predicted": predicted,
        "rematerialization": counts,
    }


def _rematerialization(module: autoreorder.Module) -> tuple[int, int]:
    """Its count and its limit, which XLA logs under TF_CPP_VMODULE=hlo_rematerialization=1."""
    target = Options(for_pass=True, jax_version=jax.__version__).target
    return footprint_of(module, target).counted_bytes, rematerialization_limit(module, target)


def faults(row: Mapping[str, Any]) -> Iterator[str]:
    if row["with"] > row["without"] * (1 + AGREEMENT):
        yield "XLA allocates more with the pass"
    if row["limit"] is not None and row["predicted"].get("reordered", row["with"]) <= row["limit"] < row["with"]:
        yield "a limit that is reported as met is broken"
    for name, allocated in row["allocated"].items():
        if abs(row["predicted"][name] - allocated) > AGREEMENT * allocated:
            yield f"the prediction is off: {name}"


def programs(seeds: range, workloads: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:  # the same kernels are compiled once, which saves much time
            flags = {"xla_gpu_kernel_cache_file": f"{folder}/kernels", **(_UNCOMBINED if seed % 2 else {})}
            lowered = random_step(seed, absent_gpus(1))
            yield f"seed {seed}", measure(lowered, flags)
            if seed % 4 == 1:
                yield f"seed {seed}, limited", measure(lowered, flags, with_limit=True)
    for name in workloads:
        yield name, measure(WORKLOADS[name](absent_gpus(4)).lower(), {"optimization_level": "O1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=200, help="how many random programs")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[], help="also these, at their full size")
    arguments = parser.parse_args()
    logging.getLogger("autoreorder").addHandler(logging.NullHandler())
    is_broken = False
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name, row in programs(seeds, arguments.workloads):
        found = list(faults(row))
        is_broken |= bool(found)
        print(json.dumps({"program": name, **row, "faults": found}), flush=True)
    sys.exit(int(is_broken))


if __name__ == "__main__":
    main()
