"""Turns the outcome of a search into a result for people."""

from __future__ import annotations

from autoreorder.report.results import Result
from autoreorder.search import Outcome


def describe(outcome: Outcome) -> Result:
    """Raises `NoLegalOrderError` if the outcome misses its limits."""
    return outcome.result()
