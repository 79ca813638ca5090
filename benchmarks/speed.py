"""CPU seconds of the whole process, beside those of another installed version.

    python -m benchmarks.speed FOLDER... --beside PYTHON [--module NAME]... [--rewrite NAME]... [--restart] [--huge]
                               [--first-run] [--xla] [--runs 3]

Each FOLDER holds modules as for the scoreboard, or as NAME.hook.pb.xz. PYTHON is the other version's interpreter. The
versions take turns, so that a machine whose speed varies treats both alike, and each figure is a median. Step time and
memory are shares of the input's.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.processes import Measured, measure_python
from benchmarks.scoreboard import CORPUS_JAX, OURS, Case, cases_in, print_header, print_row

XLA_WORKLOADS = {"fsdp_tp": 4, "data_parallel": 2, "moe": 2, "pipeline": 4}  # with their nodes
_HUGE_STEPS = 63  # of `gpt_fsdp_tp_32` in one computation: 180,000 instructions
# A compile's time varies by more than the pass takes, so the job times the pass itself, with its children.
_TIMED_COMPILE = """
import json, os, jax
from benchmarks.workloads import WORKLOADS
from benchmarks.xla_gpu import absent_gpus, compile_workload

Hook, seconds = type(jax._autoreorder_hook), []
untimed = Hook.__call__

def timed(*arguments):
    began = sum(os.times()[:4])
    module = untimed(*arguments)
    seconds.append(sum(os.times()[:4]) - began)
    return module

Hook.__call__ = timed
compile_workload(WORKLOADS["fsdp_tp"](absent_gpus(4)))
print(json.dumps({"cpu_seconds": sum(seconds)}))
"""

Command = Callable[[str], Measured]  # takes an interpreter


def optimize(case: Case, flags: Sequence[str], folder: str, python: str, **environment: str) -> Measured:
    flags = (*flags, *(case.machine_flags if python == sys.executable else ()))
    command = "optimize", case.path, *case.profile_flags, *flags, "-o", Path(folder, "out"), "--json"
    return measure_python("-Pm", "autoreorder", *command, python=python, **environment)  # not the current folder's


def first_run(case: Case, folder: str, python: str) -> Measured:
    """With an empty cache of compiled code."""
    with tempfile.TemporaryDirectory() as cache:
        return optimize(case, (), folder, python, NUMBA_CACHE_DIR=cache)


def restart(folder: str, python: str) -> Measured:
    """The pass alone, in a job under `run`. The first call for a version fills its cache."""
    job = Path(folder, "job")
    if not job.exists():  # it has the workloads, and not this checkout's package
        job.mkdir()
        (job / "benchmarks").symlink_to(Path(__file__).parent)
    command = "-Pm", "autoreorder", "run", "--", python, "-Pc", _TIMED_COMPILE
    found = measure_python(*command, python=python, AUTOREORDER_CACHE_DIR=f"{folder}/cache", PYTHONPATH=str(job))
    return found._replace(cpu_seconds=found.report["cpu_seconds"])


def print_comparison(label: str, command: Command, pythons: Sequence[str], runs: int) -> None:
    found = list(zip(*([command(python) for python in pythons] for _ in range(runs)), strict=True))
    if not all(each.report for own in found for each in own):
        sys.exit(f"{label}: a run has failed, so its time means nothing")
    seconds = [median(each.cpu_seconds for each in own) for own in found]

    def shares(key: str) -> str:
        reports = [own[0].report for own in found if "output" in own[0].report]
        return ", ".join(f"{each['output'][key] / each['input'][key]:.4f}" for each in reports)

    print_row(
        label,
        ", ".join(f"{each:.2f} s" for each in seconds),
        f"{seconds[-1] / seconds[0]:.2f}",
        ", ".join(f"{max(each.rss_bytes for each in own) / 1e6:,.0f} MB" for own in found),
        shares("step_us"),
        shares("temporary_bytes"),
    )


def compile_with_xla(name: str, path: Path) -> dict[str, float]:
    """Tracing and lowering to StableHLO are JAX's, and are not counted. Nor is autotuning, which needs a GPU."""
    from benchmarks import xla_gpu
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name](xla_gpu.absent_gpus(XLA_WORKLOADS[name]))
    workload.lower()  # JAX keeps it
    began, began_cpu = time.perf_counter(), sum(os.times()[:4])  # with that of children, such as ptxas
    compiled = xla_gpu.compile_workload(workload)
    found = {"seconds": time.perf_counter() - began, "cpu_seconds": sum(os.times()[:4]) - began_cpu}
    path.write_text(compiled.as_text())
    return found


