"""Checks our promises on the GPUs of this machine, under XLA's default flags. With no GPU it runs small on the CPU.

    python -m benchmarks.gpu_check [-o TABLE.md] [--model NAME]...

It exits with status 1 if a promise is broken.
"""

from __future__ import annotations

import argparse
import faulthandler
import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp

import autoreorder
import autoreorder.jax
from autoreorder import files
from autoreorder.job import host_link
from autoreorder.job.trial import runs
from autoreorder.job.trial.verdicts import breaks_promise, sentence
from benchmarks.gpu_models import MODELS, Step

_SECONDS = 400  # after which no further row begins
_HANG_SECONDS = 240  # of one row
_FILLED = 0.7  # of JAX's pool, by the temporaries of XLA's own order
_LIMIT = 0.8  # of those, for each rewrite
_TIMED_RUNS = 3
_SLOWER = 1.03  # of XLA's step: more is no noise
_ROUNDING = 0.05  # in relative norm: bfloat16 gradients under another remat policy differ by about 1%
_HEADER = ("Model", "Variant", "Measured ms", "Predicted ms", "Allocated bytes", "Predicted bytes", "Bits", "Broken")


@dataclass
class Measured:
    step_us: float
    allocated_bytes: int
    results: list[list[runs.Fingerprint]]  # of two runs
    record: dict[str, Any] = field(default_factory=dict)


def measure(step: Step, options: dict[str, Any] | None) -> Measured:
    """With None, as XLA compiles it alone."""
    step.arguments()
    with nullcontext(None) if options is None else autoreorder.jax.install(only="step", **options) as installed:
        compiled = step.lower().compile()
        results = [runs.fingerprints(_shards(compiled(*step.arguments()))) for _ in range(2)]
        times = [_time_us(compiled, step.arguments()) for _ in range(_TIMED_RUNS)]
    records = [each for each in installed.records if "step" in each["module"]] if installed else [{}]
    return Measured(median(times), compiled.memory_analysis().temp_size_in_bytes, results, records[-1])


def _shards(results: Any) -> list[list[Any]]:
    return [[shard.data for shard in each.addressable_shards] for each in jax.tree.leaves(results)]


