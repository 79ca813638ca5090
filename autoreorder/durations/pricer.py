"""The duration of each instruction: from the profile, else from its annotation, else from the cost model."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from autoreorder.durations.estimator import Estimator
from autoreorder.durations.pgle import MAX_DURATION_US
from autoreorder.durations.profile import Profile
from autoreorder.durations.profile_lookup import ProfileLookup
from autoreorder.durations.transfers import Transfer
from autoreorder.hlo import loops, opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from cost_models import Cluster

__all__ = ["Coverage", "Pricer", "Transfer"]

_MAX_DURATION_NS = int(MAX_DURATION_US) * 1000


@dataclass(frozen=True)
class Coverage:
    """How much of a module a profile describes."""

    priced: int  # instructions that launch something
    profiled: int  # those of them that the profile has
    unused_entries: int
    profiled_time_share: float  # of the durations' sum, with loop bodies counted once for each iteration


class Pricer:
    """For sweeps, `reprice_collectives` takes collectives from the model even where they were measured, and
    `profile_cluster` names where the profile was recorded, so that kernels are scaled as the model's times are.
    """

    def __init__(
        self,
        module: Module,
        cluster: Cluster,
        profile: Profile | None = None,
        *,
        reprice_collectives: bool = False,
        profile_cluster: Cluster | None = None,
    ) -> None:
        self._module, self._profile, self._reprice_collectives = module, profile, reprice_collectives
        self._lookup = ProfileLookup(module, profile) if profile else None
        self._model = Estimator(module, cluster)
        is_moved = profile_cluster is not None and profile_cluster != cluster
        self._model_as_profiled = Estimator(module, profile_cluster) if profile_cluster and is_moved else None
        # By the names of computation and instruction: the duration, and whether the profile has an entry.
        self._priced: dict[tuple[str, str], tuple[int, bool]] = {}

    @property
    def device_count(self) -> int:
        return self._model.transfers.device_count

    @cached_property
    def holds_contention(self) -> bool:
        """Whether the times were recorded on several GPUs, and so hold the slowdown by overlap and the waits for ranks.

        The machine must then add neither. No profile holds the gaps between kernels.
        """
        if not self._profile or not self._profile.is_trace:
            return False
        return any(
            self._model.transfers.communicates(each) and self.profiled_ns(computation, each)
            for computation in opcodes.sequences(self._module)
            for each in computation.instructions
        )

    def duration_ns(self, computation: Computation, instruction: Instruction) -> int:
        """Of a kernel, or of the transfer or work that an async start begins."""
        if opcodes.launches_nothing(instruction):
            return 0
        profiled = self.profiled_ns(computation, instruction)
        if self._reprice_collectives and self._model.transfers.communicates(instruction):
            duration = self._modelled_ns(computation, instruction)
        elif profiled is not None:
            duration = self._rescaled(computation, instruction, profiled) if self._model_as_profiled else profiled
        elif (annotated := self._annotated_ns(instruction)) is not None:
            duration = annotated
        else:
            duration = self._modelled_ns(computation, instruction)
        if duration or profiled is not None:
            self._priced[computation.name, instruction.name] = duration, profiled is not None
        return duration

    def profiled_ns(self, computation: Computation, instruction: Instruction) -> int | None:
        us = self._lookup.cost_us(computation, instruction) if self._lookup else None
        return None if us is None else _whole_ns(us)

    def transfer(self, computation: Computation, instruction: Instruction) -> Transfer | None:
        """What the model makes of a collective, send, recv or host copy."""
        return self._model.transfers.describe(computation, instruction)

    @property
    def coverage(self) -> Coverage | None:
        """Of the instructions priced so far. None without a profile."""
        if not self._lookup:
            return None
        time_ns = {False: 0.0, True: 0.0}
        for (computation, _), (duration, is_profiled) in self._priced.items():
            time_ns[is_profiled] += duration * self._executions.get(computation, 1)
        profiled = sum(is_profiled for _, is_profiled in self._priced.values())
        total = time_ns[False] + time_ns[True]
        return Coverage(
            len(self._priced), profiled, self._lookup.unused_entries, time_ns[True] / total if total else 1.0
        )

    @property
    def warnings(self) -> list[str]:
        """About the instructions priced so far."""
        return [*(self._lookup.warnings if self._lookup else ()), *self._gaps(), *self._model.warnings]

    def _gaps(self) -> list[str]:
        coverage = self.coverage
        if not self._profile or not coverage or coverage.profiled == coverage.priced:
            return []
        missing = [(duration, name) for (_, name), (duration, is_profiled) in self._priced.items() if not is_profiled]
        stale = f"; {coverage.unused_entries:,} entries match no instruction, so it may be stale or of another module"
        return [
            f"{self._profile.source}: the profile covers {coverage.profiled:,} of {coverage.priced:,} instructions "
            f"({coverage.profiled_time_share:.0%} of the time); the other {len(missing):,}, such as {max(missing)[1]}, "
            f"fall back to the cost model{stale if coverage.unused_entries else ''}"
        ]

    def _modelled_ns(self, computation: Computation, instruction: Instruction) -> int:
        return _whole_ns(self._model.duration_us(computation, instruction))

    def _rescaled(self, computation: Computation, instruction: Instruction, profiled_ns: int) -> int:
        if not self._model_as_profiled or self._model.transfers.communicates(instruction):
            return profiled_ns
        there = self._model_as_profiled.duration_us(computation, instruction)
        here = self._model.duration_us(computation, instruction)
        return _whole_ns(profiled_ns / 1000 * here / there) if there else profiled_ns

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

    @cached_property
    def _executions(self) -> dict[str, int]:
        return loops.run_counts(self._module)


def _whole_ns(us: float) -> int:
    return min(max(round(us * 1000), 1), _MAX_DURATION_NS) if us else 0
