"""JAX training steps, one for each kind of parallelism. A builder takes the devices, and sizes that have defaults."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Array = Any
Devices = Sequence[Any]
Layers = list[list[Array]]

_HEAD_WIDTH = 128
_TENSOR_PARALLEL = 8  # the GPUs of one node


class Workload(NamedTuple):
    step: Any  # jitted: (weights, momentum, *batches) -> (weights, momentum, loss), donating the first two
    arguments: tuple[Any, ...]  # shapes with shardings, and no data

    def lower(self) -> Any:
        """It lets `autoreorder tune benchmarks/workloads.py:fsdp_tp` take a builder as it is."""
        return self.step.lower(*self.arguments)


def fsdp_tp(devices: Devices, layers: int = 8, width: int = 6144, batch: int = 8, sequence: int = 1024) -> Workload:
    """Weights sharded across nodes, tensor and sequence parallel inside one, in two independent microbatches."""
    mesh = Mesh(np.array(devices).reshape(-1, min(_TENSOR_PARALLEL, len(devices))), ("fsdp", "tensor"))
    layouts = [P("fsdp", "tensor"), P("tensor", "fsdp")] * 2
    layer = [_array(mesh, shape, layout) for shape, layout in zip(_layer_shapes(width), layouts, strict=True)]

    def pin(x: Array, *axes: str | None) -> Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*axes)))

    def block(x: Array, inward: Array, activation: Callable[[Array], Array], outward: Array) -> Array:
        hidden = pin(pin(_normalize(x), "fsdp") @ inward, "fsdp", None, "tensor")
        return x + pin(activation(hidden) @ outward, "fsdp", "tensor")

    def loss(weights: Layers, *microbatches: Array) -> Array:
        gathered = [
            [pin(qkv, None, "tensor"), pin(out, "tensor"), pin(up, None, "tensor"), pin(down, "tensor")]
            for qkv, out, up, down in weights
        ]
        total = 0
        for x in microbatches:
            for qkv, out, up, down in gathered:
                x = block(block(x, qkv, _attend, out), up, jax.nn.gelu, down)
            total += _mean_square(x)
        return total

    tokens = _array(mesh, (batch * mesh.shape["fsdp"], sequence, width), P("fsdp", "tensor"))
    return _training_step(loss, [layer] * layers, tokens, tokens)


def data_parallel(
    devices: Devices, layers: int = 12, width: int = 2048, batch: int = 4, sequence: int = 1024
) -> Workload:
    """Replicated weights, whose gradients are all-reduced in buckets."""
    mesh = Mesh(np.array(devices), ("data",))
    layer = [_array(mesh, shape, P()) for shape in _layer_shapes(width)]

    def loss(weights: Layers, x: Array) -> Array:
        for qkv, out, up, down in weights:
            x = x + _attend(_normalize(x) @ qkv) @ out
            x = x + _feed_forward(x, up, down)
        return _mean_square(x)

    return _training_step(loss, [layer] * layers, _array(mesh, (batch * len(devices), sequence, width), P("data")))


def moe(devices: Devices, layers: int = 4, width: int = 4096, batch: int = 8, sequence: int = 1024) -> Workload:
    """One expert a GPU and tokens exchanged by all-to-all, in two independent microbatches."""
    experts, hidden = len(devices), width * 7 // 2
    mesh = Mesh(np.array(devices), ("expert",))
    shapes = [*_layer_shapes(width)[:2], (experts * width, hidden), (experts * hidden, width)]
    gather = functools.partial(jax.lax.all_gather, axis_name="expert", tiled=True)

    def exchange(x: Array) -> Array:
        return jax.lax.all_to_all(x.reshape(experts, -1, width), "expert", 0, 0).reshape(x.shape)

    def loss(weights: Layers, *microbatches: Array) -> Array:
        gathered = [[gather(qkv), gather(out), up, down] for qkv, out, up, down in weights]
        total = 0
        for x in microbatches:
            for qkv, out, up, down in gathered:
                x = x + _attend(_normalize(x) @ qkv) @ out
                x = x + exchange(jax.nn.gelu(exchange(_normalize(x)) @ up) @ down)
            total += _mean_square(x)
        return jax.lax.pmean(total, "expert")

    layer = [_array(mesh, shape, P("expert")) for shape in shapes]
    tokens = _array(mesh, (batch * experts, sequence, width), P("expert"))
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=P("expert"), out_specs=P())
    return _training_step(sharded, [layer] * layers, tokens, tokens)


def pipeline(
    devices: Devices, layers: int = 2, width: int = 4096, tokens: int = 8192, stages: int = 4, microbatches: int = 4
) -> Workload:
    """Activations passed from stage to stage by collective-permute in a loop; weights sharded inside a stage."""
    mesh = Mesh(np.array(devices).reshape(stages, -1), ("stage", "fsdp"))
    both = ("stage", "fsdp")
    ring = [(stage, (stage + 1) % stages) for stage in range(stages)]
    gather = functools.partial(jax.lax.all_gather, axis_name="fsdp", tiled=True)

    def loss(weights: Layers, inputs: Array) -> Array:
        def tick(carry: tuple[Array, Array], fresh: Array) -> tuple[tuple[Array, Array], Array]:
            arrived, leaving = carry
            x = jnp.where(jax.lax.axis_index("stage") == 0, fresh, arrived)
            for up, down in jax.tree.map(gather, weights):
                x = x + _feed_forward(x, up, down)
            return (jax.lax.ppermute(leaving, "stage", ring), x), _mean_square(x)

        _, losses = jax.lax.scan(jax.checkpoint(tick), (inputs[0], inputs[0]), inputs)
        return jax.lax.pmean(losses.sum(), both)

    layer = [_array(mesh, (stages * rows, columns), P(both)) for rows, columns in _layer_shapes(width)[2:]]
    inputs = _array(mesh, (microbatches + 2 * stages, tokens * mesh.shape["fsdp"], width), P(None, "fsdp"))
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=(P(both), P(None, "fsdp")), out_specs=P(), check_vma=False)
    return _training_step(sharded, [layer] * layers, inputs)


def offload(devices: Devices, layers: int = 12, width: int = 4096, tokens: int = 8192) -> Workload:
    """Activations parked in host memory. It uses one GPU, so one GPU is enough to time a schedule."""
    mesh = Mesh(np.array(devices[:1]), ("one",))
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input", "mixed"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def loss(weights: Layers, x: Array) -> Array:
        for mix, up, down in weights:
            x = checkpoint_name(x, "input")
            x = checkpoint_name(x + jnp.tanh(_normalize(x) @ mix), "mixed")
            x = x + _feed_forward(x, up, down)
        return _mean_square(x)

    layer = [_array(mesh, shape, P()) for shape in _layer_shapes(width)[1:]]
    return _training_step(jax.checkpoint(loss, policy=policy), [layer] * layers, _array(mesh, (tokens, width), P()))


WORKLOADS: dict[str, Callable[..., Workload]] = {
    build.__name__: build for build in (fsdp_tp, data_parallel, moe, pipeline, offload)
}


def _training_step(loss: Callable[..., Array], weights: Layers, *batches: Array) -> Workload:
    """Gradient descent with momentum."""

    def step(weights: Layers, momentum: Layers, *batches: Array) -> tuple[Layers, Layers, Array]:
        value, gradients = jax.value_and_grad(loss)(weights, *batches)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g.astype(jnp.float32), momentum, gradients)
        return jax.tree.map(lambda w, m: (w - 1e-3 * m).astype(w.dtype), weights, momentum), momentum, value

    momentum = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, jnp.float32, sharding=w.sharding), weights)
    shardings = jax.tree.map(lambda w: w.sharding, weights)
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=(shardings, shardings, None))
    return Workload(jitted, (weights, momentum, *batches))


def _array(mesh: Mesh, shape: tuple[int, ...], layout: P) -> Array:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, layout))


def _layer_shapes(width: int) -> list[tuple[int, int]]:
    """Attention's two projections, then the feed-forward block's."""
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]


def _normalize(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(jnp.bfloat16)


def _attend(qkv: Array) -> Array:
    batch, sequence, _ = qkv.shape
    queries, keys, values = jnp.unstack(qkv.reshape(batch, sequence, -1, 3, _HEAD_WIDTH), axis=3)
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys).astype(jnp.float32) / _HEAD_WIDTH**0.5
    attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(jnp.bfloat16), values)
    return attended.reshape(batch, sequence, -1)


def _feed_forward(x: Array, up: Array, down: Array) -> Array:
    return jax.nn.gelu(_normalize(x) @ up) @ down


def _mean_square(x: Array) -> Array:
    return (x.astype(jnp.float32) ** 2).mean()
