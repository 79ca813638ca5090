"""Scores the kernel model against measured durations.

    python -m benchmarks.kernel_accuracy FOLDER [--cluster NAME|FILE]

FOLDER holds modules (NAME.hlo or NAME.hlo.xz), each with a profile (NAME.pbtxt, NAME.xplane.pb or NAME.xplane.pb.xz).
The error of a module is the sum of |model - measured| over the sum of measured, with each kernel counted as often as
it runs in a step. Collectives are left out; host copies are scored apart. "Possible ones" leaves out
GEMMs and attention that the profile has far faster than the GPU's peak rate allows.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from autoreorder.durations.pricer import price
from autoreorder.durations.profile import Profile, read_profile
from autoreorder.durations.table import WorkKind
from autoreorder.hlo.module import Module
from autoreorder.hlo.reader import read_module
from cost_models import Cluster, load_cluster

KERNELS = ("GEMM", "attention", "other")
ALL, POSSIBLE, HOST_COPY = "all", "possible", "host copy"
IMPOSSIBLE = 0.6  # of the time at the data sheet's peak rate


@dataclass
class Score:
    measured: float = 0.0
    modelled: float = 0.0
    absolute_error: float = 0.0

    def add(self, measured: float, modelled: float) -> None:
        self.measured += measured
        self.modelled += modelled
        self.absolute_error += abs(modelled - measured)

    def __str__(self) -> str:
        return f"{self.absolute_error / self.measured:.1%}" if self.measured else "-"


def score(module: Module, profile: Profile, cluster: Cluster) -> dict[str, Score]:
    measured, model = price(module, cluster, profile), price(module, cluster)
    at_peak = price(module, cluster.with_values({"gemm_efficiency": 1, "attention_efficiency": 1}))
    scores: dict[str, Score] = defaultdict(Score)
    for key, work in model.works.items():
        measured_ns, runs = measured.works[key].profiled_ns, model.runs[key[0]]
        if measured_ns is None or work.kind in (WorkKind.COLLECTIVE, WorkKind.CALL):
            continue
        family = work.kind.value if work.kind in (WorkKind.GEMM, WorkKind.ATTENTION) else "other"
        names = [HOST_COPY] if work.transfer else [ALL, family]
        if ALL in names and (family == "other" or measured_ns > IMPOSSIBLE * at_peak.works[key].duration_ns):
            names.append(POSSIBLE)
        for name in names:
            scores[name].add(measured_ns * runs, work.duration_ns * runs)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cluster", default="dgx-h100")
    arguments = parser.parse_args()
    print(
        "| Module | All kernels | Possible ones | Model / measured | GEMM | Attention | Other | Host copies |\n"
        + "|---" * 8
        + "|"
    )
    for path in sorted(arguments.folder.glob("*.hlo*")):
        name = path.name.partition(".hlo")[0]
        profiles = [each for suffix in (".pbtxt", ".xplane.pb*") for each in arguments.folder.glob(name + suffix)]
        if profiles:
            scores = score(read_module(path), read_profile(profiles[0]), load_cluster(arguments.cluster))
            ratio = scores[ALL].modelled / max(scores[ALL].measured, 1)
            by_family = " | ".join(str(scores[each]) for each in (*KERNELS, HOST_COPY))
            print(f"| `{name}` | {scores[ALL]} | {scores[POSSIBLE]} | {ratio:.2f} | {by_family} |", flush=True)


if __name__ == "__main__":
    main()
