"""Times a workload under XLA's order and under ours on the GPUs of this machine, and compares the results bit for bit.

    python -m benchmarks.time_on_gpu offload --cluster dgx-h100

It exits with status 1 if the results differ.
"""

from __future__ import annotations

import argparse
import hashlib
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

import autoreorder
import autoreorder.jax
from benchmarks.workloads import WORKLOADS, Workload, random_arguments
from benchmarks.xla_gpu import compile_and_dump, setting

_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Timing:
    measured_ms: float  # the median step
    predicted_ms: float  # by the cost model, for XLA's final module
    temporary_bytes: int  # by XLA
    results: str  # a digest of the first step's


def time_workload(workload: Workload, cluster: str, steps: int, flags: Mapping[str, Any]) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder) / "step.hlo"
        compiled = compile_and_dump(workload, dump, flags)
        predicted_ms = autoreorder.analyze(autoreorder.load(dump), cluster=cluster).step_us / 1e3
    weights, momentum, *batches = random_arguments(workload)
    seconds, digest = [], hashlib.sha256()
    for step in range(_WARM_UP_STEPS + steps):
        began = time.perf_counter()
        weights, momentum, loss = jax.block_until_ready(compiled(weights, momentum, *batches))
        seconds.append(time.perf_counter() - began)
        for array in jax.tree.leaves((weights, momentum, loss)) if step == 0 else ():
            digest.update(np.asarray(array).tobytes())
    measured_ms = 1e3 * statistics.median(seconds[_WARM_UP_STEPS:])
    return Timing(measured_ms, predicted_ms, compiled.memory_analysis().temp_size_in_bytes, digest.hexdigest())


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--cluster", default="dgx-h100", help="a preset or a file that describes this machine")
    parser.add_argument("--size", type=setting, action="append", default=[], help="of the workload, as layers=4")
    parser.add_argument("--flag", type=setting, action="append", default=[], help="of XLA, as NAME=VALUE")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--platform", default="gpu", help="cpu tries the script out, with nothing to gain")
    arguments = parser.parse_args(words)
    try:
        devices = jax.devices(arguments.platform)
    except RuntimeError as error:
        parser.error(f"JAX finds no {arguments.platform} device: {error}")

    def run() -> Timing:
        workload = WORKLOADS[arguments.workload](devices, **dict(arguments.size))
        return time_workload(workload, arguments.cluster, arguments.steps, dict(arguments.flag))

    theirs = run()
    with autoreorder.jax.install(cluster=arguments.cluster):
        ours = run()
    print(f"{arguments.workload} on {len(devices)} x {devices[0].device_kind}")
    print(f"{'order':<12}{'measured ms':>14}{'predicted ms':>14}{'temporary bytes':>18}")
    for name, timing in (("XLA", theirs), ("autoreorder", ours)):
        print(f"{name:<12}{timing.measured_ms:>14.2f}{timing.predicted_ms:>14.2f}{timing.temporary_bytes:>18,}")
    is_identical = ours.results == theirs.results
    verdict = "are bit-identical" if is_identical else "DIFFER"
    print(f"ours takes {ours.measured_ms / theirs.measured_ms:.3f} of XLA's time; the results {verdict}")
    return 0 if is_identical else 1


if __name__ == "__main__":
    raise SystemExit(main())
