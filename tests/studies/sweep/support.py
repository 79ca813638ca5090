import csv
import json
import shlex
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from autoreorder import cli
from autoreorder.cli import studies
from tests.manual import examples
from tests.report.explain import samples

# The transfer is of 100 MB. With one GPU a node, it crosses the network.
STEP = samples.Sample(
    samples.POOR_ORDER.entry.replace(" A ", " u16[2000,25000]{1,0} "), {"move": 1, "side": 2000, "join": 100}
)
FREE_OVERLAP = "kernel_gap_us = 0\nrank_wait_us = 0\nnetwork_overlap_kernel = 1.0\nnetwork_overlap_collective = 1.0\n"
TWO_NODES = f'extends = "dgx-h100"\ngpus_per_node = 1\n{FREE_OVERLAP}'


def arguments(folder, sample=STEP):
    (folder / "pair.toml").write_text(TWO_NODES)
    return [*sample.save(folder)[:3], "--cluster", str(folder / "pair.toml"), "--effort", "low"]


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def sweep(output, *flags, status=0):
    assert cli.run(["sweep", *map(str, flags), "-o", str(output)]) == status
    return read_rows(output)


def column(rows, name):
    return [float(row[name]) for row in rows]


def run_in_this_process(monkeypatch):
    """Spares a test the start of workers. Returns the list to which each job is added as it runs."""
    jobs = []

    class Pool:
        capacity = 1

        def submit(self, packed, job):
            jobs.append(job)
            future = Future()
            try:
                future.set_result(job.run(packed))
            except MemoryError as error:
                future.set_exception(error)
            return future

        def should_retry(self, error, tries):
            return False

        def close(self):
            pass

    monkeypatch.setattr(studies, "open_pool", lambda *_: Pool())
    return jobs


def doomed(count):
    """The command line as a program, killed outright as soon as it has saved that many files."""
    return f"""
import os, signal
from autoreorder import cli
from autoreorder.store import Store

def save(self, *point, save=Store.save):
    save(self, *point)
    if len(os.listdir(self.folder)) == {count}:
        os.kill(os.getpid(), signal.SIGKILL)

Store.save = save
cli.main()
"""


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def documented(start):
    (line,) = (line for line in "".join(examples("tune.md", "sh")).splitlines() if line.startswith(start))
    return line


@contextmanager
def dask_cluster(folder, workers):
    """The manual's commands, on a free port, in an empty folder. With no nanny, a killed worker stays dead."""
    distributed = pytest.importorskip("distributed")
    folder.mkdir()
    with ExitStack() as stack:

        def start(line, *more):
            assert "--host 127.0.0.1" in line
            process = subprocess.Popen([sys.executable, "-m", *shlex.split(line), *more], cwd=folder)
            stack.callback(process.wait)
            stack.callback(process.kill)

        def address():
            with suppress(OSError, ValueError):
                return json.loads((folder / "scheduler.json").read_text())["address"]

        start(documented("dask scheduler").replace("--port 8786", "--port 0"), "--scheduler-file", "scheduler.json")
        worker = documented("dask worker").replace("tcp://127.0.0.1:8786", until(address))
        for _ in range(workers):
            start(worker, "--no-nanny", "--local-directory", ".")
        client = stack.enter_context(distributed.Client(address(), set_as_default=False))
        until(lambda: len(client.nthreads()) == workers)
        yield client
