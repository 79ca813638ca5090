"""Small loops whose collectives can cross the back edge, and the script that saves them as the GPU's hook sees them.

python -m tests.rewrites.looped           # saves them
python -m tests.rewrites.looped compile   # compiles large ones with the pass, and prints what came of it
"""

import json
import lzma
import re
import sys

from tests.rewrites import programs

LAYERS, TOKENS, WIDTH = 5, 64, 32
# At level O1, XLA would unroll the loops, and move some of their collectives itself.
UNPIPELINED = {"optimization_level": "O0", "xla_disable_hlo_passes": "collective-pipeliner-forward"}


def _sharded(step, devices, layers, tokens, width, out_axes):
    import jax

    axes = [(None, "data"), ("data",)]
    weights, x = programs._arrays(devices, (layers, width, width), (len(devices) * tokens, width), axes=axes)
    specs = tuple(jax.P(*each) for each in axes)
    mapped = jax.shard_map(step, mesh=x.sharding.mesh, in_specs=specs, out_specs=jax.P(*out_axes), check_vma=False)
    return jax.jit(mapped), (weights, x)


def _layer(x, shard):
    import jax

    return jax.numpy.tanh(x @ jax.lax.all_gather(shard, "data", tiled=True)), None


def gathering(devices, layers=LAYERS, tokens=TOKENS, width=WIDTH):
    """Each layer waits for its own weights."""
    import jax

    return _sharded(lambda w, x: jax.lax.scan(_layer, x, w)[0], devices, layers, tokens, width, ("data",))


def stacking(devices, layers=LAYERS, tokens=TOKENS, width=WIDTH):
    """The backward loop gathers again, and writes each layer's scattered gradient into a stack."""
    import jax

    gradient = jax.grad(lambda w, x: (jax.lax.scan(jax.checkpoint(_layer), x, w)[0] ** 2).sum())
    return _sharded(gradient, devices, layers, tokens, width, (None, "data"))


def accumulating(devices, layers=LAYERS, tokens=TOKENS, width=WIDTH):
    """Each trip ends with a sum over the GPUs, which is scaled and added up."""
    import jax

    def step(weights, x):
        def trip(carry, i):
            x, scattered = carry
            x = jax.numpy.sin(x + i)
            part = jax.lax.psum_scatter(x.T @ x, "data", tiled=True)
            return (x, 0.9 * scattered + part / (i + 1)), None

        return jax.lax.scan(trip, (x, weights[0]), jax.numpy.arange(len(weights)))[0][1]

    return _sharded(step, devices, layers, tokens, width, ("data",))


def compile_large():
    import autoreorder.jax

    gpus, found = autoreorder.jax.mock_devices("dgx-h100", 2), []
    for build in (gathering, accumulating):
        step, arguments = build(gpus, 16, 4096, 8192)
        with autoreorder.jax.install(
            cluster="dgx-h100", rewrite="all", memory_limit="device", cache=False
        ) as installed:
            compiled = step.lower(*arguments).compile({"xla_gpu_autotune_level": 0})
        before, after = (installed.records[-1][key] for key in ("input", "output"))
        found.append(
            {
                "moves": re.findall(r'autoreorder_pipelined="(\w+):', compiled.as_text()),
                "before_us": before["step_us"],
                "after_us": after["step_us"],
                "predicted_bytes": after["temporary_bytes"],
                "allocated_bytes": compiled.memory_analysis().temp_size_in_bytes,
            }
        )
    print(json.dumps(found))


def save():
    import jax

    from benchmarks.xla_gpu import absent_gpus

    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # keeps local paths out
    for build in (gathering, stacking, accumulating):
        seen = []
        programs.compile_with(seen.append, *build(absent_gpus(1)[:2]), UNPIPELINED)
        (programs.MODULES / f"{build.__name__}.hook.pb.xz").write_bytes(lzma.compress(seen[-1]))


if __name__ == "__main__":
    compile_large() if sys.argv[1:] == ["compile"] else save()
