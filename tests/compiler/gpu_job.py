"""A job that knows nothing of autoreorder. It compiles a step for absent GPUs, and prints what it got as JSON.

python gpu_job.py TARGET.pbtxt [PORT PROCESS]
"""

import importlib.util
import json
import os
import re
import sys
from importlib import metadata
from pathlib import Path

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
import jax.numpy as jnp
from jax.experimental import topologies

FLAGS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_latency_hiding_scheduler": False,
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
    "xla_gpu_all_gather_combine_threshold_bytes": 0,
}


def step(weights, x):
    for w in weights:
        x = x @ jax.lax.all_gather(w, "d", tiled=True)
    return x


def lowered(target):
    gpus = topologies.get_topology_desc(platform="cuda", target_config=Path(target).read_text(), topology="2x1x8")
    mesh, rows = jax.sharding.Mesh(gpus.devices, ["d"]), jax.P("d")
    weight, x = (
        jax.ShapeDtypeStruct((count, 4096), jnp.bfloat16, sharding=jax.NamedSharding(mesh, rows))
        for count in (4096, 16 * 8192)
    )
    sharded = jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return jax.jit(sharded).lower([weight] * 3, x)


def instructions(compiled):
    """The final module, less its source lines."""
    return [re.sub(r", metadata=\{.*?\}", "", line) for line in compiled.as_text().splitlines() if " = " in line]


def main(target, port=None, process=None):
    jax.config.update("jax_platforms", "cpu")
    if port:
        address = f"127.0.0.1:{port}"
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    found = {
        "module": instructions(lowered(target).compile(FLAGS)),
        "has_autoreorder": importlib.util.find_spec("autoreorder") is not None,
        "imported": [name for name in ("autoreorder", "numba", "ortools", "google.protobuf") if name in sys.modules],
        "protobuf": metadata.version("protobuf"),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
