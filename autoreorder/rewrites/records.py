"""What a result says of its rewrites."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rewrite:
    """One array that was moved to the host, one instruction that was cloned, or one collective that was split."""

    kind: str  # as `--rewrite` names it
    computation: str
    instruction: str  # what makes the array, or the collective
    size_bytes: int
    # In one step. An offload keeps the host link busy for so long, both ways together; a clone runs for so long; the
    # parts of a collective take so much longer to launch. Transfers cost step time only where they are not hidden.
    cost_us: float
    source: str  # `file:line`, or empty
    operation: str  # JAX's name for it, or empty
    is_stack: bool = False  # moved slice by slice, by the loops that write and read it
    added: tuple[str, ...] = ()  # its new instructions; of a stack or a split, only the starts
    summary: str = ""  # what became of it


@dataclass(frozen=True)
class Round:
    """What the integer program expected of one choice, in the order that it was given, and what greed would get."""

    live_bytes: int
    added_us: float
    greedy_live_bytes: int
    greedy_added_us: float
    gap: float  # how far it may be from the best choice: a share of the peak or, under a memory limit, of the step
