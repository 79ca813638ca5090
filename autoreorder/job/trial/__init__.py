"""`--trial`: on a step's first call, XLA's executable and ours run on the real arguments, and the faster one stays."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..job import Job


def attach(job: Job, _settings: object) -> None:
    from .first_calls import FirstCalls

    FirstCalls(job).attach()
