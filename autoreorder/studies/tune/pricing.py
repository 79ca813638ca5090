"""The task that finds our order for a module from the hook, as the pass would in the job."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from autoreorder.compiler.solver import Solver
from autoreorder.errors import AutoreorderError
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.job.outline import outline_of
from autoreorder.options import Options
from autoreorder.report.explain.compute import find_compute
from autoreorder.search import pipeline
from autoreorder.search.rewriting.search import search
from autoreorder.studies.sweep.outcome import Outcome
from autoreorder.studies.sweep.tasks import key_of
from autoreorder.studies.sweep.worker import outcome_of
from autoreorder.studies.tune.compiles import unpack_module
from autoreorder.target import Target
from cost_models import CostModelError


@dataclass(frozen=True)
class Priced(Outcome):
    is_rematerialized: bool = False  # XLA would change its own order after the hook, so `input` is not what it runs
    room_bytes: int | None = None  # for temporaries: what the GPU leaves, or a lower limit that was stated


@dataclass(frozen=True)
class Search:
    subject: str  # the module's digest
    name: str
    options: Options
    target: Target  # with the facts of the compile
    anchor = None

    @cached_property
    def key(self) -> str:
        return key_of(self.subject, self.options.digest(), self.target.digest())

    def run(self, packed: bytes, _warm_start: object) -> Priced:
        data, options, priced = unpack_module(packed), self.options, Priced()
        try:
            baseline = pipeline.prepare(parse_proto(data, self.name), self.target, options.profile)
            priced = _as_it_came(baseline, options)
            if not Solver(options, []).settings(None, False, None, None).has_choices(outline_of(data), False):
                return replace(priced, output=baseline.figures)
            found = outcome_of(search(baseline, options.goal))
        except (AutoreorderError, CostModelError) as error:
            return replace(priced, error=str(error))
        return replace(priced, **vars(found))


def _as_it_came(baseline: pipeline.Baseline, options: Options) -> Priced:
    memory, stated = baseline.memory, options.memory_limit
    room_bytes = memory.device().room_bytes
    return Priced(
        baseline.figures,
        warnings=baseline.warnings,
        compute=find_compute(baseline.lowered, options.cluster),
        room_bytes=min(room_bytes, stated) if isinstance(stated, int) else room_bytes,
        is_rematerialized=memory.agreed_input.counted_bytes > memory.limits(options.goal).counted_bytes,
    )
