"""Which of XLA's rules of allocation apply, by its release and its flags, and how far a prediction can be trusted."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.job.releases import is_before_0_12, release_of
from autoreorder.target import Target

AGREEMENT = 0.001  # as a share: how near XLA's own figure ours is promised to be
# tests/compiler/test_allocation.py compares with the real compiler. Run it before adding a release.
CHECKED_JAX_RELEASES = ("0.11.2", "0.12.1", "0.12.2")

# The values of `xla_gpu_experimental_temp_buffer_mode`. Before JAX 0.12.2 there was only the first.
SHARE_RESULTS = "TEMPS_MAY_SHARE_OUTPUTS"
SHARE_DONATED = "ISOLATE_TEMPS_FROM_NON_DONATED_OUTPUTS"
SHARE_NOTHING = "ISOLATE_TEMPS_FROM_ALL_OUTPUTS"


class AllocationRules(NamedTuple):
    fills_results: bool  # temporaries may lie in results that are not yet written
    fills_donated: bool  # and in donated arguments, between the last reader of one and the writer of its result
    is_before_0_12: bool
    numbers_by_age: bool  # ties go by the order in which computations were made, not by that of the call graph


def rules_of(target: Target) -> AllocationRules:
    release, mode = _release(target.jax_version), target.temp_buffer_mode
    if mode not in (SHARE_RESULTS, SHARE_DONATED, SHARE_NOTHING):
        mode = SHARE_RESULTS if release < (0, 12, 2) else SHARE_DONATED
    return AllocationRules(
        mode == SHARE_RESULTS, mode != SHARE_NOTHING, is_before_0_12(target.jax_version), release < (0, 12, 2)
    )


def is_checked_release(jax_version: str) -> bool:
    """Those between two checked ones count too."""
    return _release(CHECKED_JAX_RELEASES[0]) <= _release(jax_version) <= _release(CHECKED_JAX_RELEASES[-1])


def _release(jax_version: str) -> tuple[int, ...]:
    """The newest, unless one is named."""
    return release_of(jax_version or CHECKED_JAX_RELEASES[-1])
