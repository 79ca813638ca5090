"""What every rewrite offers to the program that chooses among them, and what it says of a form that it leaves alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# The words of `--rewrite`.
OFFLOAD, RECOMPUTE, SPLIT, SPLIT_SUMS, PIPELINE = WORDS = ("offload", "recompute", "split", "split-sums", "pipeline")
PARTS = 256  # of a candidate that is taken whole


class Transfer(NamedTuple):
    """A copy over the host link, in each run of a computation. It has a buffer of its size on the device."""

    computation: str
    size_bytes: int
    to_host: bool
    after: tuple[str, ...] = ()  # of a store: the instructions that make what it copies


@dataclass(frozen=True)
class Candidate:
    """One rewrite that keeps every value. A plan finds it again by its `place` and `variant`."""

    kind: str  # its key in `KINDS`
    computation: str  # the sequence that holds `instruction`
    instruction: str  # what makes the array, or the collective that is taken apart
    size_bytes: int  # of the array that leaves the device, or of the collective's results
    transfers: tuple[Transfer, ...] = ()
    writer: tuple[str, str] | None = None  # a computation and an instruction whose source line says more than its own
    copies: tuple[str, ...] = ()  # of a whole stack, in `computation`; they leave the device with it
    loop: str = ""  # of a stack that is on the host during this loop alone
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
    candidates: list[Candidate]
    refusals: list[Refusal]