def _time_us(compiled: Any, arguments: Sequence[Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(compiled(*arguments))
    return (time.perf_counter() - began) * 1e6


def filling(name: str, devices: Sequence[Any]) -> Step:
    if devices[0].platform != "gpu":
        return Step(MODELS[name], devices, 32 * len(devices), 128)
    width, tokens = 2048 // (128 * len(devices)) * 128 * len(devices), 16384
    small = Step(MODELS[name], devices, width, tokens).lower().compile({"xla_gpu_autotune_level": 0})
    scale = _FILLED * devices[0].memory_stats()["bytes_limit"] / small.memory_analysis().temp_size_in_bytes
    return Step(MODELS[name], devices, width, max(int(tokens * scale) // 2048, 1) * 2048)


def variants(xla: Measured, devices: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """On the CPU only less memory is a reason for another order."""
    is_gpu = devices[0].platform == "gpu"
    order: dict[str, Any] = {} if is_gpu else {"minimize": "memory", "max_slowdown": 10, "effort": "low"}
    limit = order or {"memory_limit": int(_LIMIT * xla.allocated_bytes)}
    found = {"reordered": order | {"rewrite": "none"}}
    found |= {kind: limit | {"rewrite": kind} for kind in ("offload", "recompute")}
    found |= {kind: order | {"rewrite": kind} for kind in ("split", "pipeline") if len(devices) > 1}
    return found | {"--remat auto": {"remat": "auto"}, "--trial": order | {"trial": True}}


def judged(xla: Measured, ours: Measured, is_gpu: bool) -> tuple[str, list[str]]:
    """What became of the bits, and the promises that are broken."""
    record, broken = ours.record, []
    remat, trial = record["remat"] or {}, record["trial"] or {}
    unrepeatable = runs.differing(*xla.results)
    pairs = [(xla.results[0][at], each[at]) for each in ours.results for at in runs.differing(xla.results[0], each)
             if at not in unrepeatable]  # fmt: skip
    difference = max((runs.relative_difference(*pair) for pair in pairs), default=0.0)
    bits = f"differ by {difference:.2g}" if pairs else "the same"
    bits += f" ({len(unrepeatable)} results vary under XLA)" if unrepeatable else ""
    is_edited = remat.get("outcome") == "edited"
    if (pairs and not (is_edited and difference < _ROUNDING)) or breaks_promise(trial):
        broken.append("the bits")
    if not (is_gpu and record["output"]):
        return bits, broken
    limit = record["limit_bytes"]
    if limit and record["output"]["temporary_bytes"] <= limit < ours.allocated_bytes:
        broken.append("the memory limit")
    before = remat["as_written"] if is_edited else record["input"]
    if before and ours.step_us > xla.step_us * _SLOWER and record["output"]["step_us"] <= before["step_us"]:
        broken.append("no slower")
    return bits, broken


def rows_of(name: str, devices: Sequence[Any], end: float) -> Iterator[tuple[object, ...]]:
    step = filling(name, devices)
    xla = measure(step, None)
    for variant, options in variants(xla, devices).items():
        if time.monotonic() > end:
            yield name, variant, "not run, for lack of time", "", "", "", "", ""
            continue
        try:
            ours = measure(step, options)
        except (RuntimeError, autoreorder.AutoreorderError) as error:
            yield name, variant, "", "", "", "", "", f"it failed: {str(error).splitlines()[0]:.200}"
            continue
        if variant == "reordered":
            yield name, "as it is", *_figures(xla, ours.record["input"]), "", ""
        bits, broken = judged(xla, ours, devices[0].platform == "gpu")
        variant += " (XLA's order)" if ours.record["outcome"] == "kept" else ""
        trial = ours.record["trial"] or {}
        bits += f"; {sentence(trial)}" if trial else ""
        predicted = ours.record["input" if trial.get("used") == "xla" else "output"]
        yield name, variant, *_figures(ours, predicted), bits, ", ".join(broken)


def _figures(measured: Measured, predicted: dict[str, Any] | None) -> tuple[str, ...]:
    step, size = (f"{predicted['step_us'] / 1e3:.2f}", f"{predicted['temporary_bytes']:,}") if predicted else ("", "")
    return f"{measured.step_us / 1e3:.2f}", step, f"{measured.allocated_bytes:,}", size


def host_links(devices: Sequence[Any]) -> Iterator[str]:
    matrices = [jax.device_put(jnp.ones((4096, 4096), jnp.bfloat16), each) for each in devices]
    done = threading.Event()

    def multiply() -> None:
        while not done.is_set():
            jax.block_until_ready([[each @ each for _ in range(20)] for each in matrices])

    yield _link_line("alone", host_link.measure(devices))
    (kernels := threading.Thread(target=multiply)).start()
    try:
        yield _link_line("beside GEMMs", host_link.measure(devices))
    finally:
        done.set()
        kernels.join()


def _link_line(how: str, link: dict[str, float]) -> str:
    return (
        f"The host link {how}: {link['to_gpu_rate']} GB/s to each GPU and {link['to_host_rate']} to the host, and "
        f"{link['duplex_share']:.0%} of that both ways at once.\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    arguments, lines, is_broken, began = parser.parse_args(), [], False, time.monotonic()

    def say(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        files.write_bytes(arguments.output, "\n".join([*lines, ""]).encode())
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)

    logging.getLogger("autoreorder").setLevel(logging.WARNING)
    jax.config.update("jax_num_cpu_devices", 2)
    with autoreorder.jax.install():  # it sizes JAX's pools, as under `run`
        devices = jax.local_devices()
    is_gpu, names = devices[0].platform == "gpu", arguments.model or list(MODELS)
    say(f"{len(devices)} x {devices[0].device_kind}, JAX {jax.__version__}, autoreorder {autoreorder.__version__}\n")
    for line in host_links(devices) if is_gpu else ["No GPU: only the bits are judged, and predictions are a GPU's.\n"]:
        say(line)
    say(f"| {' | '.join(_HEADER)} |\n{'|---' * len(_HEADER)}|")
    for number, name in enumerate(names, 1):
        for row in rows_of(name, devices, began + _SECONDS * number / len(names)):
            say(f"| {' | '.join(map(str, row))} |")
            is_broken |= bool(row[-1])
    say(f"\n{'A promise is broken' if is_broken else 'No promise is broken'}.")
    return is_broken


if __name__ == "__main__":
    sys.exit(main())
