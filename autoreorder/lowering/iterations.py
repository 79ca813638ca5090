"""In which runs of its sequence a send or a recv transfers: the attribute `_xla_send_recv_validation`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.replica_groups import PAIRS_ATTRIBUTE
from autoreorder.hlo.syntax import integers
from autoreorder.model.calls import Phase
from autoreorder.model.problem import Problem

_ATTRIBUTE = "_xla_send_recv_validation"
_RANGE = r"\{\d{1,18},\d{1,18}\}"
_RANGES = re.compile(rf"\{{(?:{_RANGE}(?:,{_RANGE})*)?\}}")


def phases(module: Module, transfers: Mapping[int, Instruction], problem: Problem, runs: int) -> tuple[Phase, ...]:
    """Sorts a sequence's runs by which `transfers` they skip, the busiest kind first.

    All devices step together, so a run pays for a transfer if any of its pairs is active.
    """
    active = {node: ranges for node, each in transfers.items() if (ranges := active_runs(module, each)) is not None}
    if not active:
        return (Phase(),)
    runs = max(runs, 1)
    cuts = {min(end, runs) for ranges in active.values() for each in ranges for end in (each.start, each.stop)}
    counts: Counter[tuple[int, ...]] = Counter()
    for first, after in pairwise(sorted({0, runs} | cuts)):
        skipped = tuple(node for node, ranges in active.items() if not any(first in each for each in ranges))
        counts[skipped] += after - first

    def traffic(phase: Phase) -> int:
        return phase.runs * sum(problem.nodes[node].duration for node in active.keys() - set(phase.skipped))

    return tuple(sorted((Phase(count, skipped) for skipped, count in counts.items()), key=traffic, reverse=True))


def active_runs(module: Module, transfer: Instruction) -> list[range] | None:
    """One range for each source-target pair; None means always."""
    asked = transfer.frontend_attributes
    if _ATTRIBUTE not in asked:
        return None
    value = re.sub(r"\s*([{},])\s*", r"\1", asked[_ATTRIBUTE])
    if value == "invalid":
        return []
    if not _RANGES.fullmatch(value):
        raise module.error(
            transfer, f'{_ATTRIBUTE} must be "invalid" or ranges such as {{{{0,3}},{{1,4}}}}, not {value}'
        )
    bounds, pair_count = integers(value), len(integers(asked.get(PAIRS_ATTRIBUTE, ""))) // 2
    if len(bounds) != 2 * pair_count:
        raise module.error(transfer, f"{_ATTRIBUTE} has {len(bounds) // 2} ranges for {pair_count} source-target pairs")
    return [range(first, last + 1) for first, last in zip(bounds[::2], bounds[1::2], strict=True)]