def print_beside_xla(folder: str) -> None:
    print_header("Workload", "XLA's wall", "XLA's CPU", "Our wall", "Our CPU")
    for name in XLA_WORKLOADS:
        path = Path(folder, f"{name}.hlo")
        xla = measure_python("-m", "benchmarks.speed", path, "--compile", name).report
        ours = optimize(Case(name, path, None), (), folder, sys.executable)
        seconds = xla["seconds"], xla["cpu_seconds"], ours.seconds, ours.cpu_seconds
        print_row(name, *(f"{each:.1f} s" for each in seconds))


def _arguments() -> tuple[argparse.Namespace, dict[str, Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--module", action="append", default=[], help="default: all, if nothing else is asked for")
    parser.add_argument("--rewrite", action="append", default=[], help="a module, with the scoreboard's rewrites")
    parser.add_argument("--restart", action="store_true", help="of a job under `run`; needs the compiler extra")
    parser.add_argument("--huge", action="store_true", help="180,000 instructions with free overlap, once")
    parser.add_argument("--first-run", action="store_true", help="each module also with no compiled code yet, once")
    parser.add_argument("--xla", action="store_true", help="also compile our own workloads; needs the compiler extra")
    parser.add_argument("--jax-version", default=CORPUS_JAX, help="of the modules; only this version is told")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--compile", choices=XLA_WORKLOADS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    flags = "--jax-version", arguments.jax_version
    protos = (path for folder in arguments.folders for path in sorted(folder.glob("*.hook.pb*")))
    cases = {case.name: case for folder in arguments.folders for case in cases_in(folder, None, arguments.jax_version)}
    cases |= {(name := path.name.partition(".pb")[0]): Case(name, path, None, flags) for path in protos}
    if missing := {*arguments.module, *arguments.rewrite} - cases.keys():
        parser.error(f"no folder has {', '.join(sorted(missing))}")
    if not (arguments.module or arguments.rewrite or arguments.restart or arguments.huge or arguments.xla):
        arguments.module = list(cases)
    return arguments, cases


def main() -> None:
    arguments, cases = _arguments()
    if arguments.compile:
        print(json.dumps(compile_with_xla(arguments.compile, arguments.folders[0])))
        return
    pythons = [*filter(None, [arguments.beside]), sys.executable]
    with tempfile.TemporaryDirectory() as folder:
        print_header("The other version, and this one", "CPU", "Share", "Peak RSS", "Step time", "Memory")
        for name in arguments.module:
            print_comparison(name, partial(optimize, cases[name], (), folder), pythons, arguments.runs)
            if arguments.first_run:
                print_comparison(f"{name}, first run", partial(first_run, cases[name], folder), pythons, 1)
        for name in arguments.rewrite:
            command = partial(optimize, cases[name], OURS["rewrite"], folder)
            print_comparison(f"{name}, with rewrites", command, pythons, arguments.runs)
        if arguments.restart:
            for label, runs in (("The pass, with a cold cache", 1), ("The pass, on a restart", arguments.runs)):
                print_comparison(label, partial(restart, folder), pythons, runs)
        if arguments.huge:
            path = Path(folder, "huge.hlo")
            size = measure_python("-m", "benchmarks.growth", "--steps", _HUGE_STEPS, "--write", path).report
            command = partial(
                optimize, Case("huge", path, None, ("--jax-version", CORPUS_JAX)), ("--overlap", "free"), folder
            )
            print_comparison(f"{size['instructions']:,} instructions", command, pythons, 1)
        if arguments.xla:
            print_beside_xla(folder)


if __name__ == "__main__":
    main()
