"""How often each computation runs in one step."""

from __future__ import annotations

from collections import defaultdict

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module

_MOST = 1e30  # keeps absurdly nested loops finite


def execution_counts(module: Module) -> dict[str, float]:
    """By name. Every branch counts as taken, and a loop with no known trip count as one iteration."""
    counts: dict[str, float] = defaultdict(float, {module.entry_name: 1})
    for computation in reversed(opcodes.sequences(module)):
        for caller in computation.instructions:
            for callee in opcodes.sequences_run_by(module, caller):
                trips = opcodes.trip_count(module, caller) if caller.opcode == "while" else None
                runs = counts[computation.name] * (1 if trips is None else trips)
                counts[callee.name] = min(counts[callee.name] + runs, _MOST)
    return dict(counts)
