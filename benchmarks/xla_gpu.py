"""Compiles a workload with the real XLA:GPU compiler, for H100s that need not exist, and saves its dump.

    python -m benchmarks.xla_gpu fsdp_tp --nodes 2 4 8 --size layers=4 -o dumps

Needs the `compiler` extra, and so Python 3.12 on Linux.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from autoreorder import files
from autoreorder.jax import mock_devices
from benchmarks.workloads import WORKLOADS, Workload

# The usual settings for training language models on H100.
TRAINING_FLAGS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_command_buffer": "",
}


def absent_gpus(nodes: int) -> list[Any]:
    return mock_devices("dgx-h100", nodes)


def compile_workload(workload: Workload, flags: Mapping[str, Any] | None = None) -> Any:
    """At optimization level O1, and with no autotuning, which needs a device."""
    options = {**TRAINING_FLAGS, "optimization_level": "O1", "xla_gpu_autotune_level": 0, **(flags or {})}
    return workload.lower().compile(options)


def compile_and_dump(workload: Workload, path: Path, flags: Mapping[str, Any] | None = None) -> Any:
    """Also saves the final module, as XLA dumps it."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_workload(workload, {"xla_dump_to": folder, "xla_dump_compact_gte": False, **(flags or {})})
        (dump,) = Path(folder).glob("*after_optimizations.txt")
        files.write_bytes(path, dump.read_bytes())
    return compiled


def setting(word: str) -> tuple[str, bool | int | str]:
    """`NAME=VALUE` on the command line."""
    name, equals, value = word.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {word}")
    return name, {"true": True, "false": False}.get(value, int(value) if value.isdigit() else value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--nodes", type=int, nargs="+", default=[4], help="one dump for each count")
    parser.add_argument("--size", type=setting, action="append", default=[], help="of the workload, as layers=4")
    parser.add_argument("--flag", type=setting, action="append", default=[], help="of XLA, as NAME=VALUE")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # keeps local paths out of the dump
    for nodes in arguments.nodes:
        devices = absent_gpus(nodes)
        workload = WORKLOADS[arguments.workload](devices, **dict(arguments.size))
        path = arguments.output / f"{arguments.workload}_{len(devices)}.hlo.xz"
        memory = compile_and_dump(workload, path, dict(arguments.flag)).memory_analysis()
        print(f"{path}: {memory.temp_size_in_bytes:,} temporary bytes")


if __name__ == "__main__":
    main()
