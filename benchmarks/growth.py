"""How time and memory grow with the module: the shipped training step, repeated in one computation, with free overlap.

python -m benchmarks.growth [--steps 4 16 63] [--effort normal]
"""

from __future__ import annotations

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.processes import measure_python
from benchmarks.scoreboard import print_header, print_row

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


def write(count: int, path: Path) -> dict[str, int]:
    import gc

    import autoreorder

    gc.disable()  # as good as the command line's setting
    module = unrolled(autoreorder.load(STEP), count)
    autoreorder.save(module, path)
    return {"instructions": len(module.entry.instructions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 16, 63])
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--write", type=Path, help="only write the module")
    arguments = parser.parse_args()
    if arguments.write:
        print(json.dumps(write(arguments.steps[0], arguments.write)))
        return
    print_header("Instructions", "Text", "CPU", "Wall", "Peak RSS", "Step time", "Gap")
    for count in arguments.steps:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "steps.hlo")
            written = measure_python("-m", "benchmarks.growth", "--steps", count, "--write", path).report
            flags = "--overlap", "free", "--effort", arguments.effort
            command = "-m", "autoreorder", "optimize", path, *flags, "-o", path, "--json"
            size = path.stat().st_size
            report, seconds, rss_bytes, cpu_seconds = measure_python(*command)
        print_row(
            f"{written['instructions']:,}",
            f"{size / 1e6:.0f} MB",
            f"{cpu_seconds:.0f} s",
            f"{seconds:.0f} s",
            f"{rss_bytes / 1e9:.2f} GB",
            f"{report['output']['step_us'] / report['input']['step_us']:.3f}",
            f"{report['gap']:.1%}",
        )


if __name__ == "__main__":
    main()
