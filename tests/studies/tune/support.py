from concurrent.futures import Future
from pathlib import Path

from autoreorder import cli
from autoreorder.cli import tune_command
from autoreorder.job.compile_facts import Facts
from autoreorder.report.explain.compute import Compute
from autoreorder.report.findings import Figures
from autoreorder.studies.tune.compiles import Compile, Compiled, Confirm, Confirmation, Lower, Lowering
from autoreorder.studies.tune.flags import BASE
from autoreorder.studies.tune.pricing import Priced
from tests.studies.sweep.support import read_rows

STEP = f"{Path(__file__).with_name('small_step.py')}:build"
ROOM = 1000
GATHERS, SCATTERS = (f"xla_gpu_{kind}_combine_threshold_bytes" for kind in ("all_gather", "reduce_scatter"))


def tune(output, *flags, status=0):
    assert cli.run(["tune", *map(str, flags), "-o", str(output)]) == status
    return read_rows(output) if status < 2 else None


def priced(xla_us, our_us, xla_bytes=100, our_bytes=100, waiting=0.5):
    """The step has a million FLOPs, a fifth of them recomputed, and the GPUs do 10,000 in a microsecond."""
    compute = Compute(1e6, 2e5, 1e10, 0, 0, 0, 0)
    before, after = Figures(xla_us, waiting * xla_us, xla_bytes), Figures(our_us, waiting * our_us, our_bytes)
    return Priced(before, after, our_us, compute=compute, room_bytes=ROOM)


class Formula:
    """A pool whose compiler and search are `price(knobs, flags)`. Points of equal price are one module."""

    capacity = 1

    def __init__(self, monkeypatch, price, opcodes=("all-gather", "reduce-scatter", "while")):
        self.price, self.opcodes = price, opcodes
        self.lowering = lambda knobs: {"tokens": 1000 * knobs.get("batch", 1)}
        self.confirmation = lambda found: Confirmation(temporary_bytes=found.output.temporary_bytes)
        self.tasks, self.worker_bytes, self._modules = [], [], {}
        monkeypatch.delenv("XLA_FLAGS", raising=False)
        monkeypatch.setattr(tune_command, "open_pool", lambda *_: self)

    def count(self, kind):
        return sum(type(task) is kind for task in self.tasks)

    def submit(self, packed, task, warm_start):
        self.tasks.append(task)
        future = Future()
        future.set_result(self._run(task))
        return future

    def _run(self, task):
        if not isinstance(task, Lower | Compile):
            return self._modules[task.subject]
        knobs = dict(task.build.knobs)
        if isinstance(task, Lower):
            usual = {"digest": repr(knobs), "nodes": task.build.nodes, "jax_version": "0.11.2"}
            return Lowering(**usual | self.lowering(knobs))
        found = self.price(knobs, {name: value for name, value in task.flags if name not in BASE})
        if isinstance(task, Confirm):
            return self.confirmation(found)
        self._modules[repr(found)] = found
        facts = Facts("gpu", "0.11.2", rematerializes=False)
        module = {"module": "AA==", "digest": repr(found), "name": "jit_step", "opcodes": self.opcodes}
        return Compiled(resident_bytes=1 << 30, facts=facts, **module)

    def fit(self, worker_bytes):
        self.worker_bytes.append(worker_bytes)

    def close(self):
        pass
