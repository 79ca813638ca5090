"""What every rewrite offers to the program that chooses among them, and what it says of a form that it leaves alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# The words of `--rewrite`.
WORDS = ("offload", "recompute", "split", "split-sums", "pipeline", "unfill")
OFFLOAD, RECOMPUTE, SPLIT, SPLIT_SUMS, PIPELINE, UNFILL = WORDS
PARTS = 256  # of a candidate that is taken whole


@dataclass(frozen=True)
class Edit:
    """One rewrite that keeps every value. A plan finds it again by its `place` and `variant`."""

    kind: str  # its key in `KINDS`
    computation: str  # the sequence that holds `instruction`
    instruction: str  # what makes the array, or the collective that is taken apart
    size_bytes: int  # of the array that leaves the device, or of the collective's results
    writer: tuple[str, str] | None = None  # a computation and an instruction whose source line says more than its own
    variant: str = ""  # of the candidates for one place, at most one is taken
    is_divisible: bool = False
    parts: int = PARTS  # how much of it is taken; the search lowers this where it `is_divisible`

    @property
    def place(self) -> tuple[str, str, str]:
        return self.kind, self.computation, self.instruction


class Refusal(NamedTuple):
    kind: str
    computation: str
    instruction: str
    size_bytes: int
    reason: str  # a clause, such as "a slice is read before it is written"


class Offer(NamedTuple):
    candidates: list[Edit]
    refusals: list[Refusal]
