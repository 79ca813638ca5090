"""Traces steps, and scans over some of their iterations that store or read more values than they did."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax._src import ad_util, core, source_info_util

from .numbering import NumberedJaxpr
from .steps import Equation, Scan, Tracers, makers, needed, reads

_REPEATS_STACKED_GEMMS = jax.__version_info__ < (0, 12)  # to write straight into the stack, unless a barrier hides it
_PLAIN_FLOATS = ("bfloat16", "float16", "float32")  # `reduce_precision` would clip the 8-bit ones


def trace(
    program: NumberedJaxpr, steps: Sequence[Equation], given: Tracers, wanted: Sequence[int], stored: Iterable[int] = ()
) -> Tracers:
    """A stored value is rounded where it is made, as JAX does for a policy, so that both passes read the same bits."""
    values = program.constants | given
    steps = needed(steps, wanted, values)
    read = {n for step in steps for n in step.inputs}
    _run(program, steps, values, {*wanted}, read.intersection(stored))
    return {number: values[number] for number in wanted}


def _run(program: NumberedJaxpr, steps: list[Equation], values: Tracers, wanted: set[int], rounded: set[int]) -> None:
    """Neighbours that lie in like maps run in one."""
    last_read = {n: place for place, step in enumerate(steps) for n in step.inputs}
    used, done = wanted | last_read.keys(), 0
    for manual, neighbours in groupby(steps, lambda step: step.manual[:1]):
        done += len(group := [*neighbours])
        if manual:
            read_later = [n for n in makers(group, values) if n in wanted or last_read.get(n, -1) >= done]
            values |= _run_mapped(program, group, values, read_later, rounded)
            continue
        for step in group:
            with _as_written(step) if step.eqn else nullcontext():
                for number, value in _results(program, step, values, used).items():
                    if number not in values:
                        values[number] = jax.tree.map(_rounded, value) if number in rounded else value


def _run_mapped(
    program: NumberedJaxpr, steps: list[Equation], values: Tracers, wanted: list[int], rounded: set[int]
) -> Any:
    def local(shards: Tracers) -> Tracers:
        made = program.constants | shards
        _run(program, [replace(step, manual=step.manual[1:]) for step in steps], made, {*wanted}, rounded)
        return {n: made[n] for n in wanted}

    operands = {n: values[n] for step in steps for n in step.inputs if n in values and n not in program.constants}
    return steps[0].manual[0].run(local, operands, program.manual_types)


@contextmanager
def _as_written(step: Equation) -> Iterator[None]:
    scope = source_info_util.current_name_stack() + step.scope
    with source_info_util.user_context(step.eqn.source_info.traceback, name_stack=scope), step.eqn.ctx.manager:
        yield


def _results(program: NumberedJaxpr, step: Equation, values: Tracers, used: Collection[int]) -> Tracers:
    if step.run:
        return step.run({n: values[n] for n in step.inputs}, used)
    if step.is_joined:
        return whole_scan(program, step, step.loop, values, used)
    primitive = step.eqn.primitive
    results = primitive.bind(*(values[n] for n in step.inputs), **primitive.get_bind_params(step.eqn.params))
    return dict(zip(step.outputs, results if primitive.multiple_results else [results], strict=True))


def _rounded(value: Any) -> Any:
    if jax.typeof(value).dtype.name not in _PLAIN_FLOATS:
        return value
    limits = jax.numpy.finfo(value.dtype)
    return lax.reduce_precision(value, limits.nexp, limits.nmant)


def whole_scan(program: NumberedJaxpr, step: Equation, loop: Scan, values: Tracers, used: Collection[int]) -> Tracers:
    loop = replace(loop, stacks={stack: value for stack, value in loop.stacks.items() if stack in used})
    sweep = Sweep(program, loop, values, step.eqn.params["unroll"])
    return sweep.outputs(sweep.run(sweep.start(is_whole=True), loop.length)[0])


class SweepState(NamedTuple):
    """Between two parts of a scan. Parts index the whole arrays, since a slice or a concatenation would be a copy."""

    position: Any  # None if there is only one part, and JAX does the indexing
    carry: list[Any]
    stacks: list[Any]


class Saved(NamedTuple):
    """What a forward part leaves for its backward part.

    A value goes to the host an iteration after it was made, and comes back an iteration before it is read, so that each
    copy has a whole iteration to hide behind. So each row of a stack there holds the value of the iteration before.
    """

    gpu: Tracers
    host: Tracers
    latest: Tracers  # of those on the host, the last iteration's


@dataclass(frozen=True, eq=False)
class Sweep:
    program: NumberedJaxpr
    loop: Scan
    values: Tracers  # its operands
    unroll: int

    def start(self, is_whole: bool) -> SweepState:
        loop, carry = self.loop, [self.values[each.first] for each in self.loop.carries]
        if is_whole:
            return SweepState(None, carry, [])
        avals = (core.unmapped_leading_aval(loop.length, self.program.avals[n]) for n in loop.stacks.values())
        return SweepState(np.int32((loop.length - 1) * loop.reverse), carry, [*map(_zeros, avals)])

    def outputs(self, state: SweepState) -> Tracers:
        return dict(zip(self.loop.outputs, state.carry + state.stacks, strict=True))

    def run(
        self,
        state: SweepState,
        count: int,
        gpu: Sequence[int] = (),
        host: Sequence[int] = (),
        saved: Saved | None = None,
    ) -> tuple[SweepState, Saved]:
        """The next iterations. They store the values of `gpu` and `host`, or else read those that were `saved`."""
        loop, is_whole, read = self.loop, state.position is None, saved or Saved({}, {}, {})
        wanted = [*loop.results, *gpu, *host]
        steps = needed(loop.steps, wanted, {*loop.inputs, *read.gpu, *read.host, *self.program.constants})
        used, gemms = reads(steps, wanted), makers(step for step in steps if step.eqn and step.name == "dot_general")
        products = [n for n in (*gpu, *loop.stacks.values()) if n in gemms and _REPEATS_STACKED_GEMMS]
        constants = {n: self.values[n] for n in loop.constants if n in used}
        arrays = {n: self.values[array] for n, array in loop.slices.items() if n in used}

        def iteration(carried: tuple[SweepState, Tracers], rows: tuple[Tracers, Tracers, Tracers]) -> tuple[Any, Any]:
            ((position, carry, stacks), held), (slices, from_gpu, from_host) = carried, rows
            if not is_whole:
                slices = {n: _row(array, position) for n, array in arrays.items()}
            given = constants | slices | from_gpu | (held if saved else {})
            given.update(zip((each.current for each in loop.carries), carry, strict=True))
            made = trace(self.program, steps, given, wanted, [*gpu, *host])
            carry = [made[each.following] for each in loop.carries]
            made |= {n: lax.optimization_barrier(made[n]) for n in products}
            new_rows = [made[n] for n in loop.stacks.values()]
            if not is_whole:
                stacks = [_with_row(*each, position) for each in zip(stacks, new_rows, strict=True)]
                position, new_rows = position + (-1 if loop.reverse else 1), []
            sent = {n: to_host(held[n]) for n in host}
            held = {n: made[n] for n in host} | {n: to_gpu(row) for n, row in from_host.items()}
            return (SweepState(position, carry, stacks), held), (new_rows, {n: made[n] for n in gpu}, sent)

        held = read.latest | self._zeros_like(host)
        rows = arrays if is_whole else {}, read.gpu, read.host
        (state, held), (stacks, on_gpu, on_host) = lax.scan(
            iteration, (state, held), rows, length=count, reverse=loop.reverse, unroll=self.unroll
        )
        return state._replace(stacks=stacks) if is_whole else state, Saved(on_gpu, on_host, held)

    def _zeros_like(self, numbers: Sequence[int]) -> Tracers:
        """Each is made in the maps that its value is."""
        maker, avals = makers(self.loop.steps), self.program.avals

        def step(n: int) -> Equation:
            manual = maker[n].manual if n in maker else ()
            return Equation(None, (), (n,), None, manual=manual, run=lambda *_: {n: _zeros(avals[n])})

        return trace(self.program, [*map(step, numbers)], {}, numbers)

    def run_segments(self, state: SweepState, count: int, every: int) -> tuple[SweepState, SweepState]:
        """With the state before each segment, stacked."""
        return lax.scan(  # type: ignore[no-any-return]
            lambda state, _: (self.run(state, every)[0], state._replace(stacks=[])), state, length=count // every
        )

    def reverse_segments(
        self, state: SweepState, forward: Sweep, starts: SweepState, every: int, gpu: Sequence[int]
    ) -> SweepState:
        """Each segment of the forward pass runs again, and stores for as long as its own backward pass takes."""

        def segment(state: SweepState, start: SweepState) -> tuple[SweepState, None]:
            return self.run(state, every, saved=forward.run(start, every, gpu)[1])[0], None

        return lax.scan(segment, state, starts, reverse=True)[0]  # type: ignore[no-any-return]


def to_host(value: Any) -> Any:
    return jax.device_put(value, jax.memory.Space.Host)


def to_gpu(value: Any) -> Any:
    return jax.device_put(value, jax.memory.Space.Device)


def _zeros(aval: Any) -> Any:
    """For random keys JAX's own gives a tangent, which holds nothing."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_zeros(core.physical_aval(aval)), dtype=aval.dtype)
    return ad_util.zeros_like_aval(aval)


def _row(array: Any, position: Any) -> Any:
    return lax.dynamic_index_in_dim(array, position, 0, keepdims=False, allow_negative_indices=False)


def _with_row(array: Any, row: Any, position: Any) -> Any:
    return lax.dynamic_update_index_in_dim(array, row, position, 0, allow_negative_indices=False)
