"""Runs a folder of modules through our solvers and through baselines, one whole process at a time.

    python -m benchmarks.scoreboard FOLDER [--method NAME]... [--module NAME]... [--referee SCRIPT]

FOLDER holds NAME.hlo or NAME.hlo.xz, with durations in NAME.pbtxt if there are any, and optionally reference figures in
scores.tsv. Time and memory are shown as shares of the input order's.
"""

from __future__ import annotations

import argparse
import csv
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.processes import Measured, measure_python

OURS = {
    "default": (),
    "low": ("--effort", "low"),
    "high": ("--effort", "high"),
    "memory": ("--minimize", "memory"),
    "rewrite": ("--minimize", "memory", "--rewrite", "all", "--max-slowdown", "1%"),
    "blind": (),  # without the profile, by which it is then scored
    "local-search": ("--solver", "local-search"),
    "cp-sat": ("--solver", "cp-sat"),
    "milp": ("--solver", "milp"),
}
BASELINES = ("post-order", "list", "whole-graph")
REFERENCES = ("tuned_lhs_us", "best_known_us", "lower_bound_us", "best_known_bytes", "xla_temp_bytes")
NOISE = 0.15


class Case(NamedTuple):
    name: str
    path: Path
    profile: Path | None
    machine_flags: tuple[str, ...] = ()

    @property
    def profile_flags(self) -> tuple[object, ...]:
        return ("--profile", self.profile) if self.profile else ()


class Score(NamedTuple):
    time: float
    memory: float
    noisy_time: float | None = None
    faults: int | None = None


def cases_in(folder: Path, overlap: str | None = None) -> list[Case]:
    found = []
    for path in sorted(folder.glob("*.hlo*")):
        name = path.name.partition(".hlo")[0]
        profile = folder / f"{name}.pbtxt"
        found.append(Case(name, path, profile if profile.exists() else None, ("--overlap", overlap) if overlap else ()))
    return found


def run(case: Case, method: str, output: Path, our_seconds: float) -> Measured:
    profile = (*case.machine_flags, *(() if method == "blind" else case.profile_flags))
    if method in OURS:
        return measure_python(
            "-m", "autoreorder", "optimize", case.path, *profile, *OURS[method], "-o", output, "--json"
        )
    return measure_python(
        "-m", "benchmarks.baselines", method, case.path, *profile, "--seconds", our_seconds, "-o", output
    )


def score(case: Case, output: Path, referee: Path | None) -> Score:
    if referee and case.profile:
        report = measure_python(referee, case.path, case.profile, output, "--noise", NOISE).report
        before, after = report["input"], report["reordered"]
        time, memory, noisy = (after[key] / before[key] for key in ("step_us", "temporary_bytes", "noisy_step_us"))
        return Score(time, memory, noisy, len(report["faults"]))
    before, after = (
        measure_python("-m", "autoreorder", "analyze", path, *case.profile_flags, *case.machine_flags, "--json").report
        for path in (case.path, output)
    )
    return Score(after["step_us"] / before["step_us"], after["temporary_bytes"] / before["temporary_bytes"])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_references(path: Path, names: Iterable[str]) -> None:
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["module"] in names]
    print_header("Module", "instructions", "lhs_us", "lhs_bytes", *REFERENCES)
    for row in rows:
        shares = (float(row[key]) / float(row["lhs_us" if key.endswith("_us") else "lhs_bytes"]) for key in REFERENCES)
        print_row(row["module"], row["instructions"], row["lhs_us"], row["lhs_bytes"], *(f"{s:.4f}" for s in shares))


def print_results(cases: list[Case], methods: list[str], referee: Path | None, output: Path) -> None:
    scores: dict[str, list[Score]] = {method: [] for method in methods}
    print_header("Module", "Method", "Time", "Memory", "Bound", "Gap", "Noisy time", "Faults", "Wall", "RSS")
    for case in cases:
        our_seconds = 0.0
        for method in methods:
            report, seconds, rss_bytes = run(case, method, output, our_seconds)
            our_seconds = seconds if method == "default" else our_seconds
            if not report:
                print_row(case.name, method, "failed", *[""] * 7)
                continue
            scores[method].append(found := score(case, output, None if method == "rewrite" else referee))
            proof = ("", "")
            if "gap" in report and method != "blind":
                proof = f"{report['lower_bound_us'] / report['input']['step_us']:.4f}", f"{report['gap']:.2%}"
            judged = ("", "") if found.faults is None else (f"{found.noisy_time:.4f}", found.faults)
            cost = f"{seconds:.1f} s", f"{rss_bytes / 1e6:.0f} MB"
            print_row(case.name, method, f"{found.time:.4f}", f"{found.memory:.3f}", *proof, *judged, *cost)
    print_header("Geometric mean", "Modules", "Time", "Memory")
    for method, listed in scores.items():
        if listed:
            time, memory = geometric_mean(s.time for s in listed), geometric_mean(s.memory for s in listed)
            print_row(method, len(listed), f"{time:.4f}", f"{memory:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", choices=[*OURS, *BASELINES], action="append", help="default: all but high")
    parser.add_argument("--module", action="append", help="default: all")
    parser.add_argument(
        "--referee", type=Path, help="an independent judge, to score the orders in our place; not rewrites"
    )
    parser.add_argument("--overlap", help="as for the command; by default, the cluster's machine")
    arguments = parser.parse_args()
    cases = [
        case for case in cases_in(arguments.folder, arguments.overlap) if case.name in (arguments.module or [case.name])
    ]
    if not cases:
        parser.error(f"{arguments.folder} has no such NAME.hlo or NAME.hlo.xz")
    asked = set(arguments.method or {*OURS, *BASELINES} - {"high"})
    if "whole-graph" in asked:  # it gets the default's wall time
        asked.add("default")
    if (references := arguments.folder / "scores.tsv").exists():
        print_references(references, [case.name for case in cases])
    with tempfile.TemporaryDirectory() as folder:
        methods = [method for method in (*OURS, *BASELINES) if method in asked]
        print_results(cases, methods, arguments.referee, Path(folder, "reordered.hlo"))


if __name__ == "__main__":
    main()
