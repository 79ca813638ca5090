"""The duration of each instruction: from the profile, else from its annotation, else from the cost model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from autoreorder.durations.estimator import Estimator, remedy
from autoreorder.durations.library_calls import Estimate
from autoreorder.durations.pgle import MAX_DURATION_US
from autoreorder.durations.profile import Profile
from autoreorder.durations.profile_lookup import ProfileLookup
from autoreorder.durations.table import Coverage, Durations, Work, WorkKind
from autoreorder.durations.trace_matching import measure
from autoreorder.hlo import loops, opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from cost_models import Cluster
from cost_models.overlap import Overlap

_MAX_DURATION_NS = int(MAX_DURATION_US) * 1000
_DOUBTS_SHOWN = 8
_NEGLIGIBLE = 0.0005  # of the work in a step: estimates below it may be ten times too low, and still not matter


def price(
    module: Module,
    cluster: Cluster,
    profile: Profile | None = None,
    *,
    reprice_collectives: bool = False,
    profile_cluster: Cluster | None = None,
    overlap: tuple[float, float] | None = None,
) -> Durations:
    """Price a rewritten module anew: a clone finds its original's entry by its `aliases`.

    `overlap` is the machine's pair of factors, if it is not the cluster's: a trace's slowdown is taken out with it.
    For sweeps, `reprice_collectives` takes collectives from the model even where they were measured, and
    `profile_cluster` names where the profile was recorded, so that kernels are scaled as the model's times are.
    """
    recorded_on = profile_cluster or cluster
    times = _profile_times(module, recorded_on, profile, overlap and Overlap(*overlap)) if profile else None
    return _Pricer(module, cluster, times, reprice_collectives, recorded_on).table()


class _ProfileTimes(NamedTuple):
    source: str
    lookup: ProfileLookup
    costs_us: Mapping[str, float]
    is_in_place: bool
    kernel_gap_us: float | None = None
    warnings: tuple[str, ...] = ()


def _profile_times(module: Module, cluster: Cluster, profile: Profile, overlap: Overlap | None) -> _ProfileTimes:
    """Overlap and waiting belong to the order that was traced, so they are taken out where timestamps show them."""
    lookup = ProfileLookup(module, profile)
    recording = lookup.recording
    times = _ProfileTimes(profile.source, lookup, recording.costs_us, recording.is_in_place)
    measured = measure(module, lookup, price(module, cluster)) if recording.tracks else None
    if measured and measured.gaps_ns:
        times = times._replace(kernel_gap_us=fmean(measured.gaps_ns) / 1000)
    if not (measured and measured.has_collectives):
        return times
    alone_us = measured.profile_us(lambda each: overlap or each.overlap, 0 if overlap else cluster.rank_wait_us)
    warnings = tuple(f"{profile.source}: {each}" for each in measured.warnings)
    return times._replace(costs_us={**recording.costs_us, **alone_us}, is_in_place=False, warnings=warnings)


class _Pricer:
    def __init__(
        self,
        module: Module,
        cluster: Cluster,
        times: _ProfileTimes | None,
        reprice_collectives: bool,
        recorded_on: Cluster,
    ) -> None:
        self._module, self._times, self._reprice_collectives = module, times, reprice_collectives
        self._has_measured_collectives = False
        self._model = Estimator(module, cluster)
        self._model_as_profiled = self._model if recorded_on == cluster else Estimator(module, recorded_on)
        self._runs = loops.run_counts(module)
        self._doubts: dict[str, dict[str, float]] = defaultdict(dict)  # for each, the instructions and their estimates
        self._doubted_us: dict[str, float] = defaultdict(float)  # for each, in one step

    def table(self) -> Durations:
        works = {
            (computation.name, instruction.name): work
            for computation in opcodes.sequences(self._module)
            for instruction in computation.instructions
            if not opcodes.launches_nothing(instruction) and (work := self._work(computation, instruction))
        }
        coverage, warnings = self._coverage(works)
        holds_contention = self._has_measured_collectives and self._times is not None and self._times.is_in_place
        if self._times and holds_contention:
            warnings.append(
                f"{self._times.source}: these times were measured on several GPUs, so they already hold the cost of "
                "the overlap that was profiled, and new overlap counts as free. The trace itself gives a truer gain"
            )
        devices = self._model.transfers.device_count
        gap_us = self._times.kernel_gap_us if self._times else None
        warnings += self._doubt_warnings(works)
        return Durations(works, self._runs, devices, coverage, holds_contention, gap_us, tuple(warnings))

    def _work(self, computation: Computation, instruction: Instruction) -> Work | None:
        is_caller = bool(opcodes.sequences_run_by(self._module, instruction))
        if is_caller:  # its contents are priced, and a profile or an annotation may time the whole
            transfer = self._model.transfers.describe(computation, instruction)
            estimate = Estimate(0.0, WorkKind.CALL, transfer=transfer)
        else:
            estimate = self._model.estimate(computation, instruction)
        profiled_us = self._profiled_us(computation, instruction)
        profiled_ns = None if profiled_us is None else _whole_ns(profiled_us)
        if estimate.kind is WorkKind.COLLECTIVE and profiled_ns:  # an export of the model's own times is no measurement
            self._has_measured_collectives |= profiled_ns != _whole_ns(estimate.us)
        if self._reprice_collectives and estimate.kind is WorkKind.COLLECTIVE:
            duration_ns = _whole_ns(estimate.us)
        elif profiled_us is not None:
            duration_ns = _whole_ns(profiled_us * self._scale(computation, instruction, estimate))
        elif (annotated_ns := self._annotated_ns(instruction)) is not None:
            duration_ns = annotated_ns
        else:
            duration_ns = _whole_ns(estimate.us)
            if estimate.doubt and self._runs.get(computation.name):
                self._doubts[estimate.doubt][instruction.name] = estimate.us
                self._doubted_us[estimate.doubt] += estimate.us * self._runs[computation.name]
        if not (duration_ns or is_caller) and profiled_ns is None:
            return None
        return Work(duration_ns, estimate.kind, estimate.flops, profiled_ns, estimate.transfer)

    def _profiled_us(self, computation: Computation, instruction: Instruction) -> float | None:
        """A part of a split collective takes the share of the whole's time that the model gives it."""
        if self._times and (names := self._times.lookup.names(computation, instruction)):
            return sum([self._times.costs_us[name] for name in names])
        whole = instruction.whole
        if not whole or (whole_us := self._profiled_us(whole, whole.root)) is None:
            return None
        model = self._model_as_profiled
        modelled_us = model.estimate(whole, whole.root).us
        return whole_us * model.estimate(computation, instruction).us / modelled_us if modelled_us else whole_us

    def _scale(self, computation: Computation, instruction: Instruction, here: Estimate) -> float:
        """From the cluster on which a kernel was measured to the one in question."""
        if self._model_as_profiled is self._model or here.kind in (WorkKind.COLLECTIVE, WorkKind.CALL):
            return 1.0
        there = self._model_as_profiled.estimate(computation, instruction)
        return here.us / there.us if there.us else 1.0

    def _annotated_ns(self, instruction: Instruction) -> int | None:
        key = opcodes.LATENCY_ATTRIBUTE
        for each in (instruction, opcodes.wrapped(self._module, instruction)):
            if key in each.attribute_text and key in each.frontend_attributes:
                value = each.frontend_attributes[key].strip()
                if not re.fullmatch(r"[0-9]{1,18}", value) or int(value) > _MAX_DURATION_NS:
                    cause = f"must be a whole number of nanoseconds from 0 to {_MAX_DURATION_NS:,}, not {value[:40]!r}"
                    raise self._module.error(each, f"{key} {cause}")
                return max(int(value), 1)
        return None

    def _coverage(self, works: dict[tuple[str, str], Work]) -> tuple[Coverage | None, list[str]]:
        """With the warnings about the profile. What never runs is in no profile, and is not missed."""
        if not self._times:
            return None, []
        lookup = self._times.lookup
        warnings = [*lookup.warnings, *self._times.warnings]
        counted = [
            (work, name, self._runs[computation])
            for (computation, name), work in works.items()
            if work.kind is not WorkKind.CALL and (self._runs[computation] or work.profiled_ns is not None)
        ]
        missing = [(work.duration_ns, name) for work, name, _ in counted if work.profiled_ns is None]
        total_ns = sum(work.duration_ns * runs for work, _, runs in counted)
        profiled_ns = sum(work.duration_ns * runs for work, _, runs in counted if work.profiled_ns is not None)
        share, unused = profiled_ns / total_ns if total_ns else 1.0, lookup.unused_entries
        coverage = Coverage(len(counted), len(counted) - len(missing), unused, share)
        if not missing:
            return coverage, warnings
        stale = f"; {unused:,} entries match no instruction, so it may be stale or of another module" if unused else ""
        gaps = (
            f"{self._times.source}: the profile covers {coverage.profiled:,} of {coverage.priced:,} instructions "
            f"({share:.0%} of the time); the other {len(missing):,}, such as {max(missing)[1]}, fall back to the cost "
            f"model{stale}"
        )
        return coverage, [*warnings, gaps]

    def _doubt_warnings(self, works: dict[tuple[str, str], Work]) -> list[str]:
        """One for each cause, the costliest first."""
        total_us = sum(work.duration_ns * self._runs[name] for (name, _), work in works.items()) / 1000
        causes = (doubt for doubt, us in self._doubted_us.items() if us >= _NEGLIGIBLE * total_us)
        doubts = [(doubt, self._doubts[doubt]) for doubt in sorted(causes, key=lambda each: -self._doubted_us[each])]
        lines = [
            f"{self._module.source}: {doubt} ({len(estimates)} in the module; the longest is "
            f"{max(estimates, key=estimates.__getitem__)}, at {max(estimates.values()):,.1f} us); {remedy(doubt)}"
            for doubt, estimates in doubts[:_DOUBTS_SHOWN]
        ]
        if (rest := len(doubts) - _DOUBTS_SHOWN) > 0:
            lines.append(f"{self._module.source}: {rest} more kinds of instruction have rough estimates")
        return lines


def _whole_ns(us: float) -> int:
    return (round(us * 1000) or 1) if 0 < us < MAX_DURATION_US else _MAX_DURATION_NS if us else 0
