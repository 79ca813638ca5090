"""Judges whether one module gives the same bits as another, and cannot hang where that one does not.

It runs both on symbolic values and buffers, and shares nothing with the search but `hlo/`.
"""

from autoreorder.hlo.module import Module
from autoreorder.verify import verdict
from autoreorder.verify.pipelines import FalsePremiseError, with_claimed_moves
from autoreorder.verify.rules import Rules

__all__ = ["Rules", "find_faults"]


def find_faults(before: Module, after: Module, rules: Rules | None = None) -> list[str]:
    """Each fault as a sentence. With none, `after` may run in place of `before`."""
    try:
        before = with_claimed_moves(before, after, bool(rules and rules.keep_collective_order))
    except FalsePremiseError as fault:
        return [str(fault)]
    return verdict.find_faults(before, after, rules)
