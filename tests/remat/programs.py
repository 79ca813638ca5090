"""Seeded random differentiated programs, and what it takes to edit one under a random choice or under ours.

python -m tests.remat.programs FIRST STOP
"""

import random
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from autoreorder.compiler.remat.menu import Prices, RematMenu
from autoreorder.job.remat.check import difference
from autoreorder.job.remat.description import Description
from autoreorder.job.remat.edit import edited
from autoreorder.job.remat.numbering import NumberedJaxpr
from autoreorder.job.remat.regions import find_block
from autoreorder.solvers.remat.choose import choose
from autoreorder.solvers.remat.question import RematQuestion

ROWS, WIDTH = 8, 4
POLICIES = jax.checkpoint_policies
CHECKPOINTS = [
    lambda f: f,
    jax.checkpoint,
    partial(jax.checkpoint, prevent_cse=False),
    partial(jax.checkpoint, policy=POLICIES.dots_saveable),
    partial(jax.checkpoint, policy=POLICIES.save_only_these_names("hidden")),
]
SEEN = []  # by the programs' effects

clipped = jax.custom_vjp(jnp.tanh)  # its rule is not the derivative, so losing it would show
clipped.defvjp(lambda x: (jnp.tanh(x), jnp.cos(x)), lambda saved, d: (jnp.sin(d * saved),))


def two_devices():
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))


def _mapped(f):
    return jax.shard_map(f, mesh=two_devices(), in_specs=P("d"), out_specs=P("d"), check_vma=False)


def _noted(x):
    jax.debug.callback(lambda total: SEEN.append(float(total)), x.sum(), ordered=True)
    return x


def _operation(rng, allows):
    """A function of the activations, a layer's three matrices, all layers' matrices and a key."""
    wrap, reverse, checks = rng.choice(CHECKPOINTS), rng.random() < 0.3, rng.random() < 0.5

    def inner(x, w, every, key):  # it runs over the same array as the scan around it
        body = wrap(lambda h, each: (h + jnp.tanh(h @ (each[0] + w[1])) @ each[2] / 4, None))
        return lax.scan(body, x, every, reverse=reverse)[0]

    def chunked(x, w, every, key):
        return lax.map(wrap(lambda rows: jnp.sin(rows @ w[0]) @ w[1]), x.reshape(2, -1, WIDTH)).reshape(x.shape)

    def experts(x, w, every, key):
        def local(w, h):
            sent = lax.all_to_all(jax.nn.gelu(h @ w[0]), "d", 0, 0, tiled=True)
            return h + jnp.sin(inner(sent, w, w[None].repeat(2, 0), None) if reverse else sent @ w[1]) * h.mean()

        return jax.shard_map(
            wrap(local), mesh=two_devices(), in_specs=(P(), P("d")), out_specs=P("d"), check_vma=checks
        )(w, x)

    def counted(x, w, every, key):
        return x * lax.while_loop(lambda s: s < 1, lambda s: s + 0.3, jnp.abs(lax.stop_gradient(x).mean()) % 1)

    operations = {
        "mlp": lambda x, w, every, key: x + checkpoint_name(jnp.tanh(x @ w[0]), "hidden") @ w[1],
        "gated": lambda x, w, every, key: x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2],
        "norm": lambda x, w, every, key: x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1),
        "attention": lambda x, w, every, key: x + jax.nn.softmax(x @ w[0] @ x.T) @ x @ w[2],
        "dropout": lambda x, w, every, key: x * jax.random.bernoulli(key, 0.8, x.shape),
        "cond": lambda x, w, every, key: lax.cond(w[0, 0, 0] > 0, lambda: jnp.sin(x @ w[1]), lambda: x * 0.5),
        "barrier": lambda x, w, every, key: jnp.tanh(lax.optimization_barrier(x @ w[2])),
        "inner": inner,
        "chunked": chunked,
        "counted": counted,
        "custom": lambda x, w, every, key: clipped(x @ w[1]),
        "mapped": lambda x, w, every, key: _mapped(lambda h: 2 * jnp.tanh(h) + lax.pmean(h, "d") / 4)(x @ w[0]),
        "experts": experts,
        "effect": lambda x, w, every, key: _noted(x),
    }
    return operations[rng.choice([name for name in operations if allows.get(name, True)])]


