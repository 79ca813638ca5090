"""A scanned step for absent GPUs, and a stand-in for what only real ones can tell."""

import jax
import jax.numpy as jnp

import autoreorder.jax

NO_GPU = {"xla_gpu_autotune_level": 0}  # all else is XLA's default
QUICK = NO_GPU | {"xla_gpu_enable_triton_gemm": False}  # as in MaxText; it compiles in a third of the time
GB = 10**9
LAYERS, WIDTH, TOKENS = 8, 4096, 131072


def gpus(cluster="dgx-h100", count=1, **named):
    return autoreorder.jax.mock_devices(cluster, 1, **named)[:count]


def scanned(devices):
    """Its arguments take 1.6 GB on one GPU, and XLA's order 13.5 GB of temporaries, of which the carries are 8.6."""
    mesh = jax.sharding.Mesh(devices, ["d"])

    def array(shape, *axes):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    @jax.checkpoint
    def layer(x, w):
        return jax.lax.with_sharding_constraint(
            x + jnp.tanh(x @ w[0]) @ w[1], jax.NamedSharding(mesh, jax.P("d"))
        ), None

    def step(weights, x):
        grads = jax.grad(lambda w: jax.lax.scan(layer, x, w)[0].astype(jnp.float32).mean())(weights)
        return jax.tree.map(jnp.subtract, weights, grads)

    weights = [array((LAYERS, WIDTH, WIDTH), None, "d")] * 2
    return jax.jit(step, donate_argnums=0).lower(weights, array((len(devices) * TOKENS, WIDTH), "d"))


def total_bytes(compiled):
    memory = compiled.memory_analysis()
    return (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
    )


def pretend_present(patch, pool_bytes, in_use=0, link=None):
    """The absent GPUs answer as XLA's real ones do (`GetAllocatorStats`), on a node with 256 GiB for each.

    Returns a list that grows with each measurement of the host link.
    """
    from autoreorder.job import devices, host_link, node

    device, measured = gpus()[0], []
    patch(type(device), "memory_stats", lambda _: {"bytes_limit": pool_bytes, "bytes_in_use": in_use})
    patch(type(device.client), "local_devices", lambda client: client.devices())
    patch(devices, "is_present", lambda _: True)
    patch(node, "ram_for_each_gpu", lambda *_: 256 << 30)
    rates = {"to_gpu_rate": link, "to_host_rate": link, "duplex_share": 0.5}
    patch(host_link, "measure", lambda _: measured.append(rates) or rates)
    return measured
