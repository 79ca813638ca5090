"""The wall time of the whole command, beside another installed version's and beside XLA's own compile.

    python -m benchmarks.speed FOLDER [--module NAME]... [--beside PYTHON] [--runs 3] [--xla]

FOLDER is as for the scoreboard. PYTHON is the interpreter of the other version, which gets no --overlap: it is taken to
have free overlap. Runs take turns, so that a machine whose speed varies treats all alike. Each figure is a median.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.processes import Measured, measure_python
from benchmarks.scoreboard import Case, cases_in, print_header, print_row

Version = tuple[str, tuple[str, ...]]  # an interpreter, and the flags that choose the machine
XLA_WORKLOADS = {"fsdp_tp": 4, "data_parallel": 2, "moe": 2, "pipeline": 4}  # with their nodes


def optimize(case: Case, version: Version, folder: str, **environment: str) -> Measured:
    python, flags = version
    command = "optimize", case.path, *case.profile_flags, *flags, "-o", Path(folder, "out.hlo"), "--json"
    return measure_python("-Pm", "autoreorder", *command, python=python, **environment)  # not the current folder's


def print_times(case: Case, versions: dict[str, Version], runs: int, folder: str) -> None:
    """A first run has an empty cache of compiled code, and fills it for the others."""
    firsts, laters = {}, {name: list[Measured]() for name in versions}
    with tempfile.TemporaryDirectory() as caches:
        for name, version in versions.items():
            firsts[name] = optimize(case, version, folder, NUMBA_CACHE_DIR=f"{caches}/{name}").seconds
        for name in [*versions] * runs:
            laters[name].append(optimize(case, versions[name], folder, NUMBA_CACHE_DIR=f"{caches}/{name}"))
    walls = {name: median(each.seconds for each in found) for name, found in laters.items()}
    extras, base = {name: firsts[name] - walls[name] for name in versions}, next(iter(versions))
    for name, found in laters.items():
        report = found[0].report
        print_row(
            case.name,
            name,
            f"{report['output']['step_us'] / report['input']['step_us']:.4f}",
            f"{report['gap']:.2%}",
            f"{median(each.cpu_seconds for each in found):.1f} s",
            f"{walls[name]:.1f} s",
            f"{walls[name] / walls[base]:.2f}",
            f"{extras[name]:.1f} s",
            f"{extras[name] / extras[base]:.2f}",
        )


def _cpu_seconds() -> float:
    """With that of children, such as ptxas."""
    return sum(os.times()[:4])


def compile_with_xla(name: str, path: Path) -> dict[str, float]:
    """Tracing and lowering to StableHLO are JAX's, and are not counted. Nor is autotuning, which needs a GPU."""
    from benchmarks import xla_gpu
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name](xla_gpu.absent_gpus(XLA_WORKLOADS[name]))
    workload.lower()  # JAX keeps it
    began, began_cpu = time.perf_counter(), _cpu_seconds()
    compiled = xla_gpu.compile_workload(workload)
    found = {"seconds": time.perf_counter() - began, "cpu_seconds": _cpu_seconds() - began_cpu}
    path.write_text(compiled.as_text())
    return found


def print_beside_xla(folder: str) -> None:
    print_header("Workload", "XLA's wall", "XLA's CPU", "Our wall", "Our CPU")
    for name in XLA_WORKLOADS:
        path = Path(folder, f"{name}.hlo")
        xla = measure_python("-m", "benchmarks.speed", path, "--compile", name).report
        ours = optimize(Case(name, path, None), (sys.executable, ()), folder)
        seconds = xla["seconds"], xla["cpu_seconds"], ours.seconds, ours.cpu_seconds
        print_row(name, *(f"{each:.1f} s" for each in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--module", action="append", help="default: all")
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--xla", action="store_true", help="also compile our own workloads; needs the compiler extra")
    parser.add_argument("--compile", choices=XLA_WORKLOADS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.compile:
        print(json.dumps(compile_with_xla(arguments.compile, arguments.folder)))
        return
    cases = [case for case in cases_in(arguments.folder) if case.name in (arguments.module or [case.name])]
    if not cases and not arguments.xla:
        parser.error(f"{arguments.folder} has no such NAME.hlo or NAME.hlo.xz")
    versions: dict[str, Version] = {"other": (arguments.beside, ())} if arguments.beside else {}
    versions |= {"free": (sys.executable, ("--overlap", "free")), "default": (sys.executable, ())}
    with tempfile.TemporaryDirectory() as folder:
        print_header("Module", "Version", "Step time", "Gap", "CPU", "Wall", "Share", "First run adds", "Share")
        for case in cases:
            print_times(case, versions, arguments.runs, folder)
        if arguments.xla:
            print_beside_xla(folder)


if __name__ == "__main__":
    main()
