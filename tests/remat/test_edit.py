"""The edit of a jaxpr: one graph whatever the checkpoint, and the same numbers whatever the choice."""

from collections import Counter
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

from autoreorder.job.remat.check import difference
from tests.remat.programs import CHECKPOINTS, Subject, evaluate, try_seed, two_devices

LAYERS = 6
ARGUMENTS = np.float32(np.random.default_rng(0).standard_normal((LAYERS, 2, 4, 4)) / 2), np.ones((8, 4), "float32")
OFFLOADED = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")


def layer(x, w):
    return x + jnp.tanh(x @ w[0]) @ w[1], None


def scanned(wrap):
    return jax.grad(lambda w, x: jnp.square(lax.scan(wrap(layer), x, w)[0]).sum(), (0, 1))


def unrolled(wrap):
    def loss(w, x):
        for each in w:
            x, _ = wrap(layer)(x, each)
        return jnp.square(x).sum()

    return jax.grad(loss, (0, 1))


def twice(wrap):
    """Two passes through the same layers, which both stack the doubled weights."""

    def tower(w, x):
        return lax.scan(wrap(lambda x, w: layer(x, 2 * w)), x, w)[0]

    return jax.grad(lambda w, x: (tower(w, x) * tower(w, -x)).sum(), (0, 1))


def enclosed(enclose, is_unrolled=False):
    """The layers lie inside something that the gradient is taken from outside of."""

    def model(wrap):
        def layers(w, x):
            if is_unrolled:
                return reduce(lambda x, each: wrap(layer)(x, each)[0], w, x)
            return lax.scan(wrap(layer), x, w)[0]

        return jax.grad(lambda w, x: jnp.square(enclose(layers)(w, x)).sum(), (0, 1))

    return model


def in_shard_map(f):
    return jax.shard_map(f, mesh=two_devices(), in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))


def in_jit(f):
    return jax.jit(f, out_shardings=jax.NamedSharding(two_devices(), jax.P("d")))


def mapped_layers(wrap):
    """Each layer is a map, as one with experts is."""
    mapped = in_shard_map(lambda w, x: layer(x, w)[0])
    return scanned(lambda _: wrap(lambda x, w: (mapped(w, x), None)))


def in_while(wrap):
    return lambda w, x: lax.fori_loop(0, 2 + (x[0, 0] > 0), lambda _, w: w - scanned(wrap)(w, x)[0], w)


def in_cond(wrap):
    return lambda w, x: lax.cond(x[0, 0] > 0, scanned(wrap), lambda *same: same, w, x)


def runs(jaxpr, times=1):
    """How often each primitive runs."""
    found = Counter()
    for eqn in jaxpr.eqns:
        found[eqn.primitive.name] += times
        for each in jaxprs_in_params(eqn.params):
            found += runs(each, times * eqn.params.get("length", 1))
    return found


def products(subject):
    values = (each for region in subject.description.regions for each in region["values"])
    return [each["number"] for each in values if each["name"] == "dot_general"]


@pytest.mark.parametrize("wrap", [*CHECKPOINTS, lambda f: jax.checkpoint(f, policy=OFFLOADED)])
@pytest.mark.parametrize(
    ("model", "redone"),
    [
        (scanned, LAYERS),
        (unrolled, LAYERS - 1),
        (mapped_layers, LAYERS),
        (in_while, LAYERS),
        (in_cond, LAYERS),
        (enclosed(in_jit), LAYERS),
        (enclosed(in_shard_map), LAYERS),
        (enclosed(in_shard_map, is_unrolled=True), LAYERS - 1),
    ],
)
def test_every_checkpoint_gives_the_same_choices(wrap, model, redone):
    """A layer has two GEMMs and its gradient four. Only the first is worth running again, and not in the last layer."""
    subject = Subject(model(wrap), ARGUMENTS)
    for choice, gemms in ([[{}]], 6 * LAYERS + redone), ([[{"gpu": products(subject)}]], 6 * LAYERS):
        jaxpr = subject.edited(choice)
        assert (runs(jaxpr)["dot_general"], runs(jaxpr)["device_put"]) == (gemms, 0)
        assert difference(subject.jaxpr, jaxpr) == ""


