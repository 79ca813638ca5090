"""How time and memory grow with the module: the shipped training step, repeated in one computation, with free overlap.

python -m benchmarks.growth [--steps 4 16 63] [--effort normal]
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.processes import measure_python

if TYPE_CHECKING:
    from autoreorder.hlo.module import Module

STEP = Path(__file__).parent / "modules" / "gpt_fsdp_tp_32.hlo.xz"


def unrolled(step: Module, count: int) -> Module:
    """Each step takes the weights and the optimizer state that the one before it returns."""
    from autoreorder.hlo.module import Computation, Instruction
    from autoreorder.rewrites.inlining import inline_calls

    body = step.entry
    lines = [Instruction(f"given.{p.number}", "parameter", p.shape, literal=p.literal) for p in body.parameters]
    state = [each.name for each in lines]
    for i in range(count):
        call = Instruction(f"step.{i}", "call", body.root.shape, tuple(state), f", to_apply=%{body.name}")
        lines.append(call.edited(called=(body.name,)))
        for (index,), (number, _) in step.donated.items() if i < count - 1 else ():
            state[number], shape = f"state.{i}.{number}", call.shape.elements[index]
            lines.append(Instruction(state[number], "get-tuple-element", shape, (call.name,), f", index={index}"))
    steps = Computation("steps", tuple(lines), lines[-1].name)
    return inline_calls(replace(step, computations=step.computations | {steps.name: steps}, entry_name=steps.name))


def write_and_time_stages(count: int, path: Path) -> dict[str, float]:
    import gc

    import autoreorder
    from autoreorder.options import Options
    from autoreorder.search import pipeline

    gc.disable()  # as good as the command line's setting
    autoreorder.save(unrolled(step := autoreorder.load(STEP), count), path)
    autoreorder.analyze(step)  # so that no stage pays for imports
    began = time.perf_counter()
    module = autoreorder.load(path)
    read = time.perf_counter()
    baseline = pipeline.prepare(module, Options().target)
    lowered = time.perf_counter()
    orders = baseline.lowered.legal_orders()
    autoreorder.save(pipeline.verified_module(baseline.lowered, orders), path.with_suffix(".out.hlo"))
    stages = {"read": read - began, "lower": lowered - read, "write": time.perf_counter() - lowered}
    return {"instructions": len(module.entry.instructions), **stages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 16, 63])
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--write", type=Path, help="only write the module, and time the stages around the search")
    arguments = parser.parse_args()
    if arguments.write:
        print(json.dumps(write_and_time_stages(arguments.steps[0], arguments.write)))
        return
    print("| Instructions | Text | Read | Lower | Check and write | Whole command | Peak RSS | Step time | Gap |")
    print("|---" * 9 + "|")
    for count in arguments.steps:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "steps.hlo")
            stages = measure_python("-m", "benchmarks.growth", "--steps", count, "--write", path).report
            flags = "--overlap", "free", "--effort", arguments.effort
            command = "-m", "autoreorder", "optimize", path, *flags, "-o", path, "--json"
            size = path.stat().st_size
            report, seconds, rss_bytes, _ = measure_python(*command)
        print(
            f"| {stages['instructions']:,} | {size / 1e6:.0f} MB | {stages['read']:.1f} s | {stages['lower']:.1f} s "
            f"| {stages['write']:.1f} s | {seconds:.0f} s | {rss_bytes / 1e9:.2f} GB "
            f"| {report['output']['step_us'] / report['input']['step_us']:.3f} | {report['gap']:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
