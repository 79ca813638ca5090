"""A training script that knows nothing of autoreorder: `python train.py ROWS_FOR_EACH_GPU [FAULT]`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

rows, fault = int(sys.argv[1]), "".join(sys.argv[2:])
jax.distributed.initialize("127.0.0.1:1", 2, 0)
print(jax.device_count(), jax.local_device_count(), jax.process_count(), jax.devices()[-1].slice_index)
mesh = jax.make_mesh((jax.device_count(),), ("fsdp",), (AxisType.Auto,))
sharded, whole = NamedSharding(mesh, PartitionSpec("fsdp")), NamedSharding(mesh, PartitionSpec())


def init(key):
    return [jax.random.normal(each, (2048, 2048), jnp.bfloat16) for each in jax.random.split(key, 2)]


@jax.jit
def train_step(weights, tokens):
    x = jax.nn.one_hot(tokens, 2048, dtype=jnp.bfloat16)
    for each in weights:
        x = x @ jax.lax.with_sharding_constraint(each, whole)
    return x


key = jax.random.key(0)
if fault == "computes":
    jax.jit(init, out_shardings=sharded)(key)
elif fault == "reads":
    print(np.asarray(jax.device_put(np.ones(4), whole)))
elif fault:
    raise ValueError(f"no such fault: {fault}")
weights = [jax.device_put(np.zeros(each.shape, each.dtype), sharded) for each in jax.eval_shape(init, key)]
tokens = jax.make_array_from_process_local_data(sharded, np.zeros((rows * jax.local_device_count(), 128), np.int32))
for _ in range(1000):
    print(train_step(weights, tokens))
