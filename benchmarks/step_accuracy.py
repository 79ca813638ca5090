"""Scores predicted step times against published ones.

    python -m benchmarks.step_accuracy FOLDER [--cluster NAME|FILE]

FOLDER holds the modules as NAME.hlo or NAME.hlo.xz, compiled from those in xla/tools/benchmarks/hlo of openxla/xla.
Each is priced by the cost model alone, in the order that it has. The published runs had another compiler version and
other flags, which can move a step by several percent, so no constant of the model is fitted to them.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import fmean

import autoreorder

# On H100s, from pull request 31030 of openxla/xla.
PUBLISHED_MS = {
    "llama8b_fsdp_8": 1370,
    "llama8b_fsdp_16": 1371,
    "llama70b_128": 13914,
    "llama70b_fp8_256": 9761,
    "llama405b_512": 52887,
    "mixtral_16": 1131,
}
OVERLAPS = {"Predicted": None, "With free overlap": "free"}


def step_errors(path: Path, published_ms: float, cluster: str) -> list[float]:
    module = autoreorder.load(path)
    steps_us = (autoreorder.analyze(module, cluster=cluster, overlap=each).step_us for each in OVERLAPS.values())
    return [us / 1000 / published_ms - 1 for us in steps_us]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cluster", default="dgx-h100")
    arguments = parser.parse_args()
    paths = {name: next(arguments.folder.glob(f"{name}.hlo*"), None) for name in PUBLISHED_MS}
    if missing := [name for name, path in paths.items() if path is None]:
        parser.error(f"{arguments.folder} has no {missing[0]}.hlo")
    print(f"| Module | Published | {' | '.join(OVERLAPS)} |\n" + "|---" * (2 + len(OVERLAPS)) + "|")
    rows = []
    for name, path in paths.items():
        assert path
        rows.append(step_errors(path, PUBLISHED_MS[name], arguments.cluster))
        print(
            f"| `{name}` | {PUBLISHED_MS[name]:,} ms | {' | '.join(f'{each:+.1%}' for each in rows[-1])} |", flush=True
        )
    means = (f"{fmean(map(abs, column)):.1%}" for column in zip(*rows, strict=True))
    print(f"| Mean absolute error | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
