"""What a probe's module costs: as XLA ordered it, in our order, and by the marks of the survey."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from autoreorder import search
from autoreorder.allocation.allocator import footprint_of
from autoreorder.allocation.assignment import Footprint
from autoreorder.allocation.device_memory import device_memory, host_state_bytes
from autoreorder.compiler.remat.menu import Prices
from autoreorder.durations.pricer import price
from autoreorder.durations.profile import Profile, parse_profile
from autoreorder.durations.table import Durations, Work, WorkKind
from autoreorder.goal import Goal
from autoreorder.hlo import opcodes
from autoreorder.hlo.loops import with_trip_counts
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.sources import Sources
from autoreorder.job.remat.messages import MADE, REDONE, Cost
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.overlap import step_bound
from autoreorder.model.step import StepSchedule
from autoreorder.target import Target

_MARK = re.compile(rf"({MADE}|{REDONE})(\d+)_")
# A profile is of a module if it has this share of the GEMMs' time within this factor of the model.
_MATCHING_SHARE, _MATCHING_FACTOR = 0.9, 2


@dataclass(frozen=True, eq=False)
class Measured:
    """Sizes are those on which all hosts agree."""

    module: Module
    target: Target
    kernels_us: dict[str, float]  # measured, by `_signature`

    @cached_property
    def _profile(self) -> Profile | None:
        parts = opcodes.sequences(self.module) if self.kernels_us else ()
        times = {
            each.name: self.kernels_us.get(_signature(self.module, part, each))
            for part in parts
            for each in part.instructions
        }
        text = "".join(f'costs {{ name: "{name}" cost_us: {us} }}\n' for name, us in times.items() if us)
        return parse_profile(text.encode(), "the profile of the step as written") if text else None

    @cached_property
    def _lowered(self) -> Lowered:
        counted = with_trip_counts(self.module, dict(self.target.trip_count), must_match=False)
        return lower(counted, self.target, self._profile)

    @cached_property
    def _as_written(self) -> StepSchedule:
        return self._lowered.as_written()

    @cached_property
    def footprint(self) -> Footprint:
        return footprint_of(self.module, self.target, agreed_workspaces=True)

    @property
    def in_xlas_order(self) -> Cost:
        return _cost(self._as_written.time, self.footprint)

    def in_our_order(self, goal: Goal) -> Cost:
        """The best that the search finds within the limit, or else the nearest to it."""
        outcome = search.run(self.module, goal, self.target, self._profile)
        found = outcome.missed or outcome.best
        return _cost(found.time, found.allocation.footprint)

    @property
    def bound_us(self) -> float:
        """On any order."""
        return step_bound(self._lowered.step) / 1000

    @property
    def busy_us(self) -> float:
        """The main stream's kernels alone, which bound what rewrites reach too."""
        works = self._works(self._lowered.durations)
        return (
            sum(time for _, each, work, time in works if not (work.transfer or each.opcode.endswith("-start"))) / 1000
        )

    def limit_bytes(self, goal: Goal) -> int | None:
        if goal.memory_limit == "input":
            return self.footprint.temporary_bytes
        if isinstance(goal.memory_limit, str):
            return device_memory(self.module, self.target).room_bytes
        return goal.memory_limit

    def spare_host_bytes(self, goal: Goal, unlimited: int) -> int:
        """The step's own arrays on the host lie in the pinned pool too."""
        pool, limit = self.target.host_pool_bytes, goal.host_memory_limit
        amounts = [unlimited if pool is None else pool - host_state_bytes(self.module)]
        amounts += [limit] if isinstance(limit, int) else []
        return max(min(amounts) - self.footprint.host_bytes, 0) if "offload" in goal.rewrite else 0

    def measured_kernels(self, profile: Profile) -> dict[str, float]:
        """Its library calls' times, in a form that another choice's module can look up. Empty if the profile is of
        another module, as of the edited step: XLA's names then match only by chance."""
        found, gemms = defaultdict[str, list[float]](list), Counter[bool]()
        profiled = price(self._lowered.module, self.target.cluster, profile)
        for part, each, work, time in self._works(self._lowered.durations):
            ratio = (profiled.profiled_ns(part, each) or 0) / (work.duration_ns or 1)
            gemms[1 / _MATCHING_FACTOR < ratio < _MATCHING_FACTOR] += time * (work.kind is WorkKind.GEMM)
            if ratio and (signature := _signature(self.module, part, each)):
                found[signature].append(ratio * work.duration_ns / 1000)
        matches = gemms[True] > _MATCHING_SHARE * gemms.total()
        return {signature: statistics.median(times) for signature, times in found.items()} if matches else {}

    def prices(self, gathers: set[int]) -> Prices:
        """A gather that XLA inserted is left out, since the gradient needs its result in any case. `gathers` are the
        marks of those that the program asks for. The forward pass counts with its kernels alone."""
        cluster, made, redone = self.target.cluster, Counter[int](), Counter[int]()
        for part, each, work, time in self._works(self._lowered.durations):
            marks = self._marks[part.name, each.name]
            is_gather = work.transfer is not None and work.transfer.kind == "all-gather"
            results = len([*each.shape.leaves()]) if work.kind is WorkKind.STREAMING else 1  # it has only one's mark
            for mark in (mark for kind, mark in marks if kind == REDONE and (mark in gathers or not is_gather)):
                redone[mark] += time // results
            if marks and all(kind == MADE for kind, _ in marks) and not work.transfer:
                made[marks[0][1]] += time
        ns_per_byte = 1 / (cluster.hbm_gb_per_s * cluster.hbm_efficiency)
        return Prices(dict(made), dict(redone), ns_per_byte, round(1000 * cluster.kernel_launch_us))

    @cached_property
    def _marks(self) -> dict[tuple[str, str], list[tuple[str, int]]]:
        """By sequence and instruction, the outermost first. XLA gives equal bodies the names of one of them, so a
        loop that runs again is told from its first run by its caller."""
        module, sources, found = self._lowered.module, Sources(self._lowered.module), {}
        outer: dict[str, list[tuple[str, int]]] = {}
        for part in (source.computation for source in reversed(self._lowered.sources)):
            around = outer.get(part.name, [])
            for each in part.instructions:
                own = [(kind, int(mark)) for kind, mark in _MARK.findall(sources.op_name(each))]
                found[part.name, each.name] = marks = around + own[len(around) :]
                if each.opcode in ("while", "conditional"):
                    outer |= {callee.name: marks for callee in module.callees(each)}
        return found

    def _works(self, durations: Durations) -> Iterator[tuple[Computation, Instruction, Work, int]]:
        """Each with its nanoseconds in a whole step, which takes one branch of a conditional."""
        for source, runs in zip(self._lowered.sources, self._as_written.main_stream_runs, strict=True):
            for each in (part := source.computation).instructions:
                if (work := durations.work(part, each)) and work.kind is not WorkKind.CALL:
                    yield part, each, work, work.duration_ns * runs


def quick(goal: Goal, limit_bytes: int, may_rewrite: bool) -> Goal:
    rewrite = goal.rewrite if may_rewrite else ()
    return replace(goal, memory_limit=limit_bytes, rewrite=rewrite, effort="low", solver="auto")


def _cost(time_ns: int, footprint: Footprint) -> Cost:
    return Cost(step_us=time_ns / 1000, temporary_bytes=footprint.temporary_bytes, host_bytes=footprint.host_bytes)


def _signature(module: Module, computation: Computation, call: Instruction) -> str:
    """Of a library call, also where XLA has fused it with the slices that it reads. Empty for other kernels."""
    if call.opcode == "fusion" and "custom-call" in (computation := module.callees(call)[0]).opcodes:
        call = next(each for each in computation.instructions if each.opcode == "custom-call")
    if call.opcode != "custom-call":
        return ""
    shapes = [computation.by_name[name].shape for name in call.operands]
    return f"{call.attribute('custom_call_target')} {' '.join(map(str, shapes))}"
