"""Tunes of a small step with the real XLA:GPU compiler. Each lowering and each compile is a process of a second."""

import re
import shlex
import signal
import subprocess
import sys

import pytest

from autoreorder.studies.tune import flags
from autoreorder.studies.tune.compiles import Compile, Lower
from autoreorder.studies.tune.grid import grid_of
from cost_models import load_cluster
from tests.compiler.support import finish, needs_gpu_compiler, start_python
from tests.manual import example
from tests.studies.sweep.support import column, dask_cluster, doomed, read_rows
from tests.studies.tune.support import GATHERS, STEP, tune

pytestmark = needs_gpu_compiler

OPTIONS = "--effort", "low", "--overlap", "free"
POINTS = STEP, "--nodes", "2", "--vary", "fault=none,crashes", "--flag", f"{GATHERS}=0,1000000000", *OPTIONS

# The user's job, on GPUs that are absent. It also dumps its StableHLO.
JOB = """
import json, autoreorder.jax
from tests.studies.tune.small_step import build

lowered, _ = build(autoreorder.jax.mock_devices("dgx-h100", 2))
print(json.dumps(lowered.compile({"xla_gpu_autotune_level": 0}).memory_analysis().temp_size_in_bytes))
"""


@pytest.fixture(scope="module", autouse=True)
def _no_flags_of_other_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("XLA_FLAGS", raising=False)
        yield


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """The rows, and what was printed."""
    output = tmp_path_factory.mktemp("local") / "rows.csv"
    command = [sys.executable, "-m", "autoreorder", "tune", *POINTS, "--workers", "2", "-o", output]
    shown = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return read_rows(output), shown


@pytest.fixture(scope="module")
def job(local, tmp_path_factory):
    """Runs the answer's lines. Gives what XLA allocated in the job, and the job's StableHLO."""
    folder = tmp_path_factory.mktemp("dump")
    _, *exports, run = re.search(r"(?s)# With autoreorder.*?\n\n", local[1])[0].strip().splitlines()
    variables = dict(shlex.split(line)[1].split("=", 1) for line in exports)
    command = "-m", *shlex.split(run)[:-2], sys.executable, "-c", JOB
    allocated, _ = finish(start_python(*command, JAX_DUMP_IR_TO=str(folder), **variables))
    return allocated, *folder.glob("*jit_step_compile.mlir")


def test_combined_gathers_win_and_a_crash_is_a_row(local):
    """The GEMMs are too short to hide a gather, and apart, each gather pays the network's latency."""
    rows, _ = local
    assert [(row["fault"], row[GATHERS], row["fits"]) for row in rows[:2]] == [
        ("none", "1000000000", "true"),
        ("none", "0", "true"),
    ]
    assert column(rows[:1], "tokens_per_second") == [pytest.approx(16 * 1024e6 / float(rows[0]["output_step_us"]))]
    assert column(rows[:1], "hardware_flops") == [3 * 2 * (16 * 1024) * 2048 * 2048]
    assert [row["error"].startswith("the compiler crashed (Abort") for row in rows] == [False, False, True, True]


def test_the_winners_allocation_is_xlas_also_in_the_job(local, job):
    winner = local[0][0]
    assert int(winner["confirmed_bytes"]) == job[0] == pytest.approx(int(winner["temporary_bytes"]), rel=0.001)


def test_the_jobs_stablehlo_gives_the_functions_figures(local, job, tmp_path, monkeypatch, capsys):
    """Also, a smaller pool leaves less room."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    given = "--flag", f"{GATHERS}=1000000000", "--tokens-per-step", 16 * 1024
    (row,) = tune(tmp_path / "rows.csv", job[1], *given, *OPTIONS)
    winner = local[0][0]
    assert row | {"fault": "none", "room_bytes": winner["room_bytes"]} == winner
    assert int(winner["room_bytes"]) - int(row["room_bytes"]) == pytest.approx(0.05 * 85.02e9, rel=0.001)
    assert set(re.findall(r"\w+FRACTION.*", capsys.readouterr().out)) == {"XLA_PYTHON_CLIENT_MEM_FRACTION=0.9"}


def test_dask_gives_the_local_rows(local, tmp_path):
    with dask_cluster(tmp_path / "elsewhere", workers=1) as client:
        assert tune(tmp_path / "rows.csv", *POINTS, "--scheduler", client.scheduler.address) == local[0]


def test_a_killed_tune_resumes(local, tmp_path, capsys):
    output = tmp_path / "rows.csv"
    command = [sys.executable, "-c", doomed(1), "tune", *POINTS, "--workers", "1", "-o", output]
    assert subprocess.run(command, stderr=subprocess.PIPE, check=False).returncode == -signal.SIGKILL
    assert not output.exists()
    assert tune(output, *POINTS, "--workers", 1) == local[0]
    assert "1 compile found in" in capsys.readouterr().err


def lower(step, *knobs, own_flags=None):
    grid = grid_of(str(step), load_cluster("dgx-h100"), None, ["2"], knobs, [])
    task = Lower(grid.builds[0], tuple((grid.base | (own_flags or {})).items()))
    return task, task.run(grid.stablehlo, [])


def test_the_manuals_function_compiles_under_every_shipped_flag(tmp_path):
    """XLA ends the process at a name or a value that it does not know."""
    (tmp_path / "train.py").write_text(example("tune.md", "def build"))
    opcodes, version = ("while", "all-gather", "reduce-scatter", "all-reduce"), (99, 0)
    offered = [each for choice in flags.choices(opcodes, True, version, False) for each in choice.alternatives]
    offered += flags.for_each_setting(opcodes)
    task, lowering = lower(f"{tmp_path}/train.py:build", "remat=dots", "batch=2")
    assert (lowering.error, lowering.tokens, lowering.mixes_domains) == ("", 2 * 4096 * 16, False)
    every = tuple(pair for each in offered for pair in each.items())
    compiled = Compile(task.build, task.flags + every, lowering).run(b"", [])
    assert (compiled.error, compiled.name, compiled.facts.slop_factor) == ("", "jit_train_step", 120)


def test_a_failure_names_its_cause(tmp_path):
    assert re.fullmatch(r"small_step.py:\d+: ValueError: no such policy", lower(STEP, "fault=raises")[1].error)
    assert "xla_gpu_no_such_flag" in lower(STEP, own_flags={"xla_gpu_no_such_flag": "1"})[1].error
    unknown = lower(STEP, "colums=1")[1]
    assert unknown.is_input_error
    assert "unexpected keyword argument 'colums'" in unknown.error


def test_what_would_make_the_answer_untrue_is_noticed(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os\nfrom tests.studies.tune import small_step\nos.environ['XLA_FLAGS'] = ''\n"
        "def build(devices): return small_step.build(devices[::2] + devices[1::2])\n"
    )
    _, lowering = lower(f"{tmp_path}/train.py:build")
    assert (lowering.error, lowering.sets_flags, lowering.mixes_domains) == ("", True, True)
