"""Judges whether one module gives the same bits as another, and cannot hang where that one does not.

It runs both on symbolic values and buffers, and shares nothing with the search but `hlo/`.
"""

from autoreorder.verify.rules import Rules
from autoreorder.verify.verdict import find_faults

__all__ = ["Rules", "find_faults"]
