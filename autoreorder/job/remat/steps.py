"""A program as steps on numbered values, and what some of its values need."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax._src import source_info_util

from .maps import Manual

Tracers = dict[int, Any]  # tracers by number

REMAT_SCOPE = "rematted_computation"  # JAX's own name for what runs again
_HEAVY = ("dot_general", "conv_general", "ffi_call", "pallas_call", "custom_partitioning", "attention", "attn", "gemm")


class ScanCarry(NamedTuple):
    first: int
    current: int
    following: int
    last: int


@dataclass(frozen=True, eq=False)
class Scan:
    """A scan. Each value in its body is a function of the position along the arrays, whichever way the scan runs."""

    steps: list[Equation]
    constants: list[int]
    carries: list[ScanCarry]
    slices: dict[int, int]  # the array of each
    stacks: dict[int, int]  # the value that each is the stack of
    length: int
    reverse: bool
    depth: int

    @property
    def inputs(self) -> list[int]:
        return [*self.constants, *(each.current for each in self.carries), *self.slices]

    @property
    def results(self) -> list[int]:
        return [*(each.following for each in self.carries), *self.stacks.values()]

    @property
    def operands(self) -> tuple[int, ...]:
        return (*self.constants, *(each.first for each in self.carries), *self.slices.values())

    @property
    def outputs(self) -> tuple[int, ...]:
        return (*(each.last for each in self.carries), *self.stacks)


@dataclass(frozen=True, eq=False)
class Body:
    """Of a `while_loop`, a branch, or the whole program."""

    steps: list[Equation]
    inputs: list[int]
    results: list[int]
    jaxpr: Any  # that it was read from


@dataclass(frozen=True, eq=False)
class Equation:
    eqn: Any  # None for a step that only runs others
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scope: Any  # JAX's `NameStack`
    is_backward: bool = False
    is_redone: bool = False  # as written
    is_pinned: bool = False  # it has an effect, so it runs exactly once, and in its turn
    tracebacks: tuple[Any, ...] = ()  # its own, which ends at the nearest `jit`, and then its callers'
    manual: tuple[Manual, ...] = ()  # the maps around it within its sequence, the outermost first
    body: Scan | None = None
    is_joined: bool = False  # its body is that of two scans, so `eqn` is not all of it
    run: Callable[[Tracers, Collection[int]], Tracers] | None = None  # in the place of `eqn`; told which are wanted

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def is_heavy(self) -> bool:
        """XLA fuses the others into their readers."""
        return self.body is not None or any(word in self.name for word in _HEAVY)

    @property
    def loop(self) -> Scan:
        assert self.body
        return self.body

    @property
    def is_edge(self) -> bool:
        """It gives a map a shard of an array, or makes an array of a map's shards. That moves no data."""
        return self.name == "shard_map"

    def within(self, name: str) -> Equation:
        return replace(self, scope=source_info_util.new_name_stack(name) + self.scope)


def makers(steps: Iterable[Equation], given: Container[int] = ()) -> dict[int, Equation]:
    """The first step that makes each value."""
    found: dict[int, Equation] = {}
    for step in steps:
        for number in step.outputs:
            if number not in given:
                found.setdefault(number, step)
    return found


def needed(steps: Sequence[Equation], wanted: Iterable[int], given: Container[int] = ()) -> list[Equation]:
    """The pinned steps and all that they and the wanted values need, in their order, but each after its makers."""
    maker = makers(steps, given)
    live = ancestors([*(step for step in steps if step.is_pinned), *(maker[n] for n in wanted if n in maker)], maker)
    order: list[Equation] = []
    seen: set[Equation] = set()
    pending = [(step, False) for step in reversed(steps) if step in live]
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            order.append(step)
        elif step not in seen:
            seen.add(step)
            pending += [(step, True), *((maker[n], False) for n in reversed(step.inputs) if n in maker)]
    return order


def ancestors(steps: Iterable[Equation], maker: dict[int, Equation]) -> set[Equation]:
    """With the steps themselves."""
    found, pending = set[Equation](), list(steps)
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += [maker[n] for n in step.inputs if n in maker]
    return found


def reads(steps: Sequence[Equation], wanted: Iterable[int] = ()) -> list[int]:
    """What the steps, which are in order, and the wanted values need from elsewhere."""
    made, found = set[int](), set[int]()
    for step in steps:
        found.update(n for n in step.inputs if n not in made)
        made.update(step.outputs)
    return sorted(found.union(n for n in wanted if n not in made))


def redoable(steps: Sequence[Equation], wanted: Iterable[int], given: Container[int]) -> list[Equation]:
    """As `needed`, for a second run."""
    return needed([step for step in steps if not step.is_pinned], wanted, given)


def size_of(aval: Any) -> int:
    """In bytes. A token has none."""
    return int(math.prod(aval.shape) * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0
