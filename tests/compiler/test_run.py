"""`autoreorder run`. AUTOREORDER_TEST_JOB_PYTHON may name a Python that has JAX and protobuf 7, and nothing of ours."""

import ast
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import autoreorder.jax
from autoreorder import job as jobs_side
from tests.compiler.support import TARGET, finish, free_port, needs_gpu_compiler, needs_hook, start_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and /proc")

FOREIGN_PYTHON = os.environ.get("AUTOREORDER_TEST_JOB_PYTHON")
PYTHON = FOREIGN_PYTHON or sys.executable
GPU_JOB = (PYTHON, Path(__file__).parent / "gpu_job.py", TARGET)
OPTIONS = ("--effort", "low", "--memory-limit", "none")
UNHOOKED = "the job ended without reaching the hook"


def start(*words, **environment):
    return start_python("-m", "autoreorder", "run", *words, **environment)


def ended(*words, **environment):
    process = start(*words, **environment)
    output, errors = process.communicate(timeout=600)
    return process.returncode, output, errors


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_for(find):
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def worker_of(job):
    """Its child, once that runs our code."""
    assert job.poll() is None, job.stderr.read()
    for child in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
        if b"compiler.worker" in command_line(child):
            return int(child)
    return None


def command_line(pid):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def test_the_job_has_our_process_its_own_words_and_status_and_no_setting_of_ours(monkeypatch, cache_folder):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    script = 'echo "$$ $* [$OPENBLAS_NUM_THREADS]"; yes | head -1; echo "${PIPESTATUS[0]}"; exit 7'
    job = start("--", "bash", "-c", script, "bash", "--help", "--version", "--effort", "--")
    output, errors = job.communicate(timeout=60)
    assert job.returncode == 7
    assert output.splitlines() == [f"{job.pid} --help --version --effort -- []", "y", str(128 + signal.SIGPIPE)]
    assert errors.count(UNHOOKED) == 1
    assert not list(cache_folder.iterdir())


def test_a_signal_ends_the_job_as_it_would_without_us():
    assert ended("--", "sh", "-c", "kill -TERM $$")[0] == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--cluster", "none-such", "--", "echo", "started"], "none-such"),
        (["--only", "(", "--", "echo", "started"], "regular expression"),
        (["--record", "no/folder/log.jsonl", "--", "echo", "started"], "no folder"),
        (["--profile=-", "--", "echo", "started"], "a stream cannot be used"),
        (["--", "no-such-command"], "no such command"),
        ([], "two hyphens"),
    ],
)
def test_bad_options_stop_it_before_the_job_starts(words, cause):
    status, output, errors = ended(*words)
    assert (status, output) == (2, "")
    assert cause in errors
    assert UNHOOKED not in errors


