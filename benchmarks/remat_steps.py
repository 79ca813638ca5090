"""Steps that one line of `jax.checkpoint`, or its removal, makes much faster or makes fit.

Each takes the GPUs and what to wrap its layer in, and gives the lowered step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

Array = Any
Wrap = Callable[[Any], Any]
WRAPS: dict[str, Wrap] = {
    "none": lambda layer: layer,
    "dots": partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "full": jax.checkpoint,
}


def _mesh(gpus: Sequence[Any]) -> Any:
    return jax.sharding.Mesh(np.array(gpus), ("d",))


def _array(gpus: Sequence[Any], *shape: int, dtype: Any = jnp.bfloat16, spec: Any = None) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(_mesh(gpus), spec or P()))


def _energy(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).mean()


def _descent(loss: Any) -> Any:
    return lambda weights, *data: jax.tree.map(lambda w, g: w - g / 64, weights, jax.grad(loss)(weights, *data))


def _scanned(layer: Any) -> Any:
    return _descent(lambda weights, x: _energy(lax.scan(lambda h, w: (layer(h, w), None), x, weights)[0]))


def _simulated(advance: Any, wrap: Wrap, length: int) -> Any:
    def loss(w: Any, u: Array) -> Array:
        return _energy(lax.scan(wrap(lambda u, _: (advance(u, w), None)), u, length=length)[0])

    return jax.jit(jax.grad(loss))


def _laplace(u: Array, *axes: int) -> Array:
    return sum(jnp.roll(u, shift, axis) for axis in axes for shift in (1, -1)) - 4 * u


def gated(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """Most of the GPU is empty under a full checkpoint."""
    step = _scanned(wrap(lambda h, w: h + (jax.nn.silu(h @ w[0]) * (h @ w[1])) @ w[2]))
    up, down = _array(gpus[:1], 32, 4096, 14336), _array(gpus[:1], 32, 14336, 4096)
    return jax.jit(step, donate_argnums=0).lower((up, up, down), _array(gpus[:1], 16384, 4096))


def wave(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """Several cheap residuals in each iteration."""
    step = _simulated(lambda u, speed: u + jnp.tanh(speed * _laplace(u, 0, 1)) * jnp.exp(-u * u) / 8, wrap, 600)
    return step.lower(*[_array(gpus[:1], 4096, 4096, dtype=jnp.float32)] * 2)


def closure(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """Diffusion with a small network at each point of the grid."""
    step = _simulated(lambda u, w: u + 0.01 * (0.1 * _laplace(u, 1, 2) + jnp.tanh(u @ w[0] + w[1]) @ w[2]), wrap, 150)
    array = partial(_array, gpus[:1], dtype=jnp.float32)
    return step.lower((array(4, 64), array(64), array(64, 4)), array(4, 512, 512, 4))


def long(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """Its carries alone overfill the GPU."""
    step = _simulated(lambda u, w: u + jnp.tanh(u @ w[0]) @ w[1] / 64, wrap, 3000)
    return step.lower((_array(gpus[:1], 4096, 8192), _array(gpus[:1], 8192, 4096)), _array(gpus[:1], 4096, 4096))


def ragged(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """Unrolled dropless experts, which XLA:GPU expands to a dense row for each expert."""
    layer = wrap(lambda h, w, sizes: h + lax.ragged_dot(jax.nn.silu(lax.ragged_dot(h, w[0], sizes)), w[1], sizes))

    def loss(weights: Any, x: Array, sizes: Array) -> Array:
        for each in weights:
            x = layer(x, each, sizes)
        return _energy(x)

    array = partial(_array, gpus[:1])
    arguments = [(array(32, 2048, 1024), array(32, 1024, 2048))] * 4, array(131072, 2048), array(32, dtype=jnp.int32)
    return jax.jit(_descent(loss), donate_argnums=0).lower(*arguments)


def regather(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """FSDP by `shard_map`, where autodiff stacks the gathered weights."""

    def layer(x: Array, shards: Any) -> Array:
        up, down = (lax.all_gather(w, "d", tiled=True) for w in shards)
        return x + jax.nn.relu(x @ up) @ down

    rows, step = P(None, "d"), _scanned(wrap(layer))
    step = jax.shard_map(step, mesh=_mesh(gpus), in_specs=(rows, P("d")), out_specs=rows, check_vma=False)
    weights = _array(gpus, 96, 8192, 32768, spec=rows), _array(gpus, 96, 32768, 8192, spec=rows)
    return jax.jit(step, donate_argnums=0).lower(weights, _array(gpus, 8 * 2048, 8192, spec=P("d")))


def pipeline(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """GPipe. A stage's layers are always checkpointed, and `wrap` is for the tick."""
    layer = jax.checkpoint(lambda h, w: (h + jax.nn.relu(h @ w[0]) @ w[1], None))

    def loss(weights: Any, x: Array) -> Array:
        def tick(carry: Any, _: None) -> Any:
            h = lax.scan(layer, jnp.where(lax.axis_index("d") == 0, x, carry[0]), weights)[0]
            passed = lax.ppermute(h, "d", [(stage, (stage + 1) % 8) for stage in range(8)])
            return (passed, carry[1] + h.astype(jnp.float32).mean()), None

        return lax.scan(wrap(tick), (x, 0.0), length=71)[0][1]

    step = jax.shard_map(_descent(loss), mesh=_mesh(gpus), in_specs=P("d"), out_specs=P("d"), check_vma=False)
    array = partial(_array, gpus, spec=P("d"))
    return jax.jit(step, donate_argnums=0).lower((array(48, 8192, 28672), array(48, 28672, 8192)), array(98304, 8192))


def unrolled(gpus: Sequence[Any], wrap: Wrap) -> Any:
    """Six layers of Llama 8B's shapes, with FSDP and unfused attention."""

    def pinned(x: Array) -> Array:
        return lax.with_sharding_constraint(x, jax.NamedSharding(_mesh(gpus), P("d")))

    def normed(x: Array) -> Array:
        return pinned((x * lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True))).astype(x.dtype))

    def layer(x: Array, w: Any) -> Array:
        q, k, v = (pinned(normed(x) @ each).reshape(*x.shape[:2], -1, 128) for each in w[:3])
        x += pinned(jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="xla").reshape(x.shape) @ w[3])
        return x + pinned(pinned(jax.nn.silu(normed(x) @ w[4]) * (normed(x) @ w[5])) @ w[6])

    def loss(weights: Any, x: Array) -> Array:
        for each in weights:
            x = wrap(layer)(x, each)
        return _energy(x)

    shapes = (4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), (4096, 14336), (4096, 14336), (14336, 4096)
    array = partial(_array, gpus, spec=P("d"))
    return jax.jit(_descent(loss), donate_argnums=0).lower(
        [[array(*each) for each in shapes]] * 6, array(256, 2048, 4096)
    )


class Case(NamedTuple):
    build: Callable[[Sequence[Any], Wrap], Any]
    as_written: str
    by_hand: str


CASES = {
    "gated": Case(gated, "full", "dots"),
    "wave": Case(wave, "none", "full"),
    "ragged": Case(ragged, "none", "full"),
    "regather": Case(regather, "none", "dots"),
    "long": Case(long, "full", "full"),
    "pipeline": Case(pipeline, "none", "full"),
    "closure": Case(closure, "none", "full"),
    "unrolled": Case(unrolled, "none", "full"),
}
