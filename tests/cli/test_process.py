"""What only a real process shows: signals, failing writes, and the order of imports."""

import json
import os
import signal
import subprocess
import sys

import pytest

import autoreorder
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals, limits and /dev/full")
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}
MAIN = "\nfrom autoreorder.cli import main\nraise SystemExit(main())"


def child(setup, line="", **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([sys.executable, "-c", setup + MAIN, *line.split()], text=True, **streams)


def finished(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


# The search says when it is under way, and goes on only once the signal has arrived.
PAUSED = """
import sys
from autoreorder import api

def optimize(module, real=api.optimize, **options):
    def progress(share):
        if not options["stop"].is_set():
            print("searching", file=sys.stderr, flush=True)
            options["stop"].wait(60)

    return real(module, **options | {"progress": progress})

api.optimize = optimize
"""


def test_ctrl_c_writes_the_best_order_so_far(folder):
    source = tiny.FOLDER.parent / "benchmarks" / "modules" / "gpt_fsdp_tp_32.hlo.xz"
    process = child(PAUSED, f"optimize {source} --effort high -o out.hlo --json")
    assert process.stderr.readline().startswith("searching")
    process.send_signal(signal.SIGINT)
    status, out, err = finished(process)
    result = json.loads(out)
    assert (status, result["interrupted"], "Traceback" in err) == (0, True, False)
    assert result["output"]["step_us"] < result["input"]["step_us"]
    written = autoreorder.load("out.hlo")
    assert autoreorder.check(autoreorder.load(source), written) == []
    assert autoreorder.analyze(written).step_us == result["output"]["step_us"]


def test_a_write_that_fails_half_way_leaves_the_old_file_whole(folder):
    autoreorder.optimize(autoreorder.load("m.hlo"), profile="m.pbtxt")  # compiled code is cached before the limit
    (folder / "out.hlo").write_text("precious")
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    outcome = finished(child(full, "optimize m.hlo --profile m.pbtxt -o out.hlo"))
    assert outcome == (2, "", "error: out.hlo: cannot be written: File too large\n")
    assert (folder / "out.hlo").read_text() == "precious"
    assert sorted(os.listdir()) == ["m.hlo", "m.pbtxt", "out.hlo"]


def test_a_full_or_closed_standard_output_gives_no_traceback(folder):
    with open("/dev/full", "w") as full:
        status, _, err = finished(child("", "clusters", stdout=full))
    assert (status, err) == (2, "error: standard output: cannot be written: No space left on device\n")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert finished(child("", "clusters", stdout=closed)) == (141, None, "")


def test_a_short_write_to_unbuffered_output_is_a_failure(folder):
    autoreorder.optimize(autoreorder.load("m.hlo"), profile="m.pbtxt")
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    with open("out.hlo", "w") as out:
        process = child(full, "optimize m.hlo --profile m.pbtxt -o -", stdout=out, env=os.environ | UNBUFFERED)
    status, _, err = finished(process)
    assert (status, err.splitlines()[0]) == (2, "error: standard output: cannot be written: File too large")


def test_a_log_is_added_to_and_an_ascii_terminal_gets_escapes(folder):
    (folder / "job.log").write_text("earlier\n")
    (folder / "caf\u00e9.toml").write_text('extends = "dgx-h100"')
    with open("job.log", "a") as log:
        line = "analyze m.hlo --cluster caf\u00e9.toml --export-profile /dev/stdout"
        status, _, _ = finished(child("", line, stdout=log, env=os.environ | {"PYTHONIOENCODING": "ascii"}))
    text = (folder / "job.log").read_text()
    assert (status, text.startswith("earlier\ncosts {"), "caf\\xe9" in text) == (0, True, True)


@pytest.mark.parametrize(
    ("descriptor", "line", "message"),
    [(0, "analyze -", "standard input: cannot be read"), (1, "clusters", "standard output: cannot be written")],
)
def test_a_closed_stream_is_named(descriptor, line, message):
    status, _, err = finished(child("", line, preexec_fn=lambda: os.close(descriptor)))
    assert (status, err.count("\n"), message in err) == (2, 1, True)


@pytest.mark.parametrize(
    ("error", "message"), [("MemoryError", "error: out of memory"), ("OSError('no library')", "error: no library\n")]
)
def test_a_lack_of_memory_or_of_a_library_is_named(error, message):
    failing = f"from autoreorder import api\ndef load(_): raise {error}\napi.load = load"
    status, _, err = finished(child(failing, "analyze m.hlo"))
    assert (status, err[: len(message)], err.count("\n")) == (2, message, 1)


@pytest.mark.parametrize("first", ["highspy, pulp", "ortools.sat.python.cp_model"])
def test_both_exact_solvers_work_in_one_process_whichever_is_imported_first(folder, first):
    """Some releases of the two ship clashing copies of libhighs."""
    setup = f"""
import {first}
import highspy, pulp, ortools.sat.python.cp_model, autoreorder
for solver in ("milp", "cp-sat"):
    options = {{"profile": "m.pbtxt", "overlap": "free", "solver": solver}}
    print(autoreorder.optimize(autoreorder.load("m.hlo"), **options).output.step_us)
raise SystemExit
"""
    assert finished(child(setup)) == (0, "11.0\n11.0\n", "")


def test_help_imports_no_solver():
    setup = "import atexit, sys\natexit.register(lambda: print({'numba', 'ortools', 'pulp'} & set(sys.modules)))"
    status, out, _ = finished(child(setup, "optimize --help"))
    assert (status, "--memory-limit" in out, out.splitlines()[-1]) == (0, True, "set()")
