"""The independent check, on faults that are planted in the edit, and on pairs of programs that are written out."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from autoreorder.job.remat import check, edit, maps, numbering, sweeps
from autoreorder.job.remat.check import difference
from tests.remat.programs import Subject
from tests.remat.test_edit import ARGUMENTS, enclosed, in_cond, in_shard_map, in_while, layer, products, scanned


def nested(w, x):
    """Both scans run over one array, and the inner body reads a slice of each."""

    def tick(x, outer):
        return lax.scan(jax.checkpoint(lambda x, inner: layer(x, inner + outer / 4)), x, w)[0], None

    return jnp.square(lax.scan(tick, x, w)[0]).sum()


def noisy(w, x):
    def body(x, w):
        jax.debug.callback(print, x)
        return layer(x, w)

    return jnp.square(lax.scan(body, x, w)[0]).sum()


def accumulated(w, x):
    return lax.scan(lambda total, scale: (total + scanned(jax.checkpoint)(w, x * scale)[0], None), w, jnp.arange(3.0))[
        0
    ]


def slices_without_depth(monkeypatch):
    number = numbering.NumberedJaxpr._number
    forgetful = lambda self, *key: number(self, *(("slice", 1, 0) if key == ("slice", 2, 0) else key))  # noqa: E731
    monkeypatch.setattr(numbering.NumberedJaxpr, "_number", forgetful)


def shares_swapped(monkeypatch):
    concatenate = lax.concatenate
    monkeypatch.setattr(edit.lax, "concatenate", lambda parts, axis: concatenate(parts[::-1], axis))


def row_before(monkeypatch):
    monkeypatch.setattr(sweeps, "_row", lambda array, at, row=sweeps._row: row(array, at - 1))


def row_not_written(monkeypatch):
    monkeypatch.setattr(sweeps, "_with_row", lambda array, row, at, write=sweeps._with_row: write(array, row, at * 0))


def latest_forgotten(monkeypatch):
    saved = sweeps.Saved
    monkeypatch.setattr(
        sweeps, "Saved", lambda gpu, host, latest: saved(gpu, host, jax.tree.map(jnp.zeros_like, latest))
    )


def shards_swapped(monkeypatch):
    run = maps.Manual.run
    monkeypatch.setattr(maps.Manual, "run", lambda *given: jax.tree.map(lambda whole: whole[::-1], run(*given)))


def rounded_too_far(monkeypatch):
    monkeypatch.setattr(sweeps, "_rounded", lambda value: lax.reduce_precision(value, 8, 7))


def effects_unseen(monkeypatch):
    monkeypatch.setattr(numbering, "_has_effect", lambda eqn: False)


PLANTED = [
    (shares_swapped, scanned(jax.checkpoint), lambda n: [[{"gpu": n, "rows": [[n[0], 4]]}]]),
    (row_before, scanned(jax.checkpoint), lambda _: [[{"every": 2}]]),
    (row_not_written, scanned(jax.checkpoint), lambda _: [[{"count": 2}, {"count": 4}]]),
    (latest_forgotten, scanned(jax.checkpoint), lambda n: [[{"host": n}]]),
    (latest_forgotten, accumulated, lambda n: [[{"host": n}]]),
    (latest_forgotten, in_while(jax.checkpoint), lambda n: [[{"host": n}]]),
    (latest_forgotten, in_cond(jax.checkpoint), lambda n: [[{"host": n}]]),
    (shards_swapped, enclosed(in_shard_map)(jax.checkpoint), lambda _: [[{}]]),
    (rounded_too_far, scanned(jax.checkpoint), lambda n: [[{"gpu": n}]]),
    (effects_unseen, jax.grad(noisy), lambda _: [[{}]]),
]
if jax.__version_info__ >= (0, 12):  # on the jaxpr of 0.11 this one changes no number, so there is nothing to catch
    PLANTED.append((slices_without_depth, jax.grad(nested), lambda _: [[{}], []]))


@pytest.mark.parametrize(("plant", "function", "choice"), PLANTED, ids=[each[0].__name__ for each in PLANTED])
def test_a_planted_fault_is_caught(plant, function, choice, monkeypatch):
    def verdict():
        subject = Subject(function, ARGUMENTS)
        return difference(subject.jaxpr, subject.edited(choice(products(subject))))

    monkeypatch.setattr(check, "_UNROLLED_OPERATIONS", 0)  # so a loop around a gradient is proven by induction
    assert verdict() == ""
    plant(monkeypatch)
    assert verdict() in ("its result 0 differs", "its effects differ")


def twice(f):
    return lambda x: [f(x), f(x)][0]


def say(text):
    return lambda x: [jax.debug.print(text, ordered=True), x][1]


def draw(seed):
    return lambda x: x * jax.random.bernoulli(jax.random.key(seed), 0.5, x.shape)


def draw_otherwise(x):
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        return draw(0)(x)


def summed(reverse):
    return lambda x: lax.scan(lambda total, row: (total * row, total), x[0], x, reverse=reverse)[1]


def repeated(below=9, factor=2, first=0):
    return lambda x: lax.while_loop(lambda y: y.sum() < below, lambda y: y * factor + x, x + first)


@pytest.mark.parametrize(
    ("one", "other", "verdict"),
    [
        (draw(0), twice(draw(0)), ""),
        (draw(0), draw(1), "its result 0 differs"),
        (draw(0), draw_otherwise, "its result 0 differs"),
        (say("a"), twice(say("a")), "its effects differ"),
        (summed(False), summed(True), "its result 0 differs"),
        (repeated(), repeated(), ""),
        *((repeated(), repeated(**{name: 3}), "its result 0 differs") for name in ("below", "factor", "first")),
        (lambda x: x * 0.0, lambda x: x * -0.0, "its result 0 differs"),
        (lambda x: x @ x.T, lambda x: jnp.concatenate([(x @ x.T)[:3], x[3:] @ x.T]), ""),
        (lambda x: x @ x.T, lambda x: jnp.concatenate([(x @ x.T)[:4], x[:4] @ x.T]), "its result 0 differs"),
        (lambda x: x, sweeps.to_host, "the types of its arguments or results differ"),
        (lambda x: x, lambda x: x.astype("bfloat16"), "the types of its arguments or results differ"),
    ],
)
def test_written_pairs(one, other, verdict):
    assert difference(*(jax.make_jaxpr(each)(np.ones((8, 4), "float32")) for each in (one, other))) == verdict


def test_a_loop_too_long_to_follow_is_refused_at_once():
    jaxpr = jax.make_jaxpr(lambda x: lax.scan(lambda x, _: (jnp.sin(x), None), x, length=10**9)[0])(1.0)
    assert difference(jaxpr, jaxpr).startswith("its loops run 1,000,000,001 operations")


def test_the_check_imports_nothing_of_the_edit():
    trees = [ast.parse(Path(check.__file__).with_name(name).read_text()) for name in ("check.py", "terms.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {node.module for node in imports if node.level} == {"terms"}
