"""What each solver adds to the order, to the proof, and to the choice of rewrites.

    python -m benchmarks.ablation FOLDER [--module NAME]... [--rewrites]

FOLDER is as for the scoreboard. Overlap is free. Step time and memory are shares of the input order's.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.processes import measure_python
from benchmarks.scoreboard import OURS, Case, cases_in, print_header, print_row

SOLVERS = ("local-search", "auto", "cp-sat", "milp")


def cell(case: Case, solver: str, rewrites: bool) -> str:
    flags = *case.machine_flags, *case.profile_flags, *(OURS["rewrite"] if rewrites else ())
    found = measure_python("-m", "autoreorder", "optimize", case.path, *flags, "--solver", solver, "--json")
    if not (report := found.report):
        return "failed"
    time, memory = (report["output"][key] / report["input"][key] for key in ("step_us", "temporary_bytes"))
    figures = f"{memory:.3f}, {time:.4f}" if rewrites else f"{time:.4f}, {report['gap']:.2%}"
    return f"{figures}, {found.cpu_seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--module", action="append", help="default: all")
    parser.add_argument("--rewrites", action="store_true", help="the least memory with all rewrites, for 1%% of time")
    arguments = parser.parse_args()
    cases = [case for case in cases_in(arguments.folder, "free") if case.name in (arguments.module or [case.name])]
    if not cases:
        parser.error(f"{arguments.folder} has no such NAME.hlo or NAME.hlo.xz")
    print_header("Memory, step time, CPU" if arguments.rewrites else "Step time, gap, CPU", *SOLVERS)
    for case in cases:
        print_row(case.name, *(cell(case, solver, arguments.rewrites) for solver in SOLVERS))


if __name__ == "__main__":
    main()
