"""One trial. Whatever decides the next run is gathered first, so all processes make the same runs."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING, Any

from jax.errors import JaxRuntimeError

from ..dispatch import Fields
from ..program import Program
from . import profiles, room, runs
from .arguments import Arguments, attributes_of
from .peers import Peers
from .verdicts import OURS, XLA, is_faster, noise_us

if TYPE_CHECKING:
    from ..job import Job

_WARM_UPS = 2  # the first runs set up NCCL, pin memory and record CUDA graphs; their results are compared
_FURTHER_REPEATS = 3  # of XLA's, before a difference is laid to us: a sum of atomics may repeat once by chance
_FEWEST_RUNS, _MOST_RUNS, _TIMED_US = 5, 25, 2e6  # of each executable
_WELL_PREDICTED = 0.05


@dataclass(eq=False)
class _Entrant:
    program: Program
    failure: str = ""
    results: list[list[runs.Fingerprint]] = field(default_factory=list)  # of the untimed runs
    last_us: float = 0.0
    runs_us: list[float] = field(default_factory=list)
    differing: set[int] = field(default_factory=set)  # from XLA's results

    @property
    def step_us(self) -> float | None:
        return median(self.runs_us) if self.runs_us else None


class Contest:
    def __init__(self, job: Job, program: Program, arguments: Arguments, peers: Peers) -> None:
        self._job, self._program, self._arguments, self._peers = job, program, arguments, peers
        self._is_edited = program.module in job.as_written  # then other bits are no fault
        self._unrepeatable: set[int] = set()

    def hold(self) -> tuple[Fields, Program]:
        """The record's `trial`, and the program that the job goes on with."""
        program = self._program
        if lack := self._peers.first_reason(room.lack_on_host(program, self._arguments.donated_bytes)):
            return {"skipped": lack}, program
        self._job.log(logging.INFO, f"{program.name}: a trial begins; XLA compiles its own executable")
        xla = self._compiled(None)
        # Kernels that an earlier process's autotuning picked may round otherwise than those of XLA's executable.
        is_foreign = any(self._peers.gather(program.is_from_cache)) and not xla.failure
        ours = first = self._compiled(program.changes) if is_foreign else _Entrant(program)
        self._arguments.save()
        self._warm_up(xla, xla)
        self._warm_up(ours, xla)
        if ours.failure and xla.failure:
            return {"skipped": f"neither executable ran: {ours.failure}"}, program
        self._time(xla, ours)
        if refined := self._refined(xla, ours):
            self._warm_up(refined, xla)
            self._time(xla, ours, refined)
            is_sound = not refined.failure and not self._is_wrong(refined)
            ours = refined if is_sound and is_faster(refined.runs_us, ours.runs_us) else ours
        used, reason = self._verdict(xla, ours)
        trial = self._record(xla, ours) | {"used": used, "reason": reason, "is_refined": ours is not first}
        return trial, (ours if used == OURS else xla).program

    def _compiled(self, changes: Fields | None) -> _Entrant:
        try:
            entrant = _Entrant(self._job.compile_again(self._program, changes))
            entrant.failure = room.lack_on_device(self._program, entrant.program) or self._misfit(entrant.program)
        except (JaxRuntimeError, self._job.error) as error:
            entrant = _Entrant(self._program, _first_line(error))
        entrant.failure = self._peers.first_reason(entrant.failure)
        return entrant

    def _misfit(self, other: Program) -> str:
        """JAX has settled the call's layouts and shardings for the first executable."""
        getters = ("get_parameter_layouts", "get_output_layouts", "get_parameter_shardings", "get_output_shardings")
        first, second = (
            [_plain(getattr(each.executable, name)()) for name in getters] for each in (self._program, other)
        )
        return "" if first == second else "XLA gave its arguments or results other layouts or shardings"

    def _run(self, entrant: _Entrant, keeps_results: bool = False) -> None:
        if entrant.failure:
            return
        arguments, us, failure, results = self._arguments.whole(), 0.0, "", list[list[Any]]()
        self._peers.gather()
        try:
            us, results = runs.execute(entrant.program.executable, arguments)
        except JaxRuntimeError as error:
            failure = _first_line(error)
        times, failures = zip(*self._peers.gather([us, failure]), strict=True)
        entrant.last_us, entrant.failure = max(times), next(filter(None, failures), "")
        if keeps_results and not entrant.failure:
            entrant.results.append(runs.fingerprints(results))

    def _warm_up(self, entrant: _Entrant, xla: _Entrant) -> None:
        for _ in range(_WARM_UPS):
            self._run(entrant, keeps_results=True)
        if entrant.failure or xla.failure:
            return
        entrant.differing = self._differing(entrant, xla)
        if entrant is not xla and self._is_wrong(entrant):
            for _ in range(_FURTHER_REPEATS):
                self._run(xla, keeps_results=True)
        self._unrepeatable = self._differing(xla, xla)

    def _differing(self, entrant: _Entrant, xla: _Entrant) -> set[int]:
        own = [at for each in entrant.results for at in runs.differing(xla.results[0], each)]
        return set[int]().union(*self._peers.gather(own))

    def _is_wrong(self, entrant: _Entrant) -> bool:
        return not self._is_edited and bool(entrant.differing - self._unrepeatable)

    def _time(self, *entrants: _Entrant) -> None:
        """In turn, and each as often first as last, so that a GPU which warms up favours none."""
        step_us = max(each.last_us for each in entrants)
        for each in entrants:
            each.runs_us.clear()
        for turn in range(min(max(int(_TIMED_US / step_us), _FEWEST_RUNS), _MOST_RUNS)):
            for each in entrants[:: -1 if turn % 2 else 1]:
                self._run(each)
                each.runs_us = [] if each.failure else [*each.runs_us, each.last_us]

    def _refined(self, xla: _Entrant, ours: _Entrant) -> _Entrant | None:
        """Ours, searched again with the durations of a trace, if the prediction was off."""
        predicted = zip((xla.step_us, ours.step_us), self._predicted_us(ours), strict=True)
        is_off = any(us and guess and abs(guess / us - 1) > _WELL_PREDICTED for us, guess in predicted)
        is_off, dumps = self._peers.gather([is_off, self._job.settings.dump_to is not None])[0]
        is_open = is_off and not (self._job.settings.planned or ours.failure or self._is_wrong(ours))
        if not profiles.can_be_priced(self._program) or not (is_open or dumps):
            return None
        traced = ours if xla.failure else xla
        changes = profiles.measured(self._job, self._program, traced.program, lambda: self._run(traced), self._peers)
        return self._compiled(changes) if changes and is_open else None

    def _predicted_us(self, ours: _Entrant) -> tuple[float | None, float | None]:
        record = self._program.record
        sides = record["remat"]["as_written"] if self._is_edited else record["input"], ours.program.answer.output
        theirs, own = (each["step_us"] if each else None for each in sides)
        return theirs, own

    def _verdict(self, xla: _Entrant, ours: _Entrant) -> tuple[str, str]:
        if xla.failure:
            return OURS, f"and was timed alone, as XLA's cannot run: {xla.failure}"
        if ours.failure:
            return XLA, f"as ours cannot run: {ours.failure}"
        if self._is_wrong(ours):
            return XLA, "as ours promised the same bits"
        if is_faster(ours.runs_us, xla.runs_us):
            return OURS, ""
        answer = self._program.answer
        limit = answer.limit_bytes if answer.limit in ("size", "device") else None
        if any(self._peers.gather(limit is not None and (xla.program.allocated_bytes or 0) > limit)):
            return OURS, "as XLA's breaks the memory limit"
        return XLA, "" if is_faster(xla.runs_us, ours.runs_us) else "as the difference is within the noise"

    def _record(self, xla: _Entrant, ours: _Entrant) -> Fields:
        is_compared = not (xla.failure or ours.failure)
        differing = sorted(ours.differing - self._unrepeatable)
        sizes = [runs.relative_difference(xla.results[0][at], each[at]) for each in ours.results for at in differing]
        is_judged = is_compared and len(self._unrepeatable) < len(xla.results[0])
        predicted_xla_us, predicted_our_us = self._predicted_us(ours)
        return {
            "devices": len(self._program.devices),
            "platform": self._program.backend.platform,
            "xla_step_us": xla.step_us,
            "our_step_us": ours.step_us,
            "noise_us": noise_us(xla.runs_us, ours.runs_us) if is_compared else None,
            "xla_runs_us": xla.runs_us,
            "our_runs_us": ours.runs_us,
            "predicted_xla_step_us": predicted_xla_us,
            "predicted_our_step_us": predicted_our_us,
            "xla_allocated_bytes": xla.program.allocated_bytes if xla.program is not self._program else None,
            "our_allocated_bytes": ours.program.allocated_bytes,
            "same_bits": not differing if is_judged else None,
            "promised_same_bits": not self._is_edited,
            "differing": self._names(differing),
            "difference": max(self._peers.gather(max(sizes, default=0.0))) if is_judged else None,
            "unrepeatable": self._names(sorted(self._unrepeatable)),
        }

    def _names(self, results: list[int]) -> list[str]:
        """As JAX calls them, such as `result[0]['weights']`."""
        marks = dict(enumerate(attributes_of(self._program.module, "res_attrs")))
        return [getattr(marks.get(at, {}).get("jax.result_info"), "value", f"result {at}") for at in results]


def _plain(items: list[Any] | None) -> list[Any]:
    return [each.SerializeToString() if hasattr(each, "SerializeToString") else each for each in items or ()]


def _first_line(error: Exception) -> str:
    return f"{str(error).strip() or type(error).__name__}".splitlines()[0][:300]