def random_program(seed):
    """A function of weights and activations, and its arguments."""
    rng = random.Random(seed)
    shape = rng.choice(["scan"] * 4 + ["unrolled", "two scans", "two towers", "checkpointed scan"])
    around = rng.choice(["grad"] * 4 + ["accumulated", "second", "in shard_map", "in while", "in cond"])
    within = rng.choice(["nothing"] * 3 + ["shard_map"] * 2 + ["jit"]) if around != "in shard_map" else "nothing"
    is_split = around == "in shard_map" or within != "nothing"
    allows = {
        "effect": rng.random() < 0.5 and not is_split and around not in ("in while", "in cond"),
        "mapped": not is_split or within == "jit",
    }
    allows["mapped"] &= not allows["effect"]  # ordered effects need a single device
    allows["experts"] = allows["mapped"]
    length, reverse, unroll = rng.choice([2, 3, 4, 5, 7]), rng.random() < 0.3, rng.choice([1, 1, 1, 2])
    operations = [_operation(rng, allows) for _ in range(rng.randint(1, 3))]
    wrap, reads_stack, carries_key = rng.choice(CHECKPOINTS), rng.random() < 0.4, rng.random() < 0.5

    def loss(every, x):
        @wrap
        def layer(carry, sliced):
            (x, key), (w, own_key) = carry, sliced
            key, used = jax.random.split(key) if carries_key else (key, own_key)
            for operation in operations:
                x = operation(x, w, every, used)
            return (jnp.tanh(x @ w[2]) + x / 2, key), (x.mean(0), x.max())

        carry, sliced = (x, jax.random.key(1)), (every, jax.random.split(jax.random.key(2), length))
        scan = partial(lax.scan, layer, xs=sliced, reverse=reverse, unroll=unroll)
        if shape == "unrolled":
            for index in range(min(length, 4)):
                carry, (means, peaks) = layer(carry, (sliced[0][index], sliced[1][index]))
        else:
            carry, (means, peaks) = (jax.checkpoint(scan) if shape == "checkpointed scan" else scan)(carry)
        if shape == "two scans":
            carry, _ = scan(carry)
        if shape == "two towers":
            carry = (carry[0] * scan((jnp.cos(x), carry[1]))[0][0], carry[1])
        return jnp.square(carry[0]).mean() + reads_stack * jnp.square(means).sum(), peaks

    def mapped(every, x):
        """Its loss ends outside the map, so the gradient's map has an operand of its own."""
        specs = {"in_specs": (P(), P("d")), "out_specs": P("d"), "check_vma": checks_vma}
        local = jax.shard_map(lambda *each: jax.tree.map(jnp.atleast_1d, loss(*each)), mesh=two_devices(), **specs)
        losses, peaks = outer_wrap(local)(every, jnp.concatenate([x, -x / 2]))
        return jnp.sqrt(losses).sum(), peaks

    checks_vma, outer_wrap = rng.random() < 0.5, rng.choice(CHECKPOINTS[:1] * 8 + CHECKPOINTS)
    whole = jax.NamedSharding(two_devices(), P())
    inner = {"nothing": loss, "shard_map": mapped, "jit": jax.jit(loss, in_shardings=whole, out_shardings=whole)}
    gradient = jax.value_and_grad(inner[within], (0, 1), has_aux=True)
    functions = {
        "grad": gradient,
        "accumulated": lambda w, x: lax.scan(
            lambda s, c: (s + gradient(w, x * c)[1][0], None), 0 * w, jnp.arange(1.0, 3)
        )[0],
        "in while": lambda w, x: lax.fori_loop(0, 2 + (x[0, 0] > 0), lambda _, w: w - gradient(w, x)[1][0] / 64, w),
        "in cond": lambda w, x: lax.cond(x[0, 0] > 0, gradient, lambda w, x: gradient(w / 2, -x), w, x),
        "second": jax.grad(lambda w, x: jnp.square(gradient(w, x)[1][1]).sum()),
        "in shard_map": lambda w, x: _mapped(lambda h: gradient(w, h)[1][1])(jnp.concatenate([x, -x / 2])),
    }
    normal = np.random.default_rng(seed).standard_normal
    return functions[around], (np.float32(normal((length, 3, WIDTH, WIDTH)) / 3), np.float32(normal((ROWS, WIDTH))))


