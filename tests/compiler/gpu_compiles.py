"""Compiles a workload with XLA:GPU under its own order, ours and a plan's, and prints the figures as JSON.

python -m tests.compiler.gpu_compiles FOLDER fsdp_tp normal layers=2
"""

import json
import sys
from pathlib import Path

import autoreorder
import autoreorder.jax
from benchmarks.workloads import WORKLOADS
from benchmarks.xla_gpu import absent_gpus, compile_and_dump, setting


def main(folder, name, effort, *sizes):
    def compiled(label):
        dump = Path(folder) / f"{label}.hlo"
        workload = WORKLOADS[name](absent_gpus(4), **dict(map(setting, sizes)))
        memory = compile_and_dump(workload, dump).memory_analysis()
        step_us = autoreorder.analyze(autoreorder.load(dump)).step_us
        return {"step_us": step_us, "temporary": memory.temp_size_in_bytes, "aliased": memory.alias_size_in_bytes}

    with autoreorder.jax.install(effort=effort):  # before JAX has loaded its plugins
        found = {"ours": compiled("ours")}
    found["xla"] = compiled("xla")
    plan = Path(folder) / "plan.json"
    autoreorder.optimize(autoreorder.load(Path(folder) / "xla.hlo"), effort=effort).save_plan(plan)
    with autoreorder.jax.install(plan=plan):
        found["plan"] = compiled("plan")
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
