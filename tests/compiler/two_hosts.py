"""One of two `jax.distributed` processes on loopback, with two CPU devices and a compilation cache of its own.

python -m tests.compiler.two_hosts PROCESS PORT FOLDER
"""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
from jax._src import cache_key
from jax._src.distributed import global_state
from jax._src.lib import _jax

import autoreorder.jax
from autoreorder.job.host_check import HostCheck

process, address, folder = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", sys.argv[3]
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
HostCheck.__init__.__defaults__ = (60.0,)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", f"{folder}/cache{process}")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def lowered(name, devices, gathers):
    def step(x):
        tiled = [jnp.tile(jnp.sin(x + i), (2 ** (i % 3 + 1), 8)) for i in range(gathers)]
        big = [jax.lax.all_gather(each, "d", tiled=True) for each in tiled]
        corners = [jnp.sort(each, 0)[:4, :4] * (i + 1) for i, each in enumerate(big[::-1])]
        return sum(jax.lax.ppermute(each, "d", [(0, 1), (1, 0)]) for each in corners) + jnp.sort(big[0])[:4, :4]

    step.__name__ = name
    mesh, rows = jax.sharding.Mesh(devices, ["d"]), jax.P("d")
    x = jax.ShapeDtypeStruct((16, 16), jnp.float32, sharding=jax.NamedSharding(mesh, rows))
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)).lower(x)


def attempt(name, minimize="memory", stride=1, variants=(5,)):
    """How each variant was got, or the error."""
    with autoreorder.jax.install(check_hosts=True, effort="low", minimize=minimize) as installed:
        try:
            for gathers in variants:
                lowered(name, jax.devices()[::stride], gathers).compile()
        except autoreorder.AutoreorderError as error:
            return str(error)
    return ["precompiled" if "JAX's" in each["reason"] else "compiled" for each in installed.records]


autoreorder.jax.install()  # before the job is set up, as users do
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate")
own_goal = ["memory", "time"][process]
found = {
    "same options": attempt("step"),
    "restart, and a variant of the same name": attempt("step", variants=(5, 4)),
    "other options": attempt("b", own_goal),
    "other options, one device a host": attempt("c", own_goal, stride=2),
}
jax.config.update("jax_share_binary_between_hosts", True)
jax.config.update("jax_share_binary_between_hosts_timeout_ms", 60_000)
cache_key._hash_accelerator_config = cache_key._hash_devices  # on the CPU, each process has a topology of its own
found["shared binary"] = attempt("d")
global_state.client.wait_at_barrier("end", 100_000)
print(json.dumps(found))
