"""Hands a candidate to the verifier, and finds the rewrites that it refuses."""

from __future__ import annotations

from collections.abc import Collection

from autoreorder import verify
from autoreorder.hlo.module import Module
from autoreorder.lowering.apply import apply_orders
from autoreorder.rewrites.candidates import Refusal
from autoreorder.search.budget import Budget
from autoreorder.search.candidate import Candidate


def verified(candidate: Candidate, source: Module, rewrite: Collection[str] = ()) -> tuple[Module, str]:
    """Its module, and the first fault if there is one. Inlining and every rewrite are judged along with the order."""
    module = apply_orders(candidate.rewritten.lowered, candidate.schedule.orders)
    rules = verify.Rules.of(candidate.rewritten.lowered.target, rewrite)
    return module, next(iter(verify.find_faults(source, module, rules)), "")


def culprits(refused: Candidate, budget: Budget, fault: str) -> list[Refusal]:
    """Adds the rewrites in their order, by halves, and leaves out each with which the proof fails."""
    from autoreorder.search.take_back import changes_of, resized

    changes, rewrites = changes_of(refused.rewritten), refused.rewritten.rewrites
    faults: dict[int, str] = {}
    waiting = [range(len(changes))] if changes else []
    while waiting:
        tried = waiting.pop()
        if left_out := dict.fromkeys([*faults, *range(tried.stop, len(changes))], 0):
            found = resized(refused, left_out)
            reason = verified(found, budget.baseline.source, budget.goal.rewrite)[1] if found else fault
        else:
            reason = fault
        if reason and len(tried) > 1:
            waiting += tried[len(tried) // 2 :], tried[: len(tried) // 2]
        elif reason:
            faults[tried.start] = f"the verifier cannot prove it: {reason}"
    return [
        Refusal(changes[at].kind, changes[at].computation, changes[at].instruction, rewrites[at].size_bytes, reason)
        for at, reason in faults.items()
    ]
