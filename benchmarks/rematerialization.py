"""Rewrites against XLA's own rematerialization, held to the same memory, both in the real compiler.

    python -m benchmarks.rematerialization data_parallel --nodes 2 --slop 8 --slop 6

Each slop factor lowers XLA's limit, which makes it rematerialize. What it then allocates is the memory limit of our
pass. Both final modules are priced by the cost model. Needs the `compiler` extra.
"""

from __future__ import annotations

import argparse
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import autoreorder
import autoreorder.jax
from autoreorder.hlo import opcodes
from benchmarks.scoreboard import print_header, print_row
from benchmarks.workloads import WORKLOADS, Workload
from benchmarks.xla_gpu import absent_gpus, compile_workload, setting

_ASYNC_COPY = re.compile(r"kAsyncStart.*\n(?:.*kDynamicSliceFusion.*\n)?.*kCopy")


class Compiled(NamedTuple):
    temporary_bytes: int  # by XLA's own account
    step_us: float
    host_transfers: int
    other_starts: int  # asynchronous work that is neither a collective nor, among XLA's thunks, a plain copy

    def cells(self) -> tuple[str, str]:
        return f"{self.temporary_bytes / 1e9:.3f} GB", f"{self.step_us / 1e3:.2f} ms"


def compiled(workload: Workload, flags: Mapping[str, Any] | None = None) -> Compiled:
    with tempfile.TemporaryDirectory() as folder:
        executable = compile_workload(workload, {"xla_dump_to": folder, **(flags or {})})
        thunks = next(Path(folder).glob("*thunk_sequence.txt")).read_text()
        module = autoreorder.load(folder)
    instructions = (each for computation in opcodes.sequences(module) for each in computation.instructions)
    starts = [i for i in instructions if opcodes.is_start(i) and opcodes.kind(module, i) not in opcodes.COLLECTIVES]
    return Compiled(
        executable.memory_analysis().temp_size_in_bytes,
        autoreorder.analyze(module).step_us,
        sum(each.shape.on_host for each in starts),
        len(starts) - len(_ASYNC_COPY.findall(thunks)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--size", type=setting, action="append", default=[], help="of the workload, as layers=4")
    parser.add_argument("--slop", type=int, action="append", required=True, help="XLA's limit, in percent")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload](absent_gpus(arguments.nodes), **dict(arguments.size))
    print_header("Slop factor", "XLA's temporaries", "XLA's step", "Ours", "Our step", "Transfers", "Not copies")
    print_row("default", *compiled(workload).cells(), "", "", "", "")
    for slop in arguments.slop:
        theirs = compiled(workload, {"xla_gpu_memory_limit_slop_factor": slop})
        with autoreorder.jax.install(rewrite="all", memory_limit=theirs.temporary_bytes, cache=False):
            ours = compiled(workload)
        print_row(slop, *theirs.cells(), *ours.cells(), ours.host_transfers, ours.other_starts)


if __name__ == "__main__":
    main()
