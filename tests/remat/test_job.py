"""`remat="auto"` inside JAX's compile: through the real XLA:GPU compiler, and run on the CPU."""

import json
import re

import numpy as np
import pytest

import autoreorder.jax
from autoreorder.errors import AutoreorderError
from autoreorder.job.dispatch import step_change
from autoreorder.job.job import Job
from autoreorder.job.remat import driver
from autoreorder.job.remat.messages import as_written
from tests.compiler import steps
from tests.compiler.support import needs_gpu_compiler
from tests.remat.test_edit import ARGUMENTS, scanned

SLICE = steps.TOKENS * steps.WIDTH * 2  # bytes of one layer's activations
STACK = steps.LAYERS * SLICE


def compiled(flags=steps.QUICK, count=1, **options):
    with autoreorder.jax.install(remat="auto", effort="low", **options) as installed:
        executable = steps.scanned(steps.gpus(count=count)).compile(flags)
    return executable, installed.records[-1]


def stored(record, place):
    return {each["name"]: each["bytes"] for each in record["remat"]["values"] if each["place"] == place}


@needs_gpu_compiler
def test_free_memory_takes_the_place_of_recomputation(jax, caplog):
    """With XLA's default flags. The batch is split over two GPUs, so sizes are half of the jaxpr's."""
    executable, record = compiled(steps.NO_GPU, count=2)
    remat = record["remat"]
    assert (remat["outcome"], stored(record, "gpu")["carry"]) == ("edited", STACK)
    assert (remat["gpu_bytes"] // SLICE, remat["host_bytes"]) == (2 * steps.LAYERS, 0)
    assert "dot_general" not in stored(record, "again")
    assert record["output"]["step_us"] < 0.95 * remat["as_written"]["step_us"]
    assert executable.memory_analysis().temp_size_in_bytes == record["output"]["temporary_bytes"]
    assert step_change(remat["as_written"]["step_us"], record["output"]["step_us"]) in record["reason"]
    assert "steps.py:" in caplog.text
    assert caplog.text.count("low-precision results can change") == 1


@needs_gpu_compiler
def test_a_limit_under_the_carries_is_kept_with_no_host_memory_and_a_restart_replays_that(jax, monkeypatch):
    executable, record = compiled(memory_limit=STACK + 4 * SLICE, host_memory_limit=0)
    assert record["remat"]["as_written"]["temporary_bytes"] > STACK + 4 * SLICE
    assert executable.memory_analysis().temp_size_in_bytes <= STACK + 4 * SLICE
    assert "forward pass" in stored(record, "again")
    monkeypatch.setattr(Job, "scheduled", lambda *_: pytest.fail("a restart makes no probe"))
    assert compiled(memory_limit=STACK + 4 * SLICE, host_memory_limit=0)[1]["remat"] == record["remat"]


@needs_gpu_compiler
def test_an_inner_loop_is_priced_although_xla_names_its_second_run_after_its_first(jax):
    def chunk(x, w):
        return jax.lax.scan(jax.checkpoint(lambda x, _: (jax.numpy.tanh(x @ w), None)), x, length=3)[0]

    def layer(x, w):
        return jax.lax.map(lambda x: chunk(x, w), x) @ w, None

    step = jax.grad(lambda w, x: jax.lax.scan(jax.checkpoint(layer), x, w)[0].astype("f").sum())
    shapes = (4, 8192, 8192), (2, 8192, 8192)
    on_gpu = jax.NamedSharding(jax.sharding.Mesh(steps.gpus(), ["d"]), jax.P())
    with autoreorder.jax.install(remat="auto", effort="low") as installed:
        jax.jit(step).lower(*(jax.ShapeDtypeStruct(e, "bfloat16", sharding=on_gpu) for e in shapes)).compile(
            steps.QUICK
        )
    assert stored(installed.records[-1], "gpu")["scan"] >= 4 * 2 * 8192 * 8192 * 2


@needs_gpu_compiler
def test_a_profile_of_the_step_as_written_prices_the_choice(jax, tmp_path):
    names = re.findall(
        r"%(\S+) = .*(?:__cublas|kind=kCustom)", steps.scanned(steps.gpus()).compile(steps.QUICK).as_text()
    )
    (tmp_path / "step.pbtxt").write_text("".join(f'costs {{ name: "{each}" cost_us: 4000 }}\n' for each in names))
    _, record = compiled(profile=tmp_path / "step.pbtxt")
    assert [each["us"] for each in record["remat"]["values"] if each["name"] == "dot_general"] == [steps.LAYERS * 4000]


@needs_gpu_compiler
def test_what_is_not_proven_is_left_alone_with_the_reason(jax, monkeypatch, caplog):
    monkeypatch.setattr(driver._Compile, "_choose", lambda _: decided([[{}]]))
    monkeypatch.setattr(driver, "difference", lambda *_: "its result 0 differs")
    _, record = compiled()
    assert record["remat"]["outcome"] == "as written"
    assert "is not proven to be the same: its result 0 differs" in caplog.text
    with pytest.raises(AutoreorderError, match="With `strict`"):
        compiled(strict=True)


@needs_gpu_compiler
def test_an_edit_that_the_full_compile_shows_to_be_slower_is_taken_back(jax, monkeypatch):
    monkeypatch.setattr(driver._Compile, "_choose", lambda _: decided([[{"count": 8, "every": 4}]]) | {"rival_us": 1.0})
    _, record = compiled()
    assert record["remat"]["reason"] == "the edited step came out worse in the full compile"


def decided(choice):
    decision = as_written("for this test")
    return decision | {"choice": choice, "record": decision["record"] | {"outcome": "edited"}}


def test_jit_runs_the_choice_of_the_first_host_and_the_users_code_once(jax, monkeypatch):
    theirs, traces, weights = json.dumps(decided([[{"count": 4, "every": 2}, {"count": 2}]])).encode(), [], ARGUMENTS[0]
    monkeypatch.setattr(driver, "_can_price", lambda _: True)
    monkeypatch.setattr(Job, "agreed", lambda *_: theirs)

    def step(x):
        traces.append(x)
        return scanned(jax.checkpoint)(weights, x)  # the weights are a constant of the program

    expected = jax.jit(lambda x: step(x))(ARGUMENTS[1])
    with autoreorder.jax.install(remat="auto") as installed:
        jitted = jax.jit(step, donate_argnums=0)
        results = [jitted(x := jax.numpy.array(ARGUMENTS[1])) for _ in range(2)]
        assert jitted.lower(ARGUMENTS[1]).compile().as_text().count(" while(") == 2 + 1 + 3 + 1
    assert (len(traces), x.is_deleted()) == (2, True)
    assert [each["remat"]["outcome"] for each in installed.records if each["remat"]][:1] == ["edited"]
    jax.tree.map(lambda *each: np.testing.assert_allclose(*each, rtol=1e-4, atol=1e-4), results[1], expected)


def test_a_step_that_was_lowered_before_the_option_is_an_error(jax):
    lowered = jax.jit(scanned(jax.checkpoint)).lower(*ARGUMENTS)
    with autoreorder.jax.install(remat="auto"), pytest.raises(AutoreorderError, match="did not see its jaxpr"):
        lowered.compile()


def test_a_jax_that_cannot_be_hooked_is_an_error(jax, monkeypatch):
    monkeypatch.delattr(driver.pjit, "_pjit_lower")
    with pytest.raises(AutoreorderError, match="_pjit_lower"):
        autoreorder.jax.install(remat="auto")
