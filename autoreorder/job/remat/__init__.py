"""`--remat auto` in the job's Python: chooses anew what the backward pass stores, by an edit of the jaxpr.

`numbering` reads a jaxpr into steps, `regions` and `layers` find where the backward pass reads the forward one, and
`description` tells our process. `edit` and `sweeps` carry its choice out. `check` and `terms` then prove the result,
and import nothing of the others. `driver` runs all this inside JAX's compile.
"""

from __future__ import annotations

from typing import Any


def attach(job: Any, _value: object) -> None:
    from .driver import Driver  # our process reads `messages` from here, and has no JAX

    Driver(job).attach()
