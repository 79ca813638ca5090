"""`run --trial` in a real job. On the CPU, only less memory is a reason for another order."""

import json
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest

from autoreorder.cli import run
from cost_models import load_cluster
from tests.compiler.support import finish, free_port, needs_hook, start_python

pytestmark = needs_hook
SCRIPT = Path(__file__).parent / "training.py"
OPTIONS = ("--trial", "--minimize", "memory", "--max-slowdown", "1000%", "--effort", "low", "--only", "train_step")


@cache
def plain_losses():
    return finish(start_python(SCRIPT, "jit", "none"))[0]["losses"]


@pytest.fixture
def start(tmp_path):
    def start(*words, options=(), cache="cache", **environment):
        launcher = ("-m", "autoreorder", "run", *OPTIONS, *options, "--record", tmp_path / "records")
        environment["AUTOREORDER_CACHE_DIR"] = str(tmp_path / cache)
        return start_python(*launcher, "--", sys.executable, SCRIPT, *words, **environment)

    return start


def trials(folder):
    found = [json.loads(line)["trial"] for line in (folder / "records").read_text().splitlines()]
    (folder / "records").rename(folder / "read")
    return [each for each in found if each]


def test_a_faster_order_stays_and_a_restart_runs_no_trial(start, tmp_path, capsys):
    printed, log = finish(start("aot", "slow-xla"))
    (trial,) = trials(tmp_path)
    assert (printed["losses"], printed["is_ours"]) == (plain_losses(), True)
    assert (trial["used"], trial["same_bits"], trial["unrepeatable"]) == ("ours", True, [])
    assert trial["our_step_us"] < 1e5 < trial["xla_step_us"]
    assert "measured on 2 CPUs: XLA" in log
    assert "; the same bits; ours is used" in log

    assert run(["compare", str(tmp_path / "read"), "--json"]) == 0
    assert [each["trial"] for each in json.loads(capsys.readouterr().out)["trials"]] == [trial]

    printed, log = finish(start("aot", "slow"))
    assert (printed["is_ours"], trials(tmp_path)) == (True, [trial | {"is_recalled": True}])
    assert "a trial begins" not in log


def test_a_slower_order_loses_and_a_restart_takes_xlas_from_jaxs_cache(start, tmp_path):
    cached = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    printed, _ = finish(start("aot", "slow", **cached))
    assert (printed["losses"], printed["is_ours"], trials(tmp_path)[0]["used"]) == (plain_losses(), False, "xla")
    for _ in range(2):
        printed, log = finish(start("aot", "none", **cached))
        assert (printed["losses"], trials(tmp_path)[0]["used"]) == (plain_losses(), "xla")
        assert "reordered" not in log
        assert "a trial begins" not in log


def test_other_bits_are_caught_and_fail_a_strict_job(start, tmp_path):
    printed, log = finish(start("jit", "wrong"))
    (trial,) = trials(tmp_path)
    assert printed["losses"] == plain_losses()
    assert (trial["used"], trial["same_bits"], trial["differing"]) == ("xla", False, ["result[0]['weights'][1]"])
    assert trial["difference"] == pytest.approx(0.5 / 1.5)
    assert "warning: jit_train_step: measured" in log

    strict = start("jit", "wrong", options=["--strict"])
    assert "promised the same bits. With `strict`, that is an error" in strict.communicate(timeout=600)[1]
    assert strict.returncode == 1


def test_a_second_search_with_measured_durations_may_win(start, tmp_path):
    """The script has the CPU traced as a GPU would be, and then makes each kernel take 1 ms."""
    printed, _ = finish(start("aot", "mispredicted", options=["--dump-to", tmp_path / "dump"]))
    (trial,) = trials(tmp_path)
    assert (printed["losses"], printed["is_ours"]) == (plain_losses(), False)
    assert (trial["used"], trial["is_refined"], trial["same_bits"]) == ("ours", True, True)
    assert "cost_us" in (tmp_path / "dump/jit_train_step.profile.pbtxt").read_text()
    assert load_cluster(tmp_path / "dump/jit_train_step.cluster.toml").gpu == "H100"
    finish(start("aot", "none"))
    restarted = json.loads((tmp_path / "records").read_text().splitlines()[-1])
    assert restarted["output"]["step_us"] == trial["predicted_our_step_us"] > 1000


def test_under_another_remat_policy_other_bits_are_only_measured(start, tmp_path):
    _, log = finish(start("jit", "wrong-edited", options=["--strict"]))
    (trial,) = trials(tmp_path)
    assert (trial["used"], trial["same_bits"], trial["predicted_xla_step_us"]) == ("ours", False, 7)
    assert "other bits, as --remat allows" in log


def test_what_xla_does_not_repeat_is_left_out(start, tmp_path):
    assert finish(start("jit", "varying"))[0]["losses"] == plain_losses()
    (trial,) = trials(tmp_path)
    assert (trial["used"], trial["same_bits"], trial["unrepeatable"]) == ("ours", True, ["result[0]['weights'][1]"])


def test_ours_is_timed_alone_where_xlas_does_not_fit(start, tmp_path):
    """This job also has a mesh set, and weights in a layout of its own, in which they must come back."""
    printed, log = finish(start("jit", "no-room"))
    (trial,) = trials(tmp_path)
    assert (printed["losses"], trial["used"], trial["xla_step_us"]) == (pytest.approx(plain_losses()), "ours", None)
    assert trial["same_bits"] is None
    assert "timed alone, as XLA's cannot run: it needs 90 GB" in log


def test_no_callback_happens_twice(start, tmp_path):
    assert finish(start("jit", "callback"))[0]["callbacks"] == 4
    assert "callbacks" in trials(tmp_path)[0]["skipped"]


@pytest.mark.parametrize(("way", "fault", "same_bits"), [("jit", "slow", True), ("aot", "wrong", False)])
def test_two_processes_take_one_verdict(start, tmp_path, way, fault, same_bits):
    """Only the second process sees the fault. It then restarts on a new host, which has no memory of the verdict."""
    for caches in ["ab", "ac"] if same_bits else ["ab"]:
        port, options = free_port(), ["--no-check-hosts"] * same_bits
        for each in [start(way, fault, port, at, options=options, cache=name) for at, name in enumerate(caches)]:
            assert finish(each)[0]["losses"] == plain_losses()
        first, second = trials(tmp_path)
        assert first == second
        assert (first["used"], first["same_bits"]) == ("xla", same_bits)


def test_a_process_with_no_device_in_the_step_holds_no_trial(start, tmp_path):
    port = free_port()
    processes = [start("jit", "idle", port, number, cache=f"cache{number}") for number in range(2)]
    assert [finish(each)[0]["losses"] for each in processes] == [pytest.approx(plain_losses()), []]
    assert [each["devices"] for each in trials(tmp_path)] == [1]


@pytest.mark.skipif(metadata.version("jax") < "0.12", reason="on 0.11, sharing a binary hangs this job without us too")
def test_hosts_that_share_one_binary_hold_no_trial(start, tmp_path):
    port, shared = free_port(), {"JAX_SHARE_BINARY_BETWEEN_HOSTS": "1", "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    for each in [start("jit", "none", port, number, **shared) for number in range(2)]:
        assert finish(each)[0]["losses"] == plain_losses()
    assert "jax_share_binary_between_hosts" in trials(tmp_path)[0]["skipped"]