def test_the_users_sitecustomize_runs_and_jax_is_not_imported_for_the_job(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs = True")
    script = "import json, sitecustomize, sys; print(json.dumps([sitecustomize.theirs, 'jax' in sys.modules]))"
    found, errors = finish(start("--", PYTHON, "-c", script, PYTHONPATH=str(tmp_path)))
    assert found == [True, False]
    assert errors.count(UNHOOKED) == 1


def test_the_off_switch_leaves_the_job_as_it_is():
    status, output, errors = ended("--", "sh", "-c", "echo [$AUTOREORDER_LAUNCH]", AUTOREORDER_DISABLE="1")
    assert (status, output) == (0, "[]\n")
    assert "the job runs without autoreorder" in errors


def test_open_mpi_is_told_to_take_the_hook_to_other_hosts(tmp_path):
    for name in ("mpirun", "ompi_info"):
        (tmp_path / name).write_text('#!/bin/sh\necho "$@"')
        (tmp_path / name).chmod(0o755)
    assert ended("--", tmp_path / "mpirun", "-n", "2")[1] == "-x AUTOREORDER_LAUNCH -x PYTHONPATH -n 2\n"


def test_a_jax_that_cannot_be_hooked_fails_the_compile(tmp_path):
    sources = {
        "jax/__init__.py": "import jax._src.compiler\n__version__, __version_info__ = '0.10.2', (0, 10, 2)",
        "jax/_src/compiler.py": "def compile_or_get_cached(): pass",
        "jaxlib/__init__.py": "",
        "jaxlib/version.py": "__version__ = '0.10.2'",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = "import jax; print('imported'); jax._src.compiler.compile_or_get_cached()"
    status, output, errors = ended("--", PYTHON, "-c", script, PYTHONPATH=str(tmp_path))
    assert (status, output) == (1, "imported\n")
    assert "0.11.2 or newer, and so Python 3.12, but this is JAX 0.10.2" in errors


def test_the_jobs_side_imports_only_itself_the_standard_library_and_what_jax_needs():
    imported = set()
    for path in Path(jobs_side.__path__[0]).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                imported |= {getattr(node, "module", each.name).partition(".")[0] for each in node.names}
    assert imported - sys.stdlib_module_names == {"jax", "jaxlib", "numpy"}


@needs_hook
def test_a_script_that_installs_takes_over_until_it_uninstalls(tmp_path):
    script = """if True:
        import json, jax, numpy, autoreorder.jax
        with autoreorder.jax.install() as installed:
            jax.jit(jax.numpy.sin)(numpy.ones(2))
        jax.jit(jax.numpy.cos)(numpy.ones(2))
        print(json.dumps([each["module"] for each in installed.records]))
    """
    found, errors = finish(start("--record", tmp_path / "log", "--", sys.executable, "-c", script))
    assert found == ["jit_sin"]
    assert [each["module"] for each in records(tmp_path / "log")] == ["jit_cos"]
    assert "whose options replace those of `autoreorder run`" in errors


@needs_gpu_compiler
def test_a_job_with_nothing_of_ours_gets_the_module_that_install_gives(jax, tmp_path):
    from tests.compiler import gpu_job

    in_a_script = ("sh", "-c", 'cd / && "$@"; exit', "sh")
    job = start(*OPTIONS, "--record", tmp_path / "log", "--", *in_a_script, *GPU_JOB)
    stock = gpu_job.instructions(gpu_job.lowered(TARGET).compile(gpu_job.FLAGS))
    with autoreorder.jax.install(effort="low", memory_limit="none", cache=False) as installed:
        ours = gpu_job.instructions(gpu_job.lowered(TARGET).compile(gpu_job.FLAGS))
    found, errors = finish(job)
    assert found["module"] == ours != stock
    assert records(tmp_path / "log") == installed.records
    assert installed.records[0]["outcome"] == "reordered"
    assert found["imported"] == []
    assert UNHOOKED not in errors
    if FOREIGN_PYTHON:
        assert not found["has_autoreorder"]
        assert int(found["protobuf"].partition(".")[0]) >= 7


@needs_gpu_compiler
def test_two_processes_agree_and_search_once_and_a_restart_searches_never(tmp_path):
    modules = []
    for _ in ("first", "restart"):
        words = (*OPTIONS, "--check-hosts", "--record", tmp_path / "log", "--", *GPU_JOB, free_port())
        for found, errors in map(finish, [start(*words, process) for process in (0, 1)]):
            modules.append(found["module"])
            assert "warning" not in errors
    assert modules == [modules[0]] * 4
    assert sorted(each["outcome"] for each in records(tmp_path / "log")) == ["reordered", *["replayed"] * 3]


@needs_gpu_compiler
def test_killing_our_process_fails_the_job():
    job = start(*OPTIONS, "--", *GPU_JOB)
    os.kill(wait_for(lambda: worker_of(job)), signal.SIGKILL)
    output, errors = job.communicate(timeout=60)
    assert (job.returncode, output) == (1, "")
    assert "autoreorder's process was killed by signal 9" in errors


@needs_gpu_compiler
def test_killing_the_job_ends_our_process(cache_folder):
    job = start(*OPTIONS, "--", *GPU_JOB)
    worker = wait_for(lambda: worker_of(job))
    wait_for(lambda: list(cache_folder.glob("*.lock")))  # it has the module, and is about to search
    job.kill()
    job.communicate()
    wait_for(lambda: not command_line(worker))
    assert not list(cache_folder.glob("*.result"))


@needs_gpu_compiler
def test_a_file_that_changes_under_a_running_job_fails_the_compile(tmp_path):
    cluster = tmp_path / "ours.toml"
    cluster.write_text('extends = "dgx-h100"\n')
    edit_first = ("sh", "-c", 'echo "nic_gbit_per_gpu = 25" >> "$0"; exec "$@"', cluster)
    status, _, errors = ended("--cluster", cluster, "--", *edit_first, *GPU_JOB)
    assert status == 1
    assert "is not as it was when `autoreorder run` started" in errors
