"""What can be stored and computed again, and a choice among it. In bytes and nanoseconds, for one iteration."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Value(NamedTuple):
    size: int
    store_time: int | None  # to write it and read it back; None if it cannot be stored
    makers: tuple[int, ...] = ()  # any one of these works gives it
    can_move: bool = False  # to the host
    changes_rounding: bool = False  # if it is stored
    time_to_leave: float = 1.0  # the share of the forward pass in which it can go to the host


class RematWork(NamedTuple):
    time: int
    inputs: tuple[int, ...]
    size: int = 0  # what it holds while its iteration runs
    is_fine: bool = False  # it only serves to fill memory more closely, as two parts of a loop do too


class Region(NamedTuple):
    values: dict[int, Value]
    works: list[RematWork]
    needs: list[int]  # the values that the gradient reads
    length: int = 1
    runs: int = 1  # of the whole, in a step
    forward_time: int = 0
    carried_size: int | None = None  # None if the forward pass cannot run again from its carry


class RematQuestion(NamedTuple):
    regions: list[Region]
    gpu_size: int | None  # what may be stored; None for as little as can be
    host_size: int = 0
    to_host_bytes_per_ns: float = 1.0
    to_gpu_bytes_per_ns: float = 1.0
    rounding_time: int = 0  # what a choice has to gain, in a step, if it changes the rounding


class LoopForm(Enum):
    """How a loop's iterations may differ."""

    UNIFORM = auto()
    TWO_PARTS = auto()
    SEGMENTS = auto()  # the earlier part stores only every so-manyth carry


class Cut(NamedTuple):
    """What some iterations store, and what their backward pass does to get the rest."""

    iterations: int
    every: int  # the length of a segment; 0 for none
    gpu: list[int]
    host: list[int]
    works: list[int]


class RematSolution(NamedTuple):
    cuts: list[list[Cut]]  # by region, the earlier iterations first
    time: int  # in a step: storing, computing again and waiting for the host
    gpu_size: int
    host_size: int
