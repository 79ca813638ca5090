"""A training step of Llama 3 in Flax and Optax: scanned layers, FSDP with optional tensor parallelism, and AdamW.

    autoreorder tune benchmarks/flax_llama.py:build --nodes 4 --vary remat=full,qkv,dots --vary batch=1,2,4 -o llama.csv

Needs the `compiler` and `flax` extras. Attention is unfused, or with `flash` a stand-in, because cuDNN's needs a
driver even to compile.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Array = Any


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int = 8
    vocabulary: int = 128256


SIZES = {"8b": Size(32, 4096, 14336, 32), "70b": Size(80, 8192, 28672, 64), "tiny": Size(4, 1024, 2048, 8, 8, 1024)}
# What the forward pass keeps for the backward pass, beside each layer's input.
_saved = jax.checkpoint_policies.save_only_these_names
_offloaded = partial(
    jax.checkpoint_policies.save_and_offload_only_these_names,
    names_which_can_be_saved=(),
    offload_src="device",
    offload_dst="pinned_host",
)
POLICIES = {
    "full": None,
    "out": _saved("out"),
    "only_qkv": _saved("qkv"),
    "qkv": _saved("qkv", "out"),
    "qkv_context": _saved("qkv", "out", "context"),
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "dots_context": _saved("qkv", "out", "mlp", "context"),
    "qkv_offloaded": _offloaded(names_which_can_be_offloaded=("qkv",)),
    "dots_offloaded": _offloaded(names_which_can_be_offloaded=("qkv", "out", "mlp")),
}  # and `none`, which is no checkpoint at all
# Stand-ins for flash attention, with what the cost model is to take them for. They compile, but cannot run.
FLASH_KINDS = {"flash_forward": "causal-attention", "flash_backward": "causal-attention-backward"}
_HEAD_WIDTH = 128


def build(
    devices: Sequence[Any],
    size: str = "8b",
    remat: str = "full",
    batch: int = 2,
    sequence: int = 2048,
    tp: int = 1,
    flash: bool = False,
) -> tuple[Any, int]:
    """The lowered step and its tokens. `batch` counts the sequences of each group of `tp` tensor-parallel GPUs."""
    mesh = Mesh(np.array(devices).reshape(-1, tp), ("fsdp", "tp"))
    model, shape = _Llama(SIZES[size], remat, mesh, flash), (batch * mesh.shape["fsdp"], sequence)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def create() -> tuple[Any, Any]:
        weights = model.init(jax.random.key(0), jnp.zeros(shape, jnp.int32))
        return weights, optimizer.init(weights)

    def loss(weights: Any, tokens: Array) -> Array:
        labels = jax.nn.one_hot(jnp.roll(tokens, -1, 1), SIZES[size].vocabulary)
        return optax.softmax_cross_entropy(model.apply(weights, tokens).astype(jnp.float32), labels).mean()

    def train_step(state: tuple[Any, Any], tokens: Array) -> tuple[tuple[Any, Any], Array]:
        weights, moments = state
        value, gradients = jax.value_and_grad(loss)(weights, tokens)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    boxed = jax.eval_shape(create)
    shardings = nn.get_sharding(boxed, mesh)
    step = jax.jit(
        train_step,
        in_shardings=(shardings, NamedSharding(mesh, P("fsdp"))),
        out_shardings=(shardings, NamedSharding(mesh, P())),
        donate_argnums=0,
    )
    is_boxed = nn.meta.is_axis_metadata
    state = jax.tree.map(lambda each: each.value if is_boxed(each) else each, boxed, is_leaf=is_boxed)
    return step.lower(state, jax.ShapeDtypeStruct(shape, jnp.int32)), shape[0] * shape[1]


class _Layer(nn.Module):  # type: ignore[misc]
    size: Size
    mesh: Mesh
    flash: bool

    @nn.compact  # type: ignore[untyped-decorator]
    def __call__(self, x: Array) -> tuple[Array, None]:
        size, mesh = self.size, self.mesh

        def heads(name: str, count: int) -> Array:
            projected = checkpoint_name(_dense(count * _HEAD_WIDTH, name, "fsdp", "tp")(normed), "qkv")
            return _pin(projected.reshape(*x.shape[:2], count, _HEAD_WIDTH), mesh, "fsdp", None, "tp")

        normed = _normalize(x, mesh)
        q, k, v = heads("q", size.heads), heads("k", size.kv_heads), heads("v", size.kv_heads)
        attend = (
            _flash(mesh) if self.flash else partial(jax.nn.dot_product_attention, is_causal=True, implementation="xla")
        )
        attended = attend(_rotate(q), _rotate(k), v)
        out = _dense(size.width, "o", "tp", "fsdp")(attended.reshape(*x.shape[:2], -1))
        x = x + checkpoint_name(_pin(out, mesh, "fsdp", "tp"), "out")
        normed = _normalize(x, mesh)
        gate, up = (checkpoint_name(_dense(size.hidden, name, "fsdp", "tp")(normed), "mlp") for name in ("gate", "up"))
        hidden = _pin(nn.silu(gate) * up, mesh, "fsdp", None, "tp")
        return x + _pin(_dense(size.width, "down", "tp", "fsdp")(hidden), mesh, "fsdp", "tp"), None


class _Llama(nn.Module):  # type: ignore[misc]
    size: Size
    remat: str
    mesh: Mesh
    flash: bool

    @nn.compact  # type: ignore[untyped-decorator]
    def __call__(self, tokens: Array) -> Array:
        size, mesh = self.size, self.mesh
        table = self.param("embed", _initializer("tp", "fsdp"), (size.vocabulary, size.width)).astype(jnp.bfloat16)
        x = _pin(jax.nn.one_hot(tokens, size.vocabulary, dtype=jnp.bfloat16) @ table, mesh, "fsdp", "tp")
        layers = nn.scan(
            _Layer if self.remat == "none" else nn.remat(_Layer, policy=POLICIES[self.remat], prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=size.layers,
            metadata_params={nn.PARTITION_NAME: None},
        )
        x, _ = layers(size, mesh, self.flash)(x)
        return _pin(_dense(size.vocabulary, "head", "fsdp", "tp")(_normalize(x, mesh)), mesh, "fsdp", None, "tp")


def _flash(mesh: Mesh) -> Any:
    def forward(*qkv: Array) -> tuple[Array, tuple[Array, ...]]:
        shapes = jax.ShapeDtypeStruct(qkv[0].shape, qkv[0].dtype), jax.ShapeDtypeStruct(qkv[0].shape[:3], jnp.float32)
        out, statistics = checkpoint_name(jax.ffi.ffi_call("flash_forward", shapes)(*qkv), "context")
        return out, (*qkv, out, statistics)

    def backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
        shapes = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in saved[:3])
        return tuple(jax.ffi.ffi_call("flash_backward", shapes)(*saved, cotangent))

    attention, heads = jax.custom_vjp(lambda *qkv: forward(*qkv)[0]), P("fsdp", None, "tp")
    attention.defvjp(forward, backward)
    return jax.shard_map(attention, mesh=mesh, in_specs=heads, out_specs=heads, check_vma=False)


def _pin(x: Array, mesh: Mesh, *axes: str | None) -> Array:
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*axes)))


def _initializer(*axes: str) -> Any:
    return nn.with_partitioning(nn.initializers.normal(0.02), axes)


def _dense(features: int, name: str, *axes: str) -> Any:
    return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, kernel_init=_initializer(*axes), name=name)


def _normalize(x: Array, mesh: Mesh) -> Array:
    return _pin(nn.RMSNorm(dtype=jnp.bfloat16)(x), mesh, "fsdp")


def _rotate(x: Array) -> Array:
    """Rotary position embedding."""
    half = _HEAD_WIDTH // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(jnp.bfloat16)
