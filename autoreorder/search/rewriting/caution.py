"""A machine on which transfers are harder to hide than on the stated one.

Rewrites fill the host link, and spend all the time that they are allowed. Were they planned on the stated machine
alone, they would count on kernels being slowed by collectives, and on the link's exact rate. Both are uncertain.
"""

from __future__ import annotations

from autoreorder.model.overlap import with_slowdown
from autoreorder.model.problem import FREE, NETWORK, NONE, Problem
from autoreorder.model.step import Step

LINK_MARGIN = 1.05  # traced host copies on an H100 are within 5% of the model's


def cautious(step: Step) -> Step:
    """Overlap is free, and work on the other side streams, such as host copies, takes a little longer."""
    return tuple(map(_with_margin, with_slowdown(step, FREE)))


def _with_margin(problem: Problem) -> Problem:
    aside = (i for i, node in enumerate(problem.nodes) if node.stream not in (NONE, NETWORK) and not node.communicates)
    return problem.with_durations({i: round(problem.nodes[i].duration * LINK_MARGIN) for i in aside})
