"""Runs programs on four CPU devices under many orders, and prints as JSON how each kind of order fared.

A process of its own, because the device count is fixed when JAX starts.
"""

import json
import random
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import jax.extend.xla as xla
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autoreorder.jax
from autoreorder import ReorderPass
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.lowering.edges import Dependencies
from autoreorder.model.construct import construct
from autoreorder.options import Options
from autoreorder.search.baseline import prepare
from autoreorder.search.verification import verified

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
MESH = Mesh(np.array(jax.devices()), ("d",))

FEW_COPIES = {"xla_cpu_copy_insertion_use_region_analysis": True}  # or else copies would leave no hazard


def in_place(x, w):
    """Both arguments are donated, and read by others before they are overwritten."""
    head, total = jnp.sort(x[:4]), (w @ x.T).sum(0)
    return jax.lax.dynamic_update_slice(x, jnp.cos(w[:4]), (0, 0)), w.at[jnp.array([1, 5])].add(2.0), head, total


def scanned(x, w):
    def step(carry, row):
        state, log, at = carry
        return (jnp.tanh(state @ w + row), log.at[at].set(state.sum(0)), at + 1), jnp.sort(log[at])

    (state, log, _), seen = jax.lax.scan(step, (x, w, 0), x)
    return state, log, seen


def sharded(x, w):
    @jax.shard_map(mesh=MESH, in_specs=P("d"), out_specs=P("d"), check_vma=False)
    def body(x, w):
        def layer(x, _):
            y = jnp.tanh(x @ jax.lax.all_gather(w, "d", tiled=True))
            return jax.lax.ppermute(y, "d", [(i, (i + 1) % 4) for i in range(4)]), jax.lax.psum(x.sum(0), "d")

        y, sums = jax.lax.scan(layer, x, length=4)
        return y, w - jax.lax.psum_scatter(x.T @ y, "d", tiled=True), sums

    return body(x, w)


def results(program):
    jax.clear_caches()
    values = np.random.default_rng(0).standard_normal((2, 16, 16), dtype=np.float32)
    sharding = NamedSharding(MESH, P("d") if program is sharded else P())
    arguments = [jax.device_put(each, sharding) for each in values]
    compiled = jax.jit(program, donate_argnums=(0, 1)).lower(*arguments).compile(FEW_COPIES)
    assert compiled.memory_analysis().alias_size_in_bytes > 0
    return [np.asarray(each).tobytes() for each in compiled(*arguments)]


def without_control_edges(data):
    """On a GPU, XLA leaves hazards with no edge. On the CPU it adds control edges, which would hide a missed one."""
    module = parse_proto(data)
    bare = {
        each.name: replace(each, instructions=tuple(i.edited(control_predecessors=()) for i in each.instructions))
        for each in opcodes.sequences(module)
    }
    return format_proto(replace(module, computations=module.computations | bare))


def random_order(seed, is_verified=True):
    def reorder(data):
        target = Options(for_pass=True).target
        baseline = prepare(parse_proto(data), target)
        lowered = baseline.lowered
        shuffled = random.Random(seed)
        orders = [construct(each, [shuffled.random() for _ in each.nodes]) for each in lowered.step]
        module, fault = verified(baseline.plain.in_orders(orders), baseline.source)
        assert not (fault and is_verified), fault
        return format_proto(module)

    return reorder


@contextmanager
def hooked(reorder, seen):
    def hook(data):
        data = without_control_edges(data)
        reordered = reorder(data) or data
        seen.add(tuple(tuple(each.by_name) for each in opcodes.sequences(parse_proto(reordered))))
        return reordered

    where = {"name": "test", "stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cpu"}
    xla.register_hlo_module_transformation(hook, **where)
    try:
        yield
    finally:
        xla.clear_hlo_module_transformation(**where)


def trial(program, seeds):
    expected, found, seen = results(program), Counter(), set()
    with autoreorder.jax.install(minimize="memory", effort="low"):
        found["ours_wrong"] = results(program) != expected
    with hooked(ReorderPass(minimize="memory", effort="low"), seen):
        found["ours_wrong"] += results(program) != expected
    for seed in range(seeds):
        with hooked(random_order(seed), seen):
            found["random_wrong"] += results(program) != expected
    for seed in range(seeds if program is not sharded else 0):
        with (
            hooked(random_order(seed, is_verified=False), set()),
            mock.patch.object(Dependencies, "hazards", return_value=()),
        ):
            found["wrong_without_hazards"] += results(program) != expected
    return {**found, "distinct_orders": len(seen)}


if __name__ == "__main__":
    print(json.dumps({each.__name__: trial(each, int(sys.argv[1])) for each in (in_place, scanned, sharded)}))
