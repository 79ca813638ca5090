"""Takes points through their tasks, on the sweep's runner: each is lowered, compiled, and searched if it is new."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from autoreorder.compiler.situation import situation_of
from autoreorder.errors import InputError
from autoreorder.options import Options
from autoreorder.report.text import counted
from autoreorder.studies.sweep.outcome import AnyOutcome, SavedPoints
from autoreorder.studies.sweep.pools import Pool
from autoreorder.studies.sweep.runner import Run
from autoreorder.studies.sweep.tasks import Task
from autoreorder.studies.tune.compiles import Compile, Compiled, Confirm, Confirmation, Lower, Lowering
from autoreorder.studies.tune.flags import DEFAULTS, Flags
from autoreorder.studies.tune.pricing import Priced, Search
from autoreorder.studies.tune.program import Build
from autoreorder.studies.tune.trials import Order, Setting, Trial, best_first

Point = tuple[Setting, Flags]
ProgressBar = Callable[[str], AbstractContextManager[Callable[[float], None]]]

_UNMEASURED_WORKER_BYTES = 4 << 30  # until a compile has shown what this step takes
_WORKER_PER_COMPILER = 3  # of the compiler's peak: itself, the worker beside it, and room for flags that need more
_MOST_CONFIRMATIONS = 3


class Tuner:
    def __init__(
        self, options: Options, base: Flags, stablehlo: bytes, folder: Path, pool: Pool, progress_bar: ProgressBar
    ) -> None:
        self.options, self.base = options, base
        self._pool, self._progress_bar, self._folder, self._stablehlo = pool, progress_bar, folder, stablehlo
        self._trials: dict[tuple[Setting, frozenset[tuple[str, str]]], Trial] = {}
        self._modules: dict[str, bytes] = {}
        self._compiles = self._new_run(Compiled)
        self._searches = Run(self._modules.__getitem__, SavedPoints(folder, Priced))
        self._is_measured = False
        pool.fit(_UNMEASURED_WORKER_BYTES)

    @property
    def trials(self) -> list[Trial]:
        """In the order in which they were tried."""
        return list(self._trials.values())

    @property
    def saved_count(self) -> int:
        """Of the compiles that an earlier run had done."""
        return self._compiles.saved_count

    def lower(self, builds: Sequence[Build]) -> list[Setting]:
        tasks = [Lower(build, tuple(self.base.items())) for build in builds]
        lowerings = self._finish(self._new_run(Lowering), tasks, "Lowering", "step")
        if faults := [each.error for each in lowerings if each.is_input_error]:
            raise InputError(faults[0])
        counts = {each.tokens for each in lowerings if each.tokens}
        stated, flops = self.options.tokens_per_step, self.options.model_flops
        if flops and not stated and len(counts) > 1:
            raise InputError("the steps differ in their tokens: say with --tokens-per-step which one has --model-flops")
        return [
            Setting(build, each, each.tokens or stated, flops and flops * _ratio(each.tokens, stated))
            for build, each in zip(builds, lowerings, strict=True)
        ]

    def evaluate(self, points: Iterable[Point]) -> list[Trial]:
        """Each is tried once, however often it is asked for."""
        asked = [(setting, self._differences(flags)) for setting, flags in points]
        new = {_name(*point): point for point in asked if _name(*point) not in self._trials}
        lowered = {name: point for name, point in new.items() if not point[0].lowering.error}
        compiled = dict(zip(lowered, self._compile(list(lowered.values())), strict=True))
        searches = {name: self._search(each) for name, each in compiled.items() if not each.error}
        priced = dict(zip(searches, self._finish(self._searches, searches.values(), "Ordering", "module"), strict=True))
        for name, (setting, flags) in new.items():
            made = compiled.get(name) or Compiled(setting.lowering.error)
            self._trials[name] = Trial(setting, flags, priced.get(name) or Priced(error=made.error), made)
        return [self._trials[_name(*point)] for point in asked]

    def confirm(self) -> None:
        """Compiles the best point in full. If that fails, or shows that it does not fit, the next takes its place."""
        run = self._new_run(Confirmation)
        for _ in range(_MOST_CONFIRMATIONS):
            best = best_first(self.trials, Order.OURS)[0]
            if best.confirmed_bytes is not None or not best.fits(Order.OURS):
                return
            task = Confirm(best.setting.build, self._all(best.flags), best.setting.lowering, self.options)
            (found,) = self._finish(run, [task], "Confirming", "point")
            failed = replace(best.outcome, error=f"the full compile failed: {found.error}")
            change: dict[str, Any] = {"outcome": failed} if found.error else {"confirmed_bytes": found.temporary_bytes}
            self._trials[_name(best.setting, best.flags)] = replace(best, **change)

    def _differences(self, flags: Flags) -> Flags:
        return {name: value for name, value in flags.items() if value != self.base.get(name, DEFAULTS.get(name))}

    def _all(self, flags: Flags) -> tuple[tuple[str, str], ...]:
        return tuple({**self.base, **flags}.items())

    def _compile(self, points: Sequence[Point]) -> list[Compiled]:
        tasks = [Compile(setting.build, self._all(flags), setting.lowering) for setting, flags in points]
        if not self._is_measured and len(tasks) > self._pool.capacity:
            self._compile(points[: self._pool.capacity])
        found = self._finish(self._compiles, tasks, "Compiling", "point")
        if peak := max((each.resident_bytes for each in self._compiles.outcomes.values()), default=0):
            self._pool.fit(_WORKER_PER_COMPILER * peak)
            self._is_measured = True
        return found

    def _search(self, compiled: Compiled) -> Search:
        """Past the scheduler, the slop factor decides only when XLA rematerializes."""
        facts = compiled.facts
        assert facts
        self._modules.setdefault(compiled.digest, compiled.module.encode())
        target = situation_of(self.options, facts).target
        return Search(compiled.digest, compiled.name, self.options, target)

    def _new_run(self, kind: type[AnyOutcome]) -> Run[AnyOutcome]:
        return Run(lambda _: self._stablehlo, SavedPoints(self._folder, kind))

    def _finish(self, run: Run[AnyOutcome], tasks: Iterable[Task], verb: str, noun: str) -> list[AnyOutcome]:
        listed = list(tasks)
        run.require(listed)
        if run.missing_count:
            with self._progress_bar(f"{verb} {counted(run.missing_count, noun)}") as progress:
                run.finish(self._pool, progress)
        return [run.outcomes[task.key] for task in listed]


def _name(setting: Setting, flags: Flags) -> tuple[Setting, frozenset[tuple[str, str]]]:
    return setting, frozenset(flags.items())


def _ratio(tokens: int | None, stated: int | None) -> float:
    """A model's FLOPs go with its tokens."""
    return tokens / stated if tokens and stated else 1.0
