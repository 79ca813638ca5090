"""Where the cost model is wrong: by kind of work, and instruction by instruction."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from autoreorder.durations.fitting.traced import Traced
from autoreorder.durations.traces.measurement import Factors
from autoreorder.hlo.sources import Sources


@dataclass(frozen=True)
class Miss:
    """An instruction's time alone: as measured, with overlap and waiting taken out, and as modelled."""

    name: str
    kind: str
    runs: float  # in a step
    measured_us: float  # of one run
    modelled_us: float
    error_us: float  # modelled less measured, over a step
    source: str


@dataclass(frozen=True)
class KindError:
    """Sums over a step."""

    kind: str
    instructions: int
    measured_us: float
    modelled_us: float
    absolute_error_us: float  # in which too much and too little do not cancel


def misses(run: Traced, factors: Factors) -> list[Miss]:
    """The worst first."""
    sources, found = Sources(run.module), []
    for (computation, name), measured_us in run.alone_us(factors).items():
        work, runs = run.modelled.works[computation, name], run.runs[computation, name]
        source = sources.frame(run.module.computations[computation].by_name[name]).line
        modelled_us = work.duration_ns / 1000
        error_us = runs * (modelled_us - measured_us)
        found.append(Miss(name, work.kind.value, runs, measured_us, modelled_us, error_us, source))
    return sorted(found, key=lambda miss: -abs(miss.error_us))


def by_kind(all_misses: list[Miss]) -> list[KindError]:
    """The kind that takes the most time first."""
    groups = defaultdict(list)
    for miss in all_misses:
        groups[miss.kind].append(miss)
    errors = [
        KindError(
            kind,
            len(own),
            sum(each.runs * each.measured_us for each in own),
            sum(each.runs * each.modelled_us for each in own),
            sum(abs(each.error_us) for each in own),
        )
        for kind, own in groups.items()
    ]
    return sorted(errors, key=lambda each: -each.measured_us)
