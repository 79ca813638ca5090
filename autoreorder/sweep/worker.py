"""What a worker process runs. All that it needs arrives as arguments, so it reads no file."""

from __future__ import annotations

import pickle
import zlib
from dataclasses import replace
from functools import lru_cache

from autoreorder import pipeline
from autoreorder.errors import AutoreorderError
from autoreorder.model.problem import integers
from autoreorder.options import Options
from autoreorder.rewriting.search import search
from autoreorder.sweep.outcome import Outcome
from autoreorder.sweep.points import Job, Subject, release
from cost_models import CostModelError


def pack(subject: Subject) -> bytes:
    return zlib.compress(pickle.dumps(subject, pickle.HIGHEST_PROTOCOL), 1)


@lru_cache(maxsize=2)  # points come module by module
def _unpack(packed: bytes) -> Subject:
    subject: Subject = pickle.loads(zlib.decompress(packed))
    return subject


def run_job(packed: bytes, job: Job, warm_start: list[list[int]], sender_release: str) -> Outcome:
    """A failure that the inputs decide is an outcome. Any other is raised, and so is not saved."""
    if sender_release != release():
        raise RuntimeError(f"the worker has autoreorder {release()}, and the sweep {sender_release}")
    subject, outcome = _unpack(packed), Outcome()
    options = Options(
        cluster=job.cluster,
        profile=subject.profile,
        memory_limit=job.memory_limit,
        effort=job.effort,
        reprice_collectives=True,
        profile_cluster=job.profile_cluster,
    )
    try:
        baseline = pipeline.prepare(subject.module, options)
        outcome = Outcome(baseline.figures, warnings=baseline.warnings)
        result = search(baseline, options, warm_start=[integers(order) for order in warm_start] or None)
    except (AutoreorderError, CostModelError) as error:
        return replace(outcome, error=str(error))
    orders = [] if job.anchor else [order.tolist() for order in result.explanations[-1].schedule.orders]
    return Outcome(result.input, result.output, result.lower_bound_us, "", result.warnings, orders)
