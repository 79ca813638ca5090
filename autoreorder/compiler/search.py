"""Solves the module that the compiler shows, and tells the log what came of it."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from autoreorder import pipeline
from autoreorder.errors import NoLegalOrderError
from autoreorder.hlo.module import Module
from autoreorder.lowering.rules import Rules
from autoreorder.model.step_bounds import Bounds
from autoreorder.results import Result
from autoreorder.rewrites.barriers import count_barriers, lift_barriers
from autoreorder.sizes import format_size
from autoreorder.solvers.options import SearchOptions

_logger = logging.getLogger(__name__)

_WORTH_TELLING = 0.99  # of the step time


@dataclass(frozen=True)
class Search:
    """It has no time limit: hosts differ in speed, and must not differ in their orders."""

    pricing: pipeline.Pricing
    memory_limit: str | float | None
    minimize: str
    effort: str
    progress: pipeline.Progress | None

    def __post_init__(self) -> None:
        """A bad option is the user's error now, not a module's later."""
        SearchOptions(self.minimize, self.effort)

    @property
    def settings(self) -> tuple[object, ...]:
        profile = self.pricing.profile
        durations = profile and [(each.owner, sorted(each.costs_us.items())) for each in profile.recordings]
        return self.pricing.cluster, durations, self.minimize, self.effort

    def improve(self, module: Module, rules: Rules) -> Module | None:
        result = self._solve(pipeline.prepare(module, self.pricing, rules))
        for warning in result.warnings:
            _logger.warning("%s", warning)
        before, after = result.input, result.output
        is_better = after.step_us < before.step_us or after.temporary_bytes < before.temporary_bytes
        if is_better:
            _logger.info(
                "%s: reordered; step %.3f -> %.3f ms, lower bound %.3f ms, temporaries %s -> %s (simulated)",
                *(module.name, before.step_us / 1e3, after.step_us / 1e3, result.lower_bound_us / 1e3),
                *(format_size(before.temporary_bytes), format_size(after.temporary_bytes)),
            )
        else:
            _logger.info("%s keeps XLA's order: none better was found", module.name)
        if self.minimize == "time" and count_barriers(module):
            self._tell_of_barriers(module, rules, result)
        return result.module if is_better else None

    def _solve(self, study: pipeline.Study) -> Result:
        options = SearchOptions(self.minimize, self.effort)
        return pipeline.optimize_study(study, self.memory_limit, options, self.progress)

    def _tell_of_barriers(self, module: Module, rules: Rules, result: Result) -> None:
        """A quick second search, and only if the bound leaves room for a gain."""
        worth_telling_us = _WORTH_TELLING * result.output.step_us
        try:
            study = pipeline.prepare(lift_barriers(module), self.pricing, rules)
            if Bounds(study.lowered.program).step_time() / 1e3 >= worth_telling_us:
                return
            lifted = replace(self, effort="low", progress=None)._solve(study)
        except NoLegalOrderError:
            return
        if lifted.output.step_us < worth_telling_us:
            _logger.info(
                "%s: lift_barriers=True would gain more: a step of %.3f ms, against %.3f ms (simulated)",
                *(module.name, lifted.output.step_us / 1e3, result.output.step_us / 1e3),
            )
