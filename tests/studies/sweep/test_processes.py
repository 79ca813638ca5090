"""Real processes, some of them killed: local workers, the sweep itself, and a Dask cluster on the loopback address."""

import multiprocessing
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from autoreorder import cli
from autoreorder.studies import pools, runner
from tests.studies.sweep.support import arguments, dask_cluster, doomed, run_in_this_process, sweep, until

AXES = "--vary", "nic_gbit_per_gpu=50,100,200,400,800", "--memory-limit", "input,1MB"  # five of the ten points fail


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    return *arguments(tmp_path_factory.mktemp("inputs")), *AXES


@pytest.fixture(scope="module")
def local_rows(given, tmp_path_factory):
    rows = sweep(tmp_path_factory.mktemp("local") / "rows.csv", *given, "--workers", 2)
    assert [bool(row["error"]) for row in rows] == [False, True] * 5
    return rows


def test_a_killed_sweep_resumes(given, local_rows, tmp_path, monkeypatch):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", doomed(4), "sweep", *given, "--workers", "1", "-o", tmp_path / "rows.csv"]
    process = subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as reader:
        while chunk := reader.read(4096):  # it ends only when the orphaned worker has ended too
            shown += chunk
    assert process.wait() == -signal.SIGKILL
    assert b"8 points" in shown  # the progress bar
    assert not (tmp_path / "rows.csv").exists()
    jobs = run_in_this_process(monkeypatch)
    assert sweep(tmp_path / "rows.csv", *given) == local_rows
    assert len(jobs) == 6


def test_a_killed_local_worker_is_replaced(given, local_rows, tmp_path, monkeypatch):
    others, wait, victims = set(multiprocessing.active_children()), runner.wait, []

    def killing(*futures, **named):
        if not victims:
            victims.extend(set(multiprocessing.active_children()) - others)
            victims[0].kill()
        return wait(*futures, **named)

    monkeypatch.setattr(runner, "wait", killing)
    assert sweep(tmp_path / "rows.csv", *given, "--workers", 1) == local_rows


def test_a_worker_with_other_code_refuses():
    with pytest.raises(RuntimeError, match="differ in autoreorder's code"):
        pools.run_task(b"", None, "another digest")


@pytest.fixture
def dask_client(tmp_path):
    with dask_cluster(tmp_path / "elsewhere", workers=2) as client:
        yield client


def test_dask_gives_the_local_rows_also_when_a_worker_is_killed(dask_client, given, local_rows, tmp_path, monkeypatch):
    flags = *given, "--scheduler", dask_client.scheduler.address
    assert sweep(tmp_path / "whole.csv", *flags) == local_rows

    pids, frozen = dask_client.run(os.getpid), []
    submit, wait = pools.DaskPool.submit, runner.wait

    def freezing(pool, packed, job):
        """Once a point is done, both workers stop, so that one is sure to die with work in hand."""
        if job.anchor and not frozen:
            frozen.extend(pids.values())
            for pid in frozen:
                os.kill(pid, signal.SIGSTOP)
        return submit(pool, packed, job)

    def killing(*futures, **named):
        if frozen and len(pids) == 2:
            busy = until(lambda: [address for address, tasks in dask_client.processing().items() if tasks])
            os.kill(pids.pop(busy[0]), signal.SIGKILL)
            os.kill(*pids.values(), signal.SIGCONT)
        return wait(*futures, **named)

    monkeypatch.setattr(pools.DaskPool, "submit", freezing)
    monkeypatch.setattr(runner, "wait", killing)
    assert sweep(tmp_path / "killed.csv", *flags) == local_rows
    assert list(dask_client.nthreads()) == list(pids)
    assert len(pids) == 1


def test_no_scheduler_answers(given, tmp_path, monkeypatch, capsys):
    pytest.importorskip("distributed")
    monkeypatch.setattr(pools, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert cli.run(["sweep", *given, "--scheduler", address, "-o", str(tmp_path / "rows.csv")]) == 2
    assert f"{address}: no Dask scheduler answers there" in capsys.readouterr().err


def test_without_dask_the_extra_is_named(given, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert cli.run(["sweep", *given, "--scheduler", "127.0.0.1:0", "-o", str(tmp_path / "rows.csv")]) == 2
    assert "pip install '.[dask]'" in capsys.readouterr().err
