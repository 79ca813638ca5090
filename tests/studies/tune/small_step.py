"""A step that compiles in a second: two sharded weights, each gathered for a GEMM."""

import os
import signal


def build(devices, rows=1024, fault="none"):
    if fault == "raises":
        raise ValueError("no such policy")
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGABRT)

    import jax
    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(devices, ("fsdp",))
    sharded, whole = NamedSharding(mesh, PartitionSpec("fsdp")), NamedSharding(mesh, PartitionSpec())

    def step(x, weights):
        for each in weights:
            x = x @ jax.lax.with_sharding_constraint(each, whole)
        return x

    x = jax.ShapeDtypeStruct((rows * len(devices), 2048), jnp.bfloat16, sharding=sharded)
    weight = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16, sharding=sharded)
    return jax.jit(step, out_shardings=sharded).lower(x, [weight] * 3), x.shape[0]
