"""Measures what `autoreorder run` adds to a job that compiles nothing, and to a restart with a warm cache.

    python -m benchmarks.launcher_cost

The restart compiles the step of `gpt_fsdp_tp_32` for absent GPUs, so it needs the `compiler` extra. A compile's time
varies by more than the pass takes, so the pass is timed from inside the job.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

_RUN = (sys.executable, "-m", "autoreorder", "run", "--")
_REPEATS = 7
_TIMED_COMPILE = """
import os, time, jax
from benchmarks.workloads import WORKLOADS
from benchmarks.xla_gpu import absent_gpus, compile_workload

Hook = type(jax._autoreorder_hook)
untimed = Hook.__call__

def timed(*arguments):
    began, cpu = time.monotonic(), sum(os.times()[:4])
    module = untimed(*arguments)
    print(f"{time.monotonic() - began:.2f} s wall, {sum(os.times()[:4]) - cpu:.2f} s CPU")
    return module

Hook.__call__ = timed
compile_workload(WORKLOADS["fsdp_tp"](absent_gpus(4)))
"""


def _least_seconds(*command: str) -> tuple[float, float]:
    """Of wall time and of CPU time."""
    walls, cpus = [], []
    for _ in range(_REPEATS):
        began, cpu = time.monotonic(), sum(os.times()[2:4])
        subprocess.run(command, check=True, capture_output=True)
        walls.append(time.monotonic() - began)
        cpus.append(sum(os.times()[2:4]) - cpu)
    return min(walls), min(cpus)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOREORDER_CACHE_DIR"] = folder
        idle = (sys.executable, "-c", "import jax")
        (wall, cpu), (plain_wall, plain_cpu) = _least_seconds(*_RUN, *idle), _least_seconds(*idle)
        print(f"A job that only imports JAX: {wall - plain_wall:+.2f} s wall, {cpu - plain_cpu:+.2f} s CPU")
        for label in ("The pass, with a cold cache", "The pass, on a restart"):
            printed = subprocess.check_output([*_RUN, sys.executable, "-c", _TIMED_COMPILE], text=True)
            print(f"{label}: {printed.strip()}")


if __name__ == "__main__":
    main()
