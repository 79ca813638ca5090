"""A training loop with donation on the CPU, which knows nothing of us unless it is told to plant a fault.

    python training.py jit|aot FAULT [PORT PROCESS]

Its last line has the losses, the count of callbacks, and whether a compiled function ended with our executable.
"""

import base64
import json
import sys
import time
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

way, fault, *distributed = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1 if distributed else 2)
if distributed:
    jax.distributed.initialize(
        f"127.0.0.1:{distributed[0]}", 2, int(distributed[1]), coordinator_bind_address=f"127.0.0.1:{distributed[0]}"
    )
mesh = jax.sharding.Mesh(np.array(jax.devices()[: 1 if fault == "idle" else None]), ("d",))
rows = jax.NamedSharding(mesh, jax.P("d"))
calls = []


def placed(seed, shape):
    whole = np.random.default_rng(seed).normal(size=shape).astype(np.float32) / 8
    return jax.make_array_from_callback(shape, rows, lambda index: whole[index], np.float32)


def train_step(state, key, x, unused):
    def loss_of(weights):
        hidden = x * jax.random.bernoulli(key, 0.9, x.shape)
        branches = [jnp.tanh(hidden @ each) for each in weights]
        return sum(
            jnp.square(jnp.sin(each @ other)).mean() for each, other in zip(branches, weights[::-1], strict=True)
        )

    loss, gradients = jax.value_and_grad(loss_of)(state["weights"])
    if fault == "callback":
        jax.debug.callback(calls.append, 1)
    weights = [each - gradient for each, gradient in zip(state["weights"], gradients, strict=True)]
    return {"weights": weights}, jax.random.fold_in(key, 1), loss


def plant(hook):
    """In the last process only: one host's finding must hold for all."""
    package = type(hook).__module__.rpartition(".")[0]
    runs, room = sys.modules[f"{package}.trial.runs"], sys.modules[f"{package}.trial.room"]
    execute, ours, seen = runs.execute, [], []
    hook.listeners.append(lambda program: ours.append(program.executable) if "train_step" in program.name else None)

    def planted(executable, arguments):
        us, results = execute(executable, arguments)
        seen.extend([executable] * (executable not in seen))
        if fault == "mispredicted" and seen.index(executable) < 2:
            us += 1e5
        is_ours = executable is ours[0]
        if is_ours == (fault == "slow") and fault.startswith(("slow", "wrong", "varying")):
            us += 1e5
        if fault.startswith("wrong") and is_ours:
            results[1] = [each * 1.5 for each in results[1]]
        if fault == "varying":
            results[1] = [each + time.perf_counter() for each in results[1]]
        return us, results

    runs.execute = planted
    if fault == "wrong-edited":

        def as_edited(program):
            if "train_step" in program.name:
                hook.as_written[program.module] = program.module
                hook.tag(program.module, "remat", {"as_written": {"step_us": 7}})
            return {}

        hook.choose_changes = as_edited
    if fault == "no-room":
        room.lack_on_device = lambda *_: "it needs 90 GB"
    if fault == "mispredicted":
        profiles = sys.modules[f"{package}.trial.profiles"]
        measured, profile = profiles.measured, zlib.compress(b'costs { name: "none" cost_us: 1 }')
        found = {"profile": base64.b64encode(profile).decode(), "cluster": {"kernel_launch_us": 1000}}
        profiles.can_be_priced, profiles.measured = lambda _: True, lambda *given: measured(*given) and found
    return ours


hook = getattr(jax, "_autoreorder_hook", None)
ours = plant(hook) if hook and jax.process_index() == jax.process_count() - 1 else []
state, x = {"weights": [placed(seed, (64, 64)) for seed in range(4)]}, placed(9, (512, 64))
whole = jax.NamedSharding(mesh, jax.P())
key = jax.jit(lambda: jax.random.key(0), out_shardings=whole)()
if fault == "no-room":
    jax.set_mesh(mesh)
    columns = Format(Layout((1, 0)), rows)
    state, rows = jax.device_put(state, columns), columns
step = jax.jit(train_step, donate_argnums=(0, 1), out_shardings=(rows, whole, whole))
step = step.lower(state, key, x, 0.0).compile() if way == "aot" else step
losses = []
for _ in range(4):
    state, key, loss = step(state, key, x, 0.0)
    losses += [float(each.data) for each in loss.addressable_shards[:1]]
jax.effects_barrier()
is_ours = step.runtime_executable() is ours[0] if way == "aot" and ours else None
print(json.dumps({"losses": losses, "callbacks": len(calls), "is_ours": is_ours}))