class Subject:
    def __init__(self, function, arguments):
        self.jaxpr = jax.make_jaxpr(function)(*arguments)
        self.program = NumberedJaxpr(self.jaxpr)
        self.block = find_block(self.program, self.program.body)
        self.description = Description(self.program, self.block, {}) if self.block else None

    def edited(self, choice):
        return edited(self.program, self.block, choice, self.description.row_axes)

    def random_choice(self, rng):
        regions = self.description.regions

        def part(index, count, every=0):
            own = regions[index]["values"]
            nested = [value for each in regions if each["outer"] is not None for value in each["values"]]
            share = rng.random()
            picked = [value for value in own if rng.random() < share]
            can_move = not every
            host = [value["number"] for value in picked if can_move and value["can_move"] and rng.random() < 0.3]
            gpu = [value["number"] for value in picked if value["number"] not in host]
            gpu += [value[key] for value in nested for key in ("number", "stack") if rng.random() < share]
            rows = [
                [value["number"], rng.randint(1, 7)] for value in picked if value["has_rows"] and rng.random() < 0.3
            ]
            return {"count": count, "every": every, "gpu": gpu, "host": host, "rows": rows}

        def parts(index):
            length = regions[index]["length"]
            if regions[index]["outer"] is not None:
                return []
            early = rng.randint(1, length)
            every = rng.choice([0, *(n for n in range(1, early + 1) if early % n == 0)])
            first = part(index, early, every * (regions[index]["carried_size"] is not None))
            return [first, part(index, length - early)] if early < length else [first]

        return [*map(parts, range(len(regions)))]

    def our_choice(self, rng):
        """Each GEMM is priced as worth storing, and the budget is anything from nothing to all."""
        regions = self.description.regions
        steps = [step for region in regions for step in region["steps"] if step["is_heavy"] and step["outputs"]]
        made = {mark: 2000.0 for region in regions for mark in region["forward"]}
        menu = RematMenu(regions, Prices(made, {step["outputs"][0]: 1e5 for step in steps}, 1.0, 0))
        budget = int(rng.choice([0, 0.5, 1, 2, 4, 100]) * 4 * ROWS * WIDTH * max(each["length"] for each in regions))
        return menu.choice(choose(RematQuestion(menu.regions, budget, rng.choice([0, 1 << 20]), 0.01, 0.01)))


def evaluate(jaxpr, arguments):
    """Its results, and what its effects saw."""
    SEEN.clear()
    compiled = (
        jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr)).lower(*arguments).compile({"xla_backend_optimization_level": 0})
    )
    results = jax.block_until_ready(compiled(*arguments))
    jax.effects_barrier()
    return [*results, np.array(SEEN)]


def try_seed(seed, runs=True):
    """Whether there was anything to edit. Raises if an edit is not proven, or gives other numbers."""
    function, arguments = random_program(seed)
    subject, rng = Subject(function, arguments), random.Random(seed)
    if not subject.block:
        return False
    expected = evaluate(subject.jaxpr, arguments) if runs else []
    for choice in subject.random_choice(rng), subject.our_choice(rng):
        jaxpr = subject.edited(choice)
        assert difference(subject.jaxpr, jaxpr) == "", (difference(subject.jaxpr, jaxpr), choice)
        for found, right in zip(evaluate(jaxpr, arguments) if runs else [], expected, strict=True):
            np.testing.assert_allclose(found, right, rtol=1e-3, atol=1e-4 * np.abs(right).max(initial=1e-3))
    return True


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(seed, "same" if try_seed(seed) else "nothing to edit", flush=True)
        jax.clear_caches()
