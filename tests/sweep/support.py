import csv
from concurrent.futures import Future
from pathlib import Path

from autoreorder import cli
from autoreorder.cli import sweep_commands
from tests.explain import samples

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

        def submit(self, packed, job, warm_start):
            jobs.append(job)
            future = Future()
            try:
                future.set_result(job.run(packed, warm_start))
            except MemoryError as error:
                future.set_exception(error)
            return future

        def should_retry(self, error, tries):
            return False

        def close(self):
            pass

    monkeypatch.setattr(sweep_commands, "open_pool", lambda *_: Pool())
    return jobs
