"""Tunes with the real XLA:GPU compiler. Each point is a process of about two seconds."""

import re
import shlex
import signal
import subprocess
import sys
from importlib import metadata

import pytest

from autoreorder.studies.tune import flags
from tests.compiler.support import finish, needs_gpu_compiler, start_python
from tests.manual import example
from tests.studies.sweep.support import column, dask_cluster, doomed, read_rows
from tests.studies.tune.support import GATHERS, SCRIPT, STEP, tune

pytestmark = needs_gpu_compiler

OPTIONS = "--effort", "low", "--overlap", "free"
CLUSTERS = "--cluster", "dgx-h100", "--cluster", "gb200-nvl72", "--nodes", "2"
POINTS = *CLUSTERS, "--vary", "rows=4", "--", sys.executable, str(SCRIPT), "{rows}"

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
def local_rows(tmp_path_factory):
    return tune(tmp_path_factory.mktemp("local") / "rows.csv", "--workers", 2, *POINTS)


def test_a_script_is_tuned_over_two_kinds_of_gpu(local_rows):
    """Its tokens are 4 rows of 128 for each GPU. From JAX 0.12 on, XLA makes a gather of the first of two GEMMs."""
    gemms = 1 if metadata.version("jax") >= "0.12" else 2
    found = [[row[name] for name in ("cluster", "gpus", "tokens_per_step", "fits")] for row in local_rows]
    assert found == [["gb200-nvl72", "8", "4096", "true"], ["dgx-h100", "16", "8192", "true"]]
    assert column(local_rows, "hardware_flops") == [gemms * 2 * tokens * 2048 * 2048 for tokens in (4096, 8192)]
    assert column(local_rows, "tokens_per_gpu_second") == pytest.approx(
        [512e6 / us for us in column(local_rows, "output_step_us")]
    )
    assert [size // 50e9 for size in column(local_rows, "room_bytes")] == [3, 1]


def test_dask_gives_the_local_rows(local_rows, tmp_path):
    with dask_cluster(tmp_path / "elsewhere", workers=1) as client:
        assert tune(tmp_path / "rows.csv", "--scheduler", client.scheduler.address, *POINTS) == local_rows


def test_a_killed_tune_resumes(local_rows, tmp_path, capsys):
    output = tmp_path / "rows.csv"
    command = [sys.executable, "-c", doomed(1), "tune", "--workers", "1", "-o", output, *POINTS]
    assert subprocess.run(command, stderr=subprocess.PIPE, check=False).returncode == -signal.SIGKILL
    assert not output.exists()
    assert tune(output, "--workers", 1, *POINTS) == local_rows
    assert "1 of 2 points found in" in capsys.readouterr().err


def test_a_knob_reaches_the_command_as_one_argument_and_no_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = "$(touch made) `touch made` > made {nodes}"
    code = "import sys; sys.exit(repr(sys.argv[1:]))"
    (row,) = tune(
        "rows.csv", "--vary", f"word={value}", "--", sys.executable, "-c", code, "a={word}", "{gpus/4}", status=1
    )
    assert row["error"] == f"the job ended with status 1: {[f'a={value}', '2']}"
    assert not (tmp_path / "made").exists()


@pytest.fixture(scope="module")
def function(tmp_path_factory):
    """The rows, and what was printed."""
    output = tmp_path_factory.mktemp("function") / "rows.csv"
    points = STEP, "--nodes", "2", "--vary", "fault=none,crashes,raises", "--flag", f"{GATHERS}=1000000000", *OPTIONS
    command = [sys.executable, "-m", "autoreorder", "tune", *points, "--workers", "1", "-o", output]
    shown = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return read_rows(output), shown


@pytest.fixture(scope="module")
def job(function, tmp_path_factory):
    """Runs the answer's lines. Gives what XLA allocated in the job, and the job's StableHLO."""
    folder = tmp_path_factory.mktemp("dump")
    _, *exports, run = re.search(r"(?s)# With autoreorder.*?\n\n", function[1])[0].strip().splitlines()
    variables = dict(shlex.split(line)[1].split("=", 1) for line in exports)
    command = "-m", *shlex.split(run)[:-2], sys.executable, "-c", JOB
    allocated, _ = finish(start_python(*command, JAX_DUMP_IR_TO=str(folder), **variables))
    return allocated, *folder.glob("*jit_step_compile.mlir")


def test_a_failure_is_a_row_that_names_its_cause(function):
    _, crashed, raised = function[0]
    assert crashed["error"].startswith("the job was killed by signal 6")
    assert re.fullmatch(r"small_step.py:\d+: ValueError: no such policy", raised["error"])


def test_the_winners_allocation_is_xlas_also_in_the_job(function, job):
    winner = function[0][0]
    assert int(winner["confirmed_bytes"]) == job[0] == pytest.approx(int(winner["temporary_bytes"]), rel=0.001)


def test_the_jobs_stablehlo_gives_the_functions_figures(function, job, tmp_path, monkeypatch, capsys):
    """Also, a smaller pool leaves less room."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    given = "--flag", f"{GATHERS}=1000000000", "--tokens-per-step", 16 * 1024
    (row,) = tune(tmp_path / "rows.csv", job[1], *given, *OPTIONS)
    winner = function[0][0]
    assert row | {"fault": "none", "room_bytes": winner["room_bytes"]} == winner
    assert int(winner["room_bytes"]) - int(row["room_bytes"]) == pytest.approx(0.05 * 85.02e9, rel=0.001)
    assert set(re.findall(r"\w+FRACTION.*", capsys.readouterr().out)) == {"XLA_PYTHON_CLIENT_MEM_FRACTION=0.9"}


def test_the_manuals_function_compiles_under_every_shipped_flag(tmp_path, capsys):
    """XLA ends the process at a name or a value that it does not know. What would make the answer untrue is noticed."""
    spoiled = "\nimport os\nos.environ['XLA_FLAGS'] = ''\ndef mixed(d, **k): return build(d[::2] + d[1::2], **k)"
    (tmp_path / "train.py").write_text(example("tune.md", "def build") + spoiled)
    opcodes, version = ("while", "all-gather", "reduce-scatter", "all-reduce"), (99, 0)
    offered = [each for choice in flags.choices(opcodes, True, version, False) for each in choice.alternatives]
    every = dict(pair for each in offered + flags.for_each_setting(opcodes) for pair in each.items())
    given = [f"--flag={name}={value}" for name, value in every.items()]
    (row,) = tune(
        tmp_path / "rows.csv", f"{tmp_path}/train.py:mixed", "--nodes", 2, "--vary", "batch=2", *given, *OPTIONS
    )
    assert (row["error"], row["tokens_per_step"]) == ("", str(2 * 4096 * 16))
    warnings = capsys.readouterr().err
    assert "replaces XLA_FLAGS" in warnings
    assert "takes the devices out of their order" in warnings


def test_a_knob_that_the_function_lacks_ends_the_tune(tmp_path, capsys):
    tune(tmp_path / "rows.csv", STEP, "--vary", "colums=1,2", "--workers", 1, status=2)
    assert "unexpected keyword argument 'colums'" in capsys.readouterr().err