@pytest.mark.parametrize("wrap", CHECKPOINTS[:2])
def test_each_pass_through_shared_layers_is_paired_with_its_own_gradient(wrap):
    subject = Subject(twice(wrap), ARGUMENTS)
    assert runs(jaxpr := subject.edited([[{}], [{}]]))["dot_general"] == 2 * (6 * LAYERS + LAYERS)
    assert difference(subject.jaxpr, jaxpr) == ""


def test_the_shardings_of_an_inner_jit_stay():
    subject = Subject(enclosed(in_jit)(jax.checkpoint), ARGUMENTS)
    calls = (each.params for each in subject.edited([[{}]]).eqns if each.primitive.name == "jit")
    assert [each["out_shardings"][0].spec for each in calls] == [jax.P("d")] * 2  # the result, and its cotangent


def test_a_loop_that_stacks_random_keys_can_run_in_two_parts():
    def keyed(carry, w):
        return (layer(carry[0], w)[0], jax.random.split(carry[1])[0]), carry[1]

    def loss(w, x):
        (x, _), keys = lax.scan(keyed, (x, jax.random.key(0)), w)
        return x.sum(), keys

    subject = Subject(jax.grad(loss, has_aux=True), ARGUMENTS)
    assert difference(subject.jaxpr, subject.edited([[{"count": 4}, {"count": 2}]])) == ""


def test_all_forms_in_one_loop_give_the_same_gradient():
    subject = Subject(scanned(jax.checkpoint), ARGUMENTS)
    (product,) = products(subject)
    early = {"count": 4, "every": 2, "gpu": [product]}
    jaxpr = subject.edited([[early, {"count": 2, "host": [product], "rows": [[product, 3]]}]])
    assert runs(jaxpr)["dot_general"] == 6 * LAYERS + 2 * 4 + 2  # four layers run twice, and two make 5 of 8 rows again
    assert runs(jaxpr)["device_put"] == 2 * 2
    for found, right in zip(evaluate(jaxpr, ARGUMENTS), evaluate(subject.jaxpr, ARGUMENTS), strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-4)


def test_a_rounding_that_the_user_wrote_stays():
    def rounding(x, w):
        return layer(lax.reduce_precision(jnp.sin(x), 8, 23), w)

    subject = Subject(jax.grad(lambda w, x: lax.scan(rounding, x, w)[0].sum()), ARGUMENTS)
    assert runs(subject.edited([[{}]]))["reduce_precision"] >= runs(subject.jaxpr)["reduce_precision"] + LAYERS


def test_explicit_shardings_and_varying_axes_survive_every_form():
    mesh = jax.make_mesh((len(jax.devices()[:2]),), ("d",), (jax.sharding.AxisType.Explicit,))
    local = jax.shard_map(scanned(jax.checkpoint), in_specs=(jax.P(), jax.P("d")), out_specs=(jax.P(), jax.P("d")))
    with jax.set_mesh(mesh):
        arguments = jax.device_put(ARGUMENTS, (jax.P(), jax.P("d")))
        subjects = [Subject(each, arguments) for each in (scanned(jax.checkpoint), local)]
    for subject in subjects:  # a step may be compiled outside the context in which it was lowered
        jaxpr = subject.edited([[{"count": 4, "every": 2}, {"count": 2, "host": products(subject)}]])
        assert difference(subject.jaxpr, jaxpr) == ""


def test_a_program_with_no_gradient_has_no_region():
    assert Subject(lambda w, x: lax.scan(layer, x, w), ARGUMENTS).block is None


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 9])
def test_random_programs_are_proven_and_give_the_same_numbers(seed):
    assert try_seed(seed, runs=seed < 2)
