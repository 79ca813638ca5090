"""Moves a collective across a loop's back edge, so that it can run beside the work of another trip.

`moves.py` finds what may move, and `edits.py` moves it. The loop keeps its trips and its counter, and all else stays
where it is, so no GEMM, stack or side effect is touched. The price is one more run of the collective, on every rank.
"""

from autoreorder.rewrites.pipelining.edits import pipeline_collectives
from autoreorder.rewrites.pipelining.effect import pipeline_effect
from autoreorder.rewrites.pipelining.moves import find_pipelines

__all__ = ["find_pipelines", "pipeline_collectives", "pipeline_effect"]
