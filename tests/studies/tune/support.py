from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from autoreorder import cli
from autoreorder.cli import studies
from autoreorder.compiler.mock_job import MockStep
from autoreorder.figures import Figures
from autoreorder.report.explain.compute import Compute
from autoreorder.studies.tune.worker import CompiledPoint
from tests.studies.sweep.support import read_rows

STEP = f"{Path(__file__).with_name('small_step.py')}:build"
SCRIPT = Path(__file__).with_name("train.py")
ROOM = 1000
GATHERS, SCATTERS = (f"xla_gpu_{kind}_combine_threshold_bytes" for kind in ("all_gather", "reduce_scatter"))
HOSTILE = "<img src=x onerror=alert`1`>"
REMAT = {
    "outcome": "edited",
    "gpu_bytes": 3_000_000_000,
    "host_bytes": 0,
    "recomputed_us": 2000,
    "values": [
        {"place": "gpu", "name": HOSTILE, "source": "model.py:7", "bytes": 3_000_000_000, "us": 5000},
        {"place": "again", "name": "norm", "source": "model.py:9", "bytes": 1000, "us": 2000},
    ],
}


def tune(output, *flags, status=0):
    assert cli.run(["tune", "-o", str(output), *map(str, flags)]) == status
    return read_rows(output) if status < 2 else None


def priced(xla_us, our_us, xla_bytes=100, our_bytes=100, waiting=0.5, **step):
    """The step has a million FLOPs, a fifth of them recomputed, and the GPUs do 10,000 in a microsecond."""
    compute = Compute(1e6, 2e5, 1e10, 0, 0, 0, 0)
    before, after = Figures(xla_us, waiting * xla_us, xla_bytes), Figures(our_us, waiting * our_us, our_bytes)
    usual = {"record": {"module": "jit_step", "remat": None}, "allocated_bytes": our_bytes, "room_bytes": ROOM}
    return CompiledPoint(before, after, our_us, compute=compute, step=MockStep(**usual | step))


class Formula:
    """A pool whose jobs are `price(knobs, flags)`. The knobs come with `cluster` and `nodes`."""

    capacity = 1

    def __init__(self, monkeypatch, price, opcodes=("all-gather", "reduce-scatter", "while")):
        self.price, self.opcodes = price, opcodes
        self.lowering = lambda knobs: {"tokens": 1000 * knobs.get("batch", 1)}
        self.tasks, self.compiled, self.worker_bytes = [], [], []
        monkeypatch.delenv("XLA_FLAGS", raising=False)
        monkeypatch.setattr(studies, "open_pool", lambda *_: self)

    def submit(self, packed, task):
        self.tasks.append(task)
        future = Future()
        future.set_result(self._run(task))
        return future

    def _run(self, task):
        knobs = task.setting.coordinates
        step = {"digest": repr(knobs), "jax_version": "0.11.2", "gpus": 8 * knobs["nodes"]} | self.lowering(knobs)
        if "error" in step:
            return CompiledPoint(error=step["error"])
        if step["digest"] == task.known:
            return CompiledPoint(step=MockStep(digest=task.known))
        self.compiled.append(task)
        found = self.price(knobs, task.flags)
        return replace(found, step=replace(found.step, opcodes=self.opcodes, resident_bytes=1 << 30, **step))

    def fit(self, worker_bytes):
        self.worker_bytes.append(worker_bytes)

    def close(self):
        pass
