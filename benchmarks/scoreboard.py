"""Runs a folder of modules through our solvers and through baselines, one whole process at a time.

    python -m benchmarks.scoreboard FOLDER [--method NAME]... [--module NAME]... [--overlap ...] [--referee SCRIPT]

FOLDER holds NAME.hlo or NAME.hlo.xz, with durations in NAME.pbtxt if there are any. It may also hold the step times of
XLA's own scheduler, given a profile (scores.tsv) and under other flags (flags.tsv). Time and memory are shown as shares
of the input order's, and memory is XLA's allocation.
"""

from __future__ import annotations

import argparse
import csv
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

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
NOISE = 0.15
CORPUS_JAX = "0.11.2"  # a module's text does not tell which release compiled it
JUDGED = ("Free", "At 1.7,1.1", "At 2,1.3", "Noisy")  # the referee's step times; the last has free overlap too


class Case(NamedTuple):
    name: str
    path: Path
    profile: Path | None
    machine_flags: tuple[str, ...] = ()

    @property
    def profile_flags(self) -> tuple[object, ...]:
        return ("--profile", self.profile) if self.profile else ()


def cases_in(folder: Path, overlap: str | None = None, jax_version: str = CORPUS_JAX) -> list[Case]:
    found, flags = [], ("--jax-version", jax_version, *(("--overlap", overlap) if overlap else ()))
    for path in sorted(folder.glob("*.hlo*")):
        name = path.name.partition(".hlo")[0]
        if "." in name:  # another form of a module, such as NAME.reordered.hlo
            continue
        profile = folder / f"{name}.pbtxt"
        found.append(Case(name, path, profile if profile.exists() else None, flags))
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


def score(case: Case, output: Path, report: dict[str, Any] | None) -> list[float]:
    """Step time and memory. A `report` of ours stands if it had the profile; any other order is priced afresh."""
    before, after = (
        report[side]
        if report
        else measure_python("-m", "autoreorder", "analyze", path, *case.profile_flags, *case.machine_flags, "--json")[0]
        for side, path in (("input", case.path), ("output", output))
    )
    return [after[key] / before[key] for key in ("step_us", "temporary_bytes")]


def judge(case: Case, output: Path, referee: Path) -> list[float]:
    """The shares of `JUDGED`. An illegal order ends the benchmark."""
    usual, harsh = (
        measure_python(referee, case.path, case.profile, output, *flags).report
        for flags in (("--overlap", "1.7,1.1", "--noise", NOISE), ("--overlap", "2,1.3"))
    )
    if usual["faults"]:
        raise SystemExit(f"{case.name}: {usual['faults'][0]}")
    columns = (usual, "step_us"), (usual, "contended_step_us"), (harsh, "contended_step_us"), (usual, "noisy_step_us")
    return [report["reordered"][key] / report["input"][key] for report, key in columns]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_means(label: str, rows: Iterable[Sequence[float]]) -> None:
    print_row(label, *(f"{geometric_mean(column):.4f}" for column in zip(*rows, strict=True)))


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def print_tuned_xla(folder: Path, names: Iterable[str]) -> None:
    """The best that XLA's scheduler reaches for each module alone, whatever memory that takes."""
    scores = {row["module"]: row for row in read_table(folder / "scores.tsv")}
    flagged = read_table(folder / "flags.tsv")
    best = {}
    for name in names:
        rows = [row for row in flagged if row["module"] == name]
        with_profile = float(scores[name]["tuned_lhs_us"]) / float(scores[name]["lhs_us"])
        free = min([with_profile, *(float(row["xla_free"]) for row in rows)])
        best[name] = free, min([1, *(float(row["xla_contended"]) for row in rows)])
    print_header("XLA, tuned", *JUDGED[:2])
    for name, shares in best.items():
        print_means(name, [shares])
    print_means("Geometric mean", best.values())


def print_results(cases: list[Case], methods: list[str], referee: Path | None, output: Path) -> None:
    scores: dict[str, list[list[float]]] = {method: [] for method in methods}
    columns = ("Time", "Memory", *(JUDGED if referee else ()))
    print_header("Module", "Method", *columns, "Gap", "Wall", "RSS")
    for case in cases:
        our_seconds = 0.0
        for method in methods:
            report, seconds, rss_bytes, _ = run(case, method, output, our_seconds)
            our_seconds = seconds if method == "default" else our_seconds
            if not report:
                print_row(case.name, method, "failed")
                continue
            is_priced = method in OURS and method != "blind"
            shares = score(case, output, report if is_priced else None)
            shares += judge(case, output, referee) if referee else []
            scores[method].append(shares)
            gap, cost = f"{report['gap']:.2%}" if is_priced else "", (f"{seconds:.1f} s", f"{rss_bytes / 1e6:.0f} MB")
            print_row(case.name, method, *(f"{share:.4f}" for share in shares), gap, *cost)
    print_header("Geometric mean", *columns)
    for method, rows in scores.items():
        print_means(f"{method}, {len(rows)} modules", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", choices=[*OURS, *BASELINES], action="append", help="default: all but high")
    parser.add_argument("--module", action="append", help="default: all")
    parser.add_argument("--referee", type=Path, help="an independent judge of orders; it needs their profiles")
    parser.add_argument("--jax-version", default=CORPUS_JAX, help="the release that compiled the modules")
    parser.add_argument("--overlap", help="as for the command; by default, the cluster's machine")
    arguments = parser.parse_args()
    cases = [
        case
        for case in cases_in(arguments.folder, arguments.overlap, arguments.jax_version)
        if case.name in (arguments.module or [case.name])
    ]
    if not cases:
        parser.error(f"{arguments.folder} has no such NAME.hlo or NAME.hlo.xz")
    asked = set(arguments.method or {*OURS, *BASELINES} - {"high"})
    if "whole-graph" in asked:  # it gets the default's wall time
        asked.add("default")
    if arguments.referee and ("rewrite" in asked or not all(case.profile for case in cases)):
        parser.error("the referee judges orders with a profile: leave out the method rewrite, and modules with none")
    if all((arguments.folder / name).exists() for name in ("scores.tsv", "flags.tsv")):
        print_tuned_xla(arguments.folder, [case.name for case in cases])
    with tempfile.TemporaryDirectory() as folder:
        methods = [method for method in (*OURS, *BASELINES) if method in asked]
        print_results(cases, methods, arguments.referee, Path(folder, "reordered.hlo"))


if __name__ == "__main__":
    main()
