"""One of several `jax.distributed` processes on loopback. It prints what each of its compiles came to, as JSON.

python -m tests.compiler.hosts cpus|gpus PROCESS FOLDER PORT...
"""

import json
import os
import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
from jax._src import cache_key
from jax._src.distributed import global_state
from jax._src.lib import _jax

import autoreorder.jax
from autoreorder.hlo.proto_reader import decode_module
from autoreorder.job.compilation import Compilation
from tests.compiler import steps

POOLS_GB, LINKS = (60, 40, 15, 50), (50.0, 14.0, 25.0, 50.0)
WORKSPACE = re.compile(rb"(?<=\x80\x80\x80)[\x02\x10]")  # the last byte of 4 or 32 MiB, as a shape spells them


def join(process, count, port):
    """Not by `jax.distributed.initialize`, which would refuse a second time."""
    address = f"127.0.0.1:{port}"
    limits = {"initialization_timeout": 120, "shutdown_timeout_seconds": 120}
    global_state.initialize(address, count, process, None, "deactivate", coordinator_bind_address=address, **limits)


def gathers(name, count):
    def step(x):
        tiled = [jnp.tile(jnp.sin(x + i), (2 ** (i % 3 + 1), 8)) for i in range(count)]
        big = [jax.lax.all_gather(each, "d", tiled=True) for each in tiled]
        corners = [jnp.sort(each, 0)[:4, :4] * (i + 1) for i, each in enumerate(big[::-1])]
        return sum(jax.lax.ppermute(each, "d", [(0, 1), (1, 0)]) for each in corners) + jnp.sort(big[0])[:4, :4]

    step.__name__ = name
    mesh, rows = jax.sharding.Mesh(jax.devices(), ["d"]), jax.P("d")
    x = jax.ShapeDtypeStruct((16, 16), jnp.float32, sharding=jax.NamedSharding(mesh, rows))
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)).lower(x)


def on_cpus(process, folder, port):
    """Two processes, each with a compilation cache of its own, to which only process 0 writes."""
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_compilation_cache_dir", f"{folder}/jax{process}")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    autoreorder.jax.install()  # before the job is set up, as users do
    join(process, 2, port)
    jax.devices()

    def attempt(name, count, first=0, **options):
        """One process goes ahead, and so compiles alone."""
        if process != first:
            global_state.client.blocking_key_value_get(name, 120_000)
        with autoreorder.jax.install(effort="low", cache=False, **{"minimize": "memory"} | options) as installed:
            try:
                text = gathers(name, count).compile().as_text()
                found = [installed.records[0]["reason"].partition(":")[0], collectives(text)]
            except autoreorder.AutoreorderError as error:
                found = str(error)
        if process == first:
            global_state.client.key_value_set(name, "compiled")
        return found

    def forget():
        global_state.client.wait_at_barrier("forget", 120_000)
        if process == 0:
            global_state.client.key_value_delete("autoreorder")
            global_state.client.key_value_delete("a")
        global_state.client.wait_at_barrier("forgotten", 120_000)
        autoreorder.jax.install()
        global_state.client.wait_at_barrier("started", 120_000)

    found = {"cold": attempt("a", 5)}
    forget()
    found["restart"] = attempt("a", 5)
    found["passed over"] = attempt("b", 4, only=["b", "none"][process])
    jax.config.update("jax_share_binary_between_hosts", True)
    cache_key._hash_accelerator_config = cache_key._hash_devices  # on the CPU, each process has a topology of its own
    found["shared binary"] = attempt("c", 3)
    global_state.client.wait_at_barrier("end", 120_000)
    return found


def collectives(text):
    return [line.split()[0] for line in text.splitlines() if " all-gather(" in line or " collective-permute(" in line]


def on_gpus(process, folder, *ports):
    """Four processes whose pools, host links and workspaces differ. On the restart, one has a warm cache."""
    steps.pretend_present(setattr, POOLS_GB[process] * steps.GB, link=LINKS[process])
    in_hook, found = Compilation._in_hook, []

    def with_own_workspaces(compilation, data):
        module = decode_module(data, "")
        for each in (each for computation in module.computations for each in computation.instructions):
            if each.custom_call_target.startswith("__cublas"):
                each.shape = WORKSPACE.sub(lambda found: bytes([found[0][0] + process]), each.shape)
        global_state.client.wait_at_barrier("autotuned", 120_000)  # as XLA's sharded autotuning does
        return in_hook(compilation, module.SerializeToString())

    Compilation._in_hook = with_own_workspaces
    lowered = steps.scanned(steps.gpus(count=8))
    for run, port in enumerate(ports):
        os.environ["AUTOREORDER_CACHE_DIR"] = f"{folder}/{process if process == 3 else (process, run)}"
        join(process, 4, port)
        with autoreorder.jax.install(effort="low") as installed:
            compiled = lowered.compile(steps.QUICK | {"xla_gpu_enable_command_buffer": ""})
        order = [line.split(" = ")[0] for line in compiled.as_text().splitlines() if " = " in line]
        workspaces = sorted(set(re.findall(r"s8\[(\d+)\]", compiled.as_text())))
        found.append(
            {
                "order": order,
                "workspaces": workspaces,
                "bytes": steps.total_bytes(compiled),
                "record": installed.records[-1],
            }
        )
        global_state.shutdown()
    return found


if __name__ == "__main__":
    print(json.dumps({"cpus": on_cpus, "gpus": on_gpus}[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])))
