"""Three training steps whose activations fill a GPU: scanned, unrolled and nested. They need only JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Array = Any
_LAYERS, _MICROBATCHES = 8, 2


def _layer(x: Array, shards: Sequence[Array]) -> Array:
    up, down = (jax.lax.all_gather(each, "data", tiled=True) for each in shards)
    normal = x * jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-6).astype(x.dtype)
    return x + jax.nn.gelu(normal @ up) @ down


def _loss(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).mean()


def scanned(weights: Array, x: Array) -> Array:
    layer = jax.checkpoint(_layer, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    return _loss(jax.lax.scan(lambda x, shards: (layer(x, shards), None), x, weights)[0])


def unrolled(weights: Array, x: Array) -> Array:
    for shards in zip(*weights, strict=True):
        x = _layer(x, shards)
    return _loss(x)


def nested(weights: Array, x: Array) -> Array:
    """The gradient is taken around the loop over microbatches, so its stacks have two levels."""
    microbatches = x.reshape(_MICROBATCHES, -1, x.shape[-1])
    return jax.lax.scan(lambda total, each: (total + scanned(weights, each), None), 0.0, microbatches)[0]


MODELS = {"scanned": scanned, "unrolled": unrolled, "nested": nested}


class Step:
    """With weights sharded over the devices, and `tokens` on each."""

    def __init__(self, loss: Callable[[Array, Array], Array], devices: Sequence[Any], width: int, tokens: int) -> None:
        self._loss, self._mesh = loss, Mesh(np.array(devices), ("data",))
        self._shapes = [(_LAYERS, width, 4 * width), (_LAYERS, 4 * width, width), (tokens * len(devices), width)]
        self._specs = [P(None, "data"), P(None, "data")], P("data")
        self._shardings = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), self._specs)

    def lower(self) -> Any:
        """Anew each time, so that no cache of JAX's answers for the compile."""

        def step(weights: Array, x: Array) -> Array:
            loss, gradients = jax.value_and_grad(self._loss)(weights, x)
            return gradients, jax.lax.pmean(loss, "data")

        results = self._specs[0], P()
        sharded = jax.shard_map(step, mesh=self._mesh, in_specs=self._specs, out_specs=results, check_vma=False)
        shapes = jax.eval_shape(self._random)
        return jax.jit(sharded, in_shardings=self._shardings, donate_argnums=0).lower(*shapes)

    def arguments(self) -> Any:
        """The same each time, as a step consumes them."""
        return jax.block_until_ready(self._maker())

    @cached_property
    def _maker(self) -> Any:
        return jax.jit(self._random, out_shardings=self._shardings).lower().compile()

    def _random(self) -> tuple[list[Array], Array]:
        keys = jax.random.split(jax.random.key(0), len(self._shapes))
        *weights, x = (jax.random.normal(*each, jnp.bfloat16) for each in zip(keys, self._shapes, strict=True))
        return [each * each.shape[1] ** -0.5 for each in weights], x
