"""Seeded random training and inference steps: a few sharded layers, with loops, branches and rematerialization."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Array = Any
Layer = Callable[[Array, Array], Array]

WIDTHS = (512, 1024, 2048, 4096)


def random_step(seed: int, devices: Sequence[Any]) -> Any:
    """A lowered function. Its arrays are large, so that overlap pays, but it has few instructions."""
    rng, count = random.Random(seed), len(devices)
    mesh = Mesh(np.array(devices), ("d",))
    first = width = rng.choice(WIDTHS)
    layers, shapes = [], []
    for _ in range(rng.randint(2, 4)):
        kind = rng.choice(("plain", "plain", "plain", "scan", "checkpoint", "cond"))
        after = width if kind == "scan" else rng.choice(WIDTHS)
        layers.append(_wrapped(kind, _layer(rng, count)))
        shapes.append((rng.randint(2, 3), width, after) if kind == "scan" else (width, after))
        width = after
    goal, donates = rng.choice(("last", "all", "gradients", "update", "update")), rng.random() < 0.6

    def forward(weights: list[Array], x: Array) -> list[Array]:
        seen = [x]
        for layer, weight in zip(layers, weights, strict=True):
            seen.append(layer(seen[-1], weight))
        return seen[1:]

    def step(weights: list[Array], x: Array) -> Any:
        if goal in ("last", "all"):
            return forward(weights, x)[-1 if goal == "last" else 0 :]
        gradients = jax.grad(lambda each: (forward(each, x)[-1].astype(jnp.float32) ** 2).sum())(weights)
        return gradients if goal == "gradients" else [w - g / 64 for w, g in zip(weights, gradients, strict=True)]

    rows, specs = PartitionSpec("d"), [PartitionSpec(*[None] * (len(shape) - 2), "d") for shape in shapes]
    results = rows if goal in ("last", "all") else specs
    sharded = jax.shard_map(step, mesh=mesh, in_specs=(specs, rows), out_specs=results, check_vma=False)

    def array(shape: tuple[int, ...], spec: Any) -> Array:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))

    arguments = list(map(array, shapes, specs)), array((count * rng.choice((1024, 4096, 16384)), first), rows)
    return jax.jit(sharded, donate_argnums=(0,) if donates and goal == "update" else ()).lower(*arguments)


def _layer(rng: random.Random, count: int) -> Layer:
    ring = [(device, (device + 1) % count) for device in range(count)]
    mix: Callable[[Array], Array] = rng.choice((
        lambda y: y,
        lambda y: y,
        lambda y: lax.psum(y, "d"),
        lambda y: y + lax.ppermute(y, "d", ring),
        lambda y: lax.all_to_all(y, "d", 0, 0, tiled=True),
        lambda y: y * lax.pmean(y.mean(0), "d"),
    ))  # fmt: skip
    activate: Callable[[Array], Array] = rng.choice(
        (jnp.tanh, jax.nn.relu, jax.nn.softmax, lambda y: y - y.mean(-1, keepdims=True))
    )
    return lambda x, weight: activate(mix(x @ lax.all_gather(weight, "d", tiled=True)))


def _wrapped(kind: str, layer: Layer) -> Layer:
    if kind == "scan":
        return lambda x, weights: lax.scan(lambda y, weight: (layer(y, weight), None), x, weights)[0]
    if kind == "cond":
        return lambda x, weight: lax.cond(x[0, 0] > 0, layer, lambda y, w: -layer(y * y, w), x, weight)
    return jax.checkpoint(layer) if kind == "checkpoint" else layer
