"""`--remat auto` against hand-picked checkpoints, through the real compiler for H100s that need not exist.

    python -m benchmarks.remat rows.jsonl llamas --link 51 25 0 --hand
    python -m benchmarks.remat rows.jsonl 8b-8x2048 --written full dots none
    python -m benchmarks.remat rows.jsonl llamas --cluster dgx-h100
    python -m benchmarks.remat rows.jsonl cases

Each row is appended to the file once it is measured, and is not measured again. Times are simulated, in our order at
low effort, and memory is XLA's own allocation. Needs the `compiler` and `flax` extras.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax

from autoreorder.jax import install, mock_devices
from benchmarks import flax_llama
from benchmarks.remat_steps import CASES, WRAPS
from cost_models import Cluster, load_cluster

Row = dict[str, Any]

LLAMAS: dict[str, dict[str, Any]] = {  # with the nodes that each runs on
    "8b-flash-1x8192": {"nodes": 4, "size": "8b", "batch": 1, "sequence": 8192, "flash": True},
    "8b-flash-3x8192": {"nodes": 4, "size": "8b", "batch": 3, "sequence": 8192, "flash": True},
    "8b-flash-4x8192": {"nodes": 4, "size": "8b", "batch": 4, "sequence": 8192, "flash": True},
    "8b-4x2048": {"nodes": 4, "size": "8b", "batch": 4},
    "8b-8x2048": {"nodes": 4, "size": "8b", "batch": 8},
    "8b-12x2048": {"nodes": 4, "size": "8b", "batch": 12},
    "70b-flash-1x8192": {"nodes": 16, "size": "70b", "batch": 1, "sequence": 8192, "flash": True},
    "70b-flash-2x8192": {"nodes": 16, "size": "70b", "batch": 2, "sequence": 8192, "flash": True},
    "70b-4x2048": {"nodes": 16, "size": "70b", "batch": 4},
    "70b-flash-tp8-16x4096": {"nodes": 8, "size": "70b", "batch": 16, "sequence": 4096, "flash": True, "tp": 8},
}
# From the most that is stored to the least. The first that fits is the best of its list.
_ON_THE_GPU = ("dots_context", "dots", "qkv_context", "qkv", "only_qkv", "out")
_OFFLOADED = ("dots_offloaded", "qkv_offloaded")
_FLAGS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_triton_gemm": False,
}
_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")
_MAXTEXTS_FLAGS = _FLAGS | {
    "xla_gpu_enable_dynamic_slice_fusion": False,
    "xla_gpu_enable_while_loop_double_buffering": True,
    **{f"xla_gpu_pipeline_{kind}": "COLLECTIVE_PIPELINING_MODE_ON" for kind in _COLLECTIVES},
    **{f"xla_gpu_{kind}_combine_threshold_bytes": 256 << 20 for kind in _COLLECTIVES},
}


def machine(name: str) -> tuple[Cluster, dict[str, Any]]:
    """A preset, or a DGX H100 whose host link moves so many GB/s each way. With the options that go with it."""
    cluster = load_cluster("dgx-h100" if name.isdecimal() else name)
    cluster = cluster.with_values({"custom_call_kinds": flax_llama.FLASH_KINDS})
    if name == "0" or not name.isdecimal():
        return cluster, {"host_memory_limit": 0} if name == "0" else {}
    shares = {"host_efficiency": 1, "host_shared_efficiency": 1, "host_duplex_efficiency": 1}
    return cluster.with_values({"host_gb_per_s": name, "to_host_gb_per_s": name, **shares}), {
        "host_memory_limit": "220GB"
    }


def lowered(step: str, written: str, cluster: Cluster) -> Any:
    if step in CASES:
        return CASES[step].build(mock_devices(cluster, 1), WRAPS[written])
    knobs = dict(LLAMAS[step])
    return flax_llama.build(mock_devices(cluster, knobs.pop("nodes")), remat=written, **knobs)[0]


def measured(step: str, written: str, on: str, is_auto: bool) -> Row:
    """A step by hand is only reordered, and may take all of the GPU for that."""
    cluster, options = machine(on)
    options |= {"remat": "auto"} if is_auto else {"memory_limit": "device", "rewrite": "none"}
    with install(cluster=cluster, effort="low", cache=False, pure_call=[*flax_llama.FLASH_KINDS], **options) as job:
        program, start = lowered(step, written, cluster), time.process_time()
        for name in flax_llama.FLASH_KINDS:
            jax.ffi.register_ffi_target(name, _any_kernel(), platform="CUDA")
        program.compile(_FLAGS if step in CASES else _MAXTEXTS_FLAGS)
    record = job.records[-1]
    figures = {"cpu_s": round(time.process_time() - start, 1), "remat": record["remat"], "fits": record["fits"]}
    return {**figures, **record["output"], "allocated_bytes": record["allocated_bytes"]}


def _any_kernel() -> Any:
    """The stand-ins never run, but XLA wants a handler for them."""
    from jax_cuda13_plugin import _prng  # type: ignore[import-not-found,import-untyped,unused-ignore]

    return next(iter(_prng.registrations().values()))


class Rows:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.all: list[Row] = [*map(json.loads, path.read_text().splitlines())] if path.exists() else []

    def get(self, step: str, on: str, written: str, is_auto: bool = False) -> Row:
        key = {"step": step, "on": on, "written": written, "auto": is_auto}
        if not (row := next((each for each in self.all if key.items() <= each.items()), None)):
            self.all.append(row := key | measured(step, written, on, is_auto))
            with self._path.open("a") as file:
                print(json.dumps(row), file=file)
        return row


def best_by_hand(get: Callable[[str], Row]) -> Row:
    fitting = (next((row for row in map(get, names) if row["fits"]), None) for names in (_ON_THE_GPU, _OFFLOADED))
    return min([get("full"), *filter(None, fitting)], key=lambda row: row["step_us"])


def _cell(row: Row) -> str:
    sizes = f"{row['allocated_bytes'] / 1e9:.0f}" + f"+{row['host_bytes'] / 1e9:.0f}" * bool(row["host_bytes"])
    return f"{row['step_us'] / 1e3:,.0f} ms ({sizes} GB{'' if row['fits'] else ', does not fit'})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path, help="a file of JSON lines")
    parser.add_argument("steps", nargs="+", choices=["llamas", "cases", *LLAMAS, *CASES], metavar="STEP")
    parser.add_argument("--link", "--cluster", nargs="+", default=["51"], help="GB/s each way, 0 for none; or presets")
    parser.add_argument("--written", nargs="+", choices=WRAPS, help="the checkpoints to start from")
    parser.add_argument("--hand", action="store_true", help="also find the Llamas' best policy")
    arguments = parser.parse_args()
    groups = {"llamas": [*LLAMAS], "cases": [*CASES]}
    rows, shares = Rows(arguments.rows), defaultdict[str, list[float]](list)
    for step in (each for word in arguments.steps for each in groups.get(word, [word])):
        for on in arguments.link:
            get, case = partial(rows.get, step, "51" if on.isdecimal() else on), CASES.get(step)
            rivals = {"hand": get(case.by_hand)} if case else {"full": get("full")}
            rivals |= {"hand": best_by_hand(get)} if arguments.hand and not case and on not in ("0", "25") else {}
            for written in arguments.written or [case.as_written if case else "full"]:
                row = rows.get(step, on, written, is_auto=True)
                cells = [f"{step} on {on} from {written}: {_cell(row)} in {row['cpu_s']:.0f} CPU s"]
                for name, rival in rivals.items():
                    shares[f"on {on} from {written}, of {name}"].append(share := row["step_us"] / rival["step_us"])
                    cells.append(f"{share:.3f} of {rival['written']}, {_cell(rival)} in {rival['cpu_s']:.0f} CPU s")
                print("; ".join(cells), flush=True)
    for label, each in shares.items():
        print(f"{label}: geometric mean {statistics.geometric_mean(each):.3f}, worst {max(each):.3f}, of {len(each)}")


if __name__ == "__main__":
    main()
