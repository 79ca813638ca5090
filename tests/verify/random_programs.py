"""Runs seeded random JAX programs on two CPU devices under XLA's order, ours and a random legal one.

python -m tests.verify.random_programs 0 1000     # the first seed, and the one after the last

It prints its counts as JSON. A process of its own, because the device count is fixed when JAX starts.
"""

import json
import random
import sys
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from autoreorder import ReorderPass
from autoreorder.lowering.edges import Dependencies
from tests.compiler.cpu_orders import FEW_COPIES, hooked, random_order

MESH = Mesh(np.array(jax.devices()[:2]), ("d",))
SIZE, ARRAYS, STEPS = 4, 3, 4
UNOPTIMIZED_KERNELS = {"xla_backend_optimization_level": 0}  # they compile faster

SIMPLE = {
    "elementwise": lambda a, b: jnp.sin(a) + b,
    "dot": lambda a, b: a @ b.T / SIZE,
    "sort": lambda a, b: jnp.sort(a, axis=0) - b[0],
    "update": lambda a, b: jax.lax.dynamic_update_slice(a, b[:2], (jnp.argmax(b[0]), 0)),
    "scatter": lambda a, b: a.at[jnp.array([2, 0])].add(b[:2]),
    "psum": lambda a, b: jax.lax.psum(a, "d") / 2,
    "ppermute": lambda a, b: jax.lax.ppermute(a, "d", [(0, 1), (1, 0)]),
    "all_gather": lambda a, b: jax.lax.all_gather(a[:2], "d", tiled=True),
}
NESTED = ("scan", "cond", "remat")


def random_function(rng, steps, kinds, may_nest=True):
    """From some arrays to as many. Each step replaces one, and often updates it in place."""
    chosen = [random_step(rng, kinds, may_nest) for _ in range(steps)]

    def function(arrays):
        for step in chosen:
            arrays = step(tuple(arrays))
        return tuple(arrays)

    return function


def random_step(rng, kinds, may_nest):
    kind = rng.choice(NESTED if may_nest and rng.random() < 0.3 else list(SIMPLE))
    target, a, b = (rng.randrange(ARRAYS) for _ in range(3))
    kinds.add(kind)

    def replaced(arrays, value):
        return (*arrays[:target], value, *arrays[target + 1 :])

    if kind in SIMPLE:
        return lambda arrays: replaced(arrays, SIMPLE[kind](arrays[a], arrays[b]))
    if kind == "remat":
        loss = jax.checkpoint(lambda x, w: jnp.tanh(jnp.tanh(x @ w) @ w).sum())
        return lambda arrays: replaced(arrays, jax.grad(loss)(arrays[a], arrays[b]))
    first = random_function(rng, 3, kinds, may_nest=False)
    if kind == "cond":  # both devices take one branch, so it may hold collectives
        second = random_function(rng, 2, kinds, may_nest=False)
        return lambda arrays: jax.lax.cond(jax.lax.psum(arrays[a][0, 0], "d") > 0, first, second, arrays)

    def scanned(arrays):
        arrays, rows = jax.lax.scan(lambda carry, _: (first(carry), carry[a][0]), arrays, length=SIZE)
        return replaced(arrays, arrays[target] + rows)

    return scanned


def trial(seed):
    rng, kinds, found, seen = random.Random(seed), set(), Counter(), set()
    function = random_function(rng, STEPS, kinds)
    sharded = jax.shard_map(
        lambda *arrays: function(arrays), mesh=MESH, in_specs=P("d"), out_specs=P("d"), check_vma=False
    )
    values = np.random.default_rng(seed).standard_normal((ARRAYS, 2 * SIZE, SIZE), dtype=np.float32)

    def arguments():
        return [jax.device_put(each.copy(), NamedSharding(MESH, P("d"))) for each in values]

    donated = [number for number in range(ARRAYS) if rng.random() < 0.8]
    lowered = jax.jit(sharded, donate_argnums=donated).lower(*arguments())

    def bits():
        jax.clear_caches()
        return [np.asarray(each).tobytes() for each in lowered.compile(FEW_COPIES | UNOPTIMIZED_KERNELS)(*arguments())]

    def without_hazards(data):
        """Whether this program could have shown a missing rule."""
        with mock.patch.object(Dependencies, "hazards", return_value=()):
            try:
                for shuffle in range(4):
                    random_order(shuffle)(data)
            except AssertionError as fault:
                found["refused_without_hazards"] = int("hazard" in str(fault))
        return ours(data)

    expected, ours = bits(), ReorderPass(minimize="memory", effort="low", solver="local-search")
    for reorder in (without_hazards, random_order(seed)):
        with hooked(reorder, seen):
            is_wrong = bits() != expected
        found["wrong"] += is_wrong
        if is_wrong:
            print(f"seed {seed} gives other bits", file=sys.stderr)
    return {**found, "programs": 1, "distinct_orders": len(seen), **dict.fromkeys(kinds, 1)}


if __name__ == "__main__":
    total = Counter()
    for each in range(*map(int, sys.argv[1:])):
        total.update(trial(each))
    print(json.dumps(total, sort_keys=True))
