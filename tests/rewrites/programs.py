"""Small training steps, and the script that saves them as the hook of the real GPU compiler sees them.

python -m tests.rewrites.programs [NAME ...]
"""

import lzma
import sys
from pathlib import Path

MODULES = Path(__file__).parent / "modules"
LAYERS, TOKENS, WIDTH = 6, 4096, 64  # a slice has 1 MiB
DOUBLE_BUFFERED = {"xla_gpu_enable_while_loop_double_buffering": True}


def hook_bytes(name):
    return lzma.decompress((MODULES / f"{name}.hook.pb.xz").read_bytes())


def layer(x, weights):
    import jax.numpy as jnp

    return x + jnp.tanh(x @ weights[0]) @ weights[1], None


def scanned_loss(weights, x, remat=True):
    import jax

    return (jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, weights)[0] ** 2).sum()


def _arrays(devices, *shapes, axes=None):
    import jax

    mesh = jax.sharding.Mesh(devices, ("data",))
    shardings = [jax.NamedSharding(mesh, jax.P(*each)) for each in axes or [()] * len(shapes)]
    return [jax.ShapeDtypeStruct(shape, "float32", sharding=s) for shape, s in zip(shapes, shardings, strict=True)]


def rolled(devices, remat=True):
    """One stack, of each layer's input, which an async copy writes."""
    import jax

    *weights, x = _arrays(devices[:1], (LAYERS, WIDTH, 2 * WIDTH), (LAYERS, 2 * WIDTH, WIDTH), (TOKENS, WIDTH))
    return jax.jit(jax.grad(lambda w, x: scanned_loss(w, x, remat))), (weights, x), {}


def double_buffered(devices):
    """Several stacks, which kernels write."""
    step, arguments, _ = rolled(devices, remat=False)
    return step, arguments, DOUBLE_BUFFERED


def accumulated(devices):
    """The scans are inside a loop over three microbatches."""
    import jax

    def step(weights, batches):
        def add(total, x):
            return jax.tree.map(jax.numpy.add, total, jax.grad(scanned_loss)(weights, x)), None

        return jax.lax.scan(add, jax.tree.map(jax.numpy.zeros_like, weights), batches)[0]

    *weights, x = _arrays(devices[:1], (LAYERS, WIDTH, 2 * WIDTH), (LAYERS, 2 * WIDTH, WIDTH), (3, TOKENS, WIDTH))
    return jax.jit(step), (weights, x), {}


def normalized(devices):
    """The loops slice weights that were computed whole, and the stacked gradients are then read whole."""
    import jax

    def step(weights, x):
        gradients = jax.grad(scanned_loss)([2 * each for each in weights], x)
        return [each / sum((other**2).sum() for other in gradients) for each in gradients]

    width = 256  # a stack of weights has 3 MiB
    *weights, x = _arrays(devices[:1], (LAYERS, width, 2 * width), (LAYERS, 2 * width, width), (WIDTH, width))
    return jax.jit(step), (weights, x), {}


def by_hand(devices):
    """One buffer is filled with `.at[i].set`, and another is added to, in two loops."""
    import jax
    import jax.numpy as jnp

    def step(weights, x):
        def fill(i, state):
            y = jnp.tanh(state[0] @ weights[i])
            return y, state[1].at[i].set(y), state[2].at[LAYERS - 1 - i].add(2 * y)

        def add(i, state):
            return jnp.sin(state[0] @ weights[i]), state[1].at[i].add(state[0])

        shape = LAYERS, TOKENS, WIDTH
        y, kept, summed = jax.lax.fori_loop(0, LAYERS, fill, (x, jnp.zeros(shape), jnp.ones(shape)))
        y, summed = jax.lax.fori_loop(0, LAYERS, add, (y, summed))
        return [jax.lax.fori_loop(0, LAYERS, lambda i, y: jnp.tanh(y + kept[LAYERS - 1 - i] * summed[i]), y)]

    return jax.jit(step), _arrays(devices[:1], (LAYERS, WIDTH, WIDTH), (TOKENS, WIDTH)), {}


def nested(devices):
    """A scan inside another reads an earlier scan's stack and updates a buffer, and the outer one keeps a sum."""
    import jax
    import jax.numpy as jnp

    def step(weights, x):
        y, saved = jax.lax.scan(lambda y, w: (jnp.tanh(y @ w), jnp.sin(y @ w)), x, weights)

        def inner(i, state):
            y = jnp.tanh(state[0] @ weights[i] + saved[i] + state[1][i])
            return y, state[1].at[i].set(y)

        def outer(state, _):
            y, buffer = jax.lax.fori_loop(0, LAYERS, inner, state[:2])
            return (y, buffer, state[2] / 2 + jnp.stack([y, y * y])), None

        first = y, jnp.cos(x) * jnp.arange(LAYERS)[:, None, None], jnp.stack([x, -x])
        y, buffer, total = jax.lax.scan(outer, first, length=3)[0]
        return [y + buffer.sum(0) + total.sum(0)]

    return jax.jit(step), _arrays(devices[:1], (LAYERS, WIDTH, WIDTH), (TOKENS, WIDTH)), {}


def sharded(devices):
    """Two unrolled layers on two GPUs, whose all-gathers and reduce-scatters XLA combines."""
    import jax

    def loss(weights, x):
        gathered = [jax.lax.all_gather(each, "data", tiled=True) for each in weights]
        return (layer(layer(x, gathered[:2])[0], gathered[2:])[0] ** 2).sum()

    width = 512  # a weight has 1 MiB
    shapes = [(width, width)] * 4
    *weights, x = _arrays(devices[:2], *shapes, (2 * width, width), axes=[("data",)] * 5)
    step = jax.shard_map(jax.grad(loss), mesh=x.sharding.mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    thresholds = {f"xla_gpu_{kind}_combine_threshold_bytes": 1 << 30 for kind in ("all_gather", "reduce_scatter")}
    return jax.jit(step), (weights, x), thresholds


def compile_with(transform, step, arguments, flags):
    """`transform` stands in the post-scheduler hook, from bytes to bytes or None."""
    from jax._src.lib import _jax, _xla

    from benchmarks.workloads import Workload
    from benchmarks.xla_gpu import compile_workload

    place = _jax.get_pjrt_plugin("cuda"), "test", 1
    _xla.register_xla_transform_c_api(*place, transform)
    try:
        return compile_workload(Workload(step, arguments), flags)
    finally:
        _xla.clear_xla_transform_c_api(*place)


def main(*names):
    import jax

    from benchmarks.xla_gpu import absent_gpus

    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # keeps local paths out
    for name in names or ("rolled", "double_buffered", "accumulated", "normalized", "sharded"):
        seen = []
        compile_with(seen.append, *globals()[name](absent_gpus(1)))
        suffix = "_jax0.12" if jax.__version_info__ >= (0, 12) else ""
        (MODULES / f"{name}{suffix}.hook.pb.xz").write_bytes(lzma.compress(seen[-1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
