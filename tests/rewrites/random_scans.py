"""Compiles random scans with XLA:GPU's default flags and the pass, under limits that only rewrites can meet.

python -m tests.rewrites.random_scans FOLDER FIRST_SEED COUNT
"""

import json
import random
import sys
from pathlib import Path

TOKENS, WIDTH = 4096, 64
SHAPES = ("scanned", "nested", "accumulated")


def program(seed):
    """A training step and the shapes of its arguments."""
    import jax
    import jax.numpy as jnp

    rng = random.Random(seed)
    layers, is_reversed, is_checkpointed = rng.randint(8, 12), rng.random() < 0.5, rng.random() < 0.5
    shape = SHAPES[seed % len(SHAPES)]

    def layer(x, weight):
        return x + jnp.tanh(x @ weight), None

    def layers_of(weights, x):
        return jax.lax.scan(jax.checkpoint(layer) if is_checkpointed else layer, x, weights, reverse=is_reversed)[0]

    def loss(weights, x):
        if shape == "nested":
            return (jax.lax.scan(lambda x, _: (layers_of(weights[:2], x), None), x, length=layers)[0] ** 2).sum()
        return (layers_of(weights, x) ** 2).sum()

    def step(weights, x):
        if shape != "accumulated":
            return [jax.grad(loss)(weights, x)]
        return [jax.lax.fori_loop(1, 3, lambda i, total: total + jax.grad(loss)(weights, x * i), 0 * weights)]

    return step, [(layers, WIDTH, WIDTH), (TOKENS, WIDTH)], rng.uniform(0.75, 0.85)


def main(folder, first, count):
    import jax

    import autoreorder.jax

    sharding = jax.sharding.SingleDeviceSharding(autoreorder.jax.mock_devices("dgx-h100", 1)[0])
    found = []
    for seed in range(int(first), int(first) + int(count)):
        step, shapes, share = program(seed)
        arguments = [jax.ShapeDtypeStruct(each, "float32", sharding=sharding) for each in shapes]
        given = jax.jit(step).lower(*arguments).compile()
        limit = int(share * given.memory_analysis().temp_size_in_bytes)
        jax.clear_caches()
        with autoreorder.jax.install(rewrite="all", memory_limit=limit, effort="low", cache=False) as installed:
            ours = jax.jit(step).lower(*arguments).compile()
        for name, compiled in (("given", given), ("ours", ours)):
            Path(folder, f"{seed}.{name}.hlo").write_text(compiled.as_text())
        memory, output = ours.memory_analysis(), installed.records[-1]["output"]
        found.append(
            {
                "limit": limit,
                "allocated": [memory.temp_size_in_bytes, memory.host_temp_size_in_bytes],
                "predicted": [output["temporary_bytes"], output["host_bytes"]],
            }
        )
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
