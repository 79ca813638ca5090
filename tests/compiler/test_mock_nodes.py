"""`run --mock-nodes`, on a script that knows nothing of us."""

import json
import re
import sys

import pytest

from autoreorder import cli
from tests.compiler.support import needs_gpu_compiler
from tests.studies.tune.support import SCRIPT

pytestmark = needs_gpu_compiler


def run(capfd, *words, options=()):
    status = cli.run(
        ["run", "--mock-nodes", "2", "--cluster", "dgx-b200", *map(str, options), "--", sys.executable, *words]
    )
    return status, *capfd.readouterr()


def test_the_job_sees_the_cluster_and_ends_with_a_verdict_once_its_step_is_compiled(capfd, tmp_path):
    status, shown, _ = run(
        capfd, str(SCRIPT), "4", options=("--record", tmp_path / "record", "--report", tmp_path / "a.html")
    )
    record = json.loads((tmp_path / "record").read_text().splitlines()[-1])
    assert (status, record["module"]) == (0, "jit_train_step")
    assert shown.startswith(
        "16 8 2 1\n\njit_train_step on 16 mock GPUs of dgx-b200\n"
    )  # GPUs, local ones, nodes, domain
    assert "<h1>jit_train_step</h1>" in (tmp_path / "a.html").read_text()
    assert "of 8,192 a step" in shown
    assert re.search(rf"Temporaries .* {record['allocated_bytes'] / 1e6:.2f} MB", shown)
    assert re.search(r"It fits, with 181\.\d\d GB to spare, and a step takes", shown)


@pytest.mark.parametrize(
    ("fault", "cause"), [("computes", "it would run init"), ("reads", "it needs data on the GPUs")]
)
def test_a_job_that_uses_the_gpus_ends_with_a_message(capfd, fault, cause):
    status, _, said = run(capfd, str(SCRIPT), "4", fault)
    assert (status, "Traceback" in said) == (1, False)
    assert re.search(rf"error: train.py:\d+: the job ends here, as {cause}\. The mock GPUs hold no data", said)


def test_small_work_runs_on_the_cpu_but_no_job_fills_its_memory(capfd):
    status, shown, said = run(capfd, "-c", "import jax.numpy as jnp; print(jnp.ones(3).sum()); jnp.ones(1 << 30)")
    assert (status, shown) == (1, "3.0\n")
    assert said.startswith("error: the job ends here, as it would run")


def test_a_step_that_prints_is_compiled(capfd):
    step = "jax.jit(lambda x: [jax.debug.print('{}', x.sum()), x @ x][1]).lower(jax.ShapeDtypeStruct((8, 8), 'f'))"
    status, shown, _ = run(capfd, "-c", f"import jax; {step}.compile()")
    assert (status, "It fits" in shown) == (0, True)


def test_a_job_with_no_step_is_told_so(capfd):
    assert "compiled no step for the mock GPUs" in run(capfd, "-c", "pass")[2]
