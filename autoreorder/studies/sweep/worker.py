"""One search, as a worker runs it. All that it needs arrives as arguments, so it reads no file."""

from __future__ import annotations

import pickle
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from autoreorder import search
from autoreorder.durations.profile import Profile
from autoreorder.errors import AutoreorderError
from autoreorder.goal import Goal
from autoreorder.hlo.module import Module
from autoreorder.model.vectors import integers
from autoreorder.report.describe import describe
from autoreorder.studies.rows import Priced
from autoreorder.studies.runner import key_of
from autoreorder.target import Target
from cost_models import CostModelError


@dataclass(frozen=True, eq=False)
class Subject:
    """A module with its profile. Messages name their files with no folder, so that a row is the same from anywhere."""

    module: Module
    profile: Profile | None
    digest: str

    @cached_property
    def packed(self) -> bytes:
        return zlib.compress(pickle.dumps((self.module, self.profile), pickle.HIGHEST_PROTOCOL), 1)


@lru_cache(maxsize=2)  # points come module by module
def _unpack(packed: bytes) -> tuple[Module, Profile | None]:
    module, profile = pickle.loads(zlib.decompress(packed))
    return module, profile


@dataclass(frozen=True)
class Searched(Priced):
    orders: list[list[int]] | None = None  # for each computation; None if the search crashed


@dataclass(frozen=True)
class Search:
    """It starts from the orders of `anchor`, where those are better than the input."""

    subject: str  # a digest
    goal: Goal
    target: Target
    anchor: Search | None = None
    warm_start: list[list[int]] = field(default_factory=list)

    @cached_property
    def key(self) -> str:
        return key_of(self.subject, repr(self.goal), self.target.digest(), self.anchor and self.anchor.key)

    def run(self, packed: bytes) -> Searched:
        (module, profile), searched = _unpack(packed), Searched(orders=[])
        try:
            start = [integers(order) for order in self.warm_start] or None
            outcome = search.run(module, self.goal, self.target, profile, warm_start=start)
            searched = replace(searched, input=outcome.baseline.figures, warnings=outcome.baseline.warnings)
            result = describe(outcome)
        except (AutoreorderError, CostModelError) as error:
            return replace(searched, error=str(error))
        may_be_anchor = not (self.anchor or self.goal.rewrite)
        orders = [order.tolist() for order in result.explanations[-1].schedule.orders] if may_be_anchor else []
        return Searched(
            result.input, result.output, result.lower_bound_us, "", result.warnings, result.compute, orders=orders
        )
