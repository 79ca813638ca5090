"""One search, as a worker runs it. All that it needs arrives as arguments, so it reads no file."""

from __future__ import annotations

import pickle
import zlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from autoreorder import search
from autoreorder.durations.profile import Profile
from autoreorder.errors import AutoreorderError
from autoreorder.goal import Goal
from autoreorder.hlo.module import Module
from autoreorder.model.problem import integers
from autoreorder.report.describe import describe
from autoreorder.report.results import Result
from autoreorder.studies.sweep.outcome import Outcome
from autoreorder.studies.sweep.tasks import key_of
from autoreorder.target import Target
from cost_models import CostModelError


@dataclass(frozen=True, eq=False)
class Subject:
    """A module with its profile. Messages name their files with no folder, so that a row is the same from anywhere."""

    module: Module
    profile: Profile | None
    digest: str


def pack(subject: Subject) -> bytes:
    return zlib.compress(pickle.dumps(subject, pickle.HIGHEST_PROTOCOL), 1)


@lru_cache(maxsize=2)  # points come module by module
def _unpack(packed: bytes) -> Subject:
    subject: Subject = pickle.loads(zlib.decompress(packed))
    return subject


@dataclass(frozen=True)
class Job:
    """It starts from the result of `anchor`, where that is better than the input."""

    subject: str  # a digest
    goal: Goal
    target: Target
    anchor: Job | None = None

    @cached_property
    def key(self) -> str:
        return key_of(self.subject, repr(self.goal), self.target.digest(), self.anchor and self.anchor.key)

    def run(self, packed: bytes, warm_start: list[list[int]]) -> Outcome:
        subject, outcome = _unpack(packed), Outcome()
        try:
            start = [integers(order) for order in warm_start] or None
            found = search.run(subject.module, self.goal, self.target, subject.profile, warm_start=start)
            outcome = Outcome(found.baseline.figures, warnings=found.baseline.warnings)
            result = describe(found)
        except (AutoreorderError, CostModelError) as error:
            return replace(outcome, error=str(error))
        may_be_anchor = not (self.anchor or self.goal.rewrite)
        orders = [order.tolist() for order in result.explanations[-1].schedule.orders] if may_be_anchor else []
        return replace(outcome_of(result), orders=orders)


def outcome_of(result: Result) -> Outcome:
    return Outcome(result.input, result.output, result.lower_bound_us, warnings=result.warnings, compute=result.compute)
