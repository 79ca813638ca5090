"""All the fits, each with those before it taken into account."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autoreorder.durations.fitting.fits import Fit, efficiency_fits, pause_fits
from autoreorder.durations.fitting.overlap_fits import BY_TWINS, overlap_fits
from autoreorder.durations.fitting.traced import Traced
from autoreorder.durations.table import Transfer
from autoreorder.durations.traces.measurement import Factors
from cost_models import Cluster
from cost_models.overlap import Overlap


class Fitted(NamedTuple):
    cluster: Cluster
    fits: list[Fit]
    factors: Factors


def fitted_cluster(traces: Sequence[Traced], cluster: Cluster) -> Fitted:
    overlaps = overlap_fits(traces, cluster)
    factors = _factors(overlaps)
    fits = [*overlaps, *efficiency_fits(traces, cluster, factors), *pause_fits(traces, cluster)]
    return Fitted(cluster.with_values({fit.key: fit.value for fit in fits}), fits, factors)


def _factors(fits: list[Fit]) -> Factors:
    """For judging the model. A factor that was fitted against the model holds its error, and would hide it."""
    values = {fit.key: fit.value for fit in fits if fit.basis == BY_TWINS}

    def factors(transfer: Transfer) -> Overlap:
        return Overlap(
            values.get(f"{transfer.link}_overlap_kernel", transfer.overlap.kernel),
            values.get(f"{transfer.link}_overlap_collective", transfer.overlap.collective),
        )

    return factors
