"""What the job and our process tell each other, as JSON holds it. A value goes by its number."""

from __future__ import annotations

from typing import Literal, NotRequired, TypedDict

# In the survey, the scope of a step holds one of these, the number of its first result, and an underscore.
MADE, REDONE = "ar_made", "ar_redone"
ROW_PARTS = 8  # a share of a GEMM's rows is so many eighths


class ValueFacts(TypedDict):
    number: int
    size: int  # bytes on one GPU
    name: str
    source: str  # file:line
    is_rounded: bool  # a float of under 32 bits, which a fused kernel would hand on with more
    can_move: bool  # to the host
    has_rows: bool  # a GEMM's result, of which a share can be kept
    stack: NotRequired[int]  # in a nested scan: the value of the outer one that is its stack


class StepFacts(TypedDict):
    inputs: list[int]  # without those that the backward pass has anyway
    outputs: list[int]
    primitive: str
    is_heavy: bool
    is_primal: bool  # the forward pass runs it whatever is stored
    flops: int  # of a GEMM, on all GPUs; else 0
    operands: list[int]  # of a GEMM


class RegionFacts(TypedDict):
    kind: Literal["scan", "layers"]
    source: str
    length: int  # iterations
    runs: int  # how often the loops around it run all of it
    outer: int | None  # the region that it is nested in
    scan: int | None  # and there, the step that runs its forward scan again, by its first result
    steps: list[StepFacts]  # all that the backward pass may compute again, makers first
    values: list[ValueFacts]
    needs: list[int]  # what the gradient reads
    forward: list[int]  # the marks of the forward pass's steps
    carried_size: int | None  # of the whole carry; None if the forward pass has effects, and so cannot run again


class Part(TypedDict, total=False):
    """Some iterations of a region. Whatever is not listed is computed again, if it can be, and else stored."""

    count: int
    every: int  # only each so-manyth carry is stored; the rest holds for a segment while it runs again
    gpu: list[int]
    host: list[int]
    rows: list[list[int]]  # a value of `gpu` or `host`, and how many eighths of it are stored


Policy = list[list[Part]]  # by region, in the order of the forward pass. A nested region's values are in its outer's.
Residence = Literal["gpu", "host", "again"]
EDITED, AS_WRITTEN = "edited", "as written"


class Cost(TypedDict):
    step_us: float
    temporary_bytes: int
    host_bytes: int


class Fate(TypedDict):
    """Of the values of one name and line, on each GPU and in a whole step."""

    place: Residence
    name: str
    source: str
    bytes: int
    us: float  # to compute them again, which a stored one saves


class RematRecord(TypedDict):
    """The field `remat` of a program's record."""

    outcome: str
    reason: str
    as_written: Cost | None  # in XLA's order
    chosen: Cost | None  # after a quick search
    gpu_bytes: int
    host_bytes: int
    recomputed_us: float
    values: list[Fate]


class PolicyDecision(TypedDict):
    """What hosts agree on, and what a restart replays."""

    choice: Policy | None  # None leaves the step as written
    row_axes: list[list[int]]  # for each GEMM's result that may be stored in part, the axis of its rows
    identity: str  # of the edited program, which all hosts must arrive at
    record: RematRecord
    table: str
    rival_us: float | None  # a time that the step as written is known to reach within the limit
    drops_profile: bool  # the job's is of the step as written, and its names mean other kernels in the edited one


def by_number(pairs: list[list[int]]) -> dict[int, int]:
    """The keys of JSON's own mappings are text."""
    return {each[0]: each[1] for each in pairs}


def as_written(reason: str, cost: Cost | None = None) -> PolicyDecision:
    sizes = {"gpu_bytes": 0, "host_bytes": 0, "recomputed_us": 0}
    record = RematRecord(outcome=AS_WRITTEN, reason=reason, as_written=cost, chosen=None, values=[], **sizes)  # type: ignore[typeddict-item]
    return PolicyDecision(
        choice=None, row_axes=[], identity="", record=record, table="", rival_us=None, drops_profile=False
    )
