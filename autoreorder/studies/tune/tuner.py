"""Takes points to the runner, and keeps those that have been tried."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from autoreorder.errors import InputError
from autoreorder.studies.runner import Runner
from autoreorder.studies.tune.flags import DEFAULTS, XlaFlags
from autoreorder.studies.tune.grid import Grid
from autoreorder.studies.tune.points import TunePoint
from autoreorder.studies.tune.worker import Compile, CompiledPoint, Setting

Wish = tuple[Setting, XlaFlags]

_UNMEASURED_WORKER_BYTES = 4 << 30  # until a compile has shown what this step takes
_WORKER_PER_JOB = 2  # of the job's peak: for the worker beside it, and for settings that need more


class Tuner:
    def __init__(self, grid: Grid, runner: Runner[CompiledPoint]) -> None:
        self.saved_count = 0  # of the points that an earlier run had compiled
        self._grid, self._runner, self._program = grid, runner, replace(grid.program, stablehlo=b"")
        self._points: dict[tuple[Setting, str], TunePoint] = {}
        self._digests: dict[Setting, str] = {}  # of the steps as they lower in this run
        self._peak_bytes = 0
        runner.pool.fit(_UNMEASURED_WORKER_BYTES)

    @property
    def points(self) -> list[TunePoint]:
        """In the order in which they were tried."""
        return list(self._points.values())

    def evaluate(self, wishes: Iterable[Wish]) -> list[TunePoint]:
        """Each is tried once, however often it is asked for."""
        grid = self._grid
        asked = [
            Compile(self._program, setting, grid.base, self._differences(flags), grid.options, grid.environment)
            for setting, flags in wishes
        ]
        tasks = [each for each in asked if (each.setting, each.key) not in self._points]
        found = self._still_true(tasks)
        found |= self._compute([each for each in tasks if each.key not in found])
        self._points |= {
            (each.setting, each.key): TunePoint(each.setting, each.flags, found[each.key]) for each in tasks
        }
        return [self._points[each.setting, each.key] for each in asked]

    def _still_true(self, tasks: Sequence[Compile]) -> dict[str, CompiledPoint]:
        """One job for each setting shows whether its step is the saved one. If not, that job goes on to compile it."""
        saved = self._runner.saved(tasks)
        unseen = {each.setting: each for each in tasks if each.key in saved and each.setting not in self._digests}
        checked = self._compute([replace(each, known=saved[each.key].step.digest) for each in unseen.values()])
        digests = {each.key: self._digests.get(each.setting) for each in tasks}
        true = {key: each for key, each in saved.items() if each.step.digest == digests[key]}
        self.saved_count += len(true)
        return {key: each for key, each in checked.items() if each.output or each.error} | true

    def _compute(self, tasks: Sequence[Compile]) -> dict[str, CompiledPoint]:
        found = self._runner.compute(tasks, lambda _: self._grid.program.stablehlo, self._on_done)
        self._digests |= {each.setting: digest for each in tasks if (digest := found[each.key].step.digest)}
        return found

    def _on_done(self, compiled: CompiledPoint) -> None:
        if compiled.step.is_input_error:
            raise InputError(compiled.error)
        if compiled.step.resident_bytes > self._peak_bytes:
            self._peak_bytes = compiled.step.resident_bytes
            self._runner.pool.fit(_WORKER_PER_JOB * self._peak_bytes)

    def _differences(self, flags: XlaFlags) -> XlaFlags:
        return {name: value for name, value in flags.items() if value != self._grid.base.get(name, DEFAULTS.get(name))}


def with_model_flops(points: Sequence[TunePoint], flops: float | None, tokens: int | None) -> list[TunePoint]:
    """A model's FLOPs go with its tokens. `tokens` are those of the step that has `flops`."""
    if not flops:
        return list(points)
    if not tokens and len({each.tokens for each in points} - {None}) > 1:
        raise InputError("the steps differ in their tokens: say with --tokens-per-step which one has --model-flops")
    return [
        replace(each, model_flops=flops * (each.tokens / tokens if each.tokens and tokens else 1)) for each in points
    ]
