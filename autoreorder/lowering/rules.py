"""The switches that change which orders are legal."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.errors import InputError
from autoreorder.hlo.opcodes import COLLECTIVES


@dataclass(frozen=True)
class Rules:
    """`schedule_only` is for a module inside XLA: nothing is rewritten, `is_sync` is the user's own request, and
    autotuned workspace sizes, which differ between hosts, are not looked at."""

    ignore_groups: bool = False
    keep_collective_order: bool = False
    max_in_flight: int | None = None
    force_sync: frozenset[str] = frozenset()
    schedule_only: bool = False

    def __post_init__(self) -> None:
        if self.max_in_flight is not None and (not isinstance(self.max_in_flight, int) or self.max_in_flight < 1):
            raise InputError(f"max-in-flight must be a whole number of at least 1, not {self.max_in_flight!r}")
        if unknown := sorted(self.force_sync - COLLECTIVES):
            raise InputError(f"force-sync: {unknown[0]!r} is none of {', '.join(sorted(COLLECTIVES))}")
