"""Reads a jaxpr into steps. Values get one number if the same primitive made them from the same values.

So what the backward pass computes again has the numbers of the forward pass, and a step with no checkpoint, with a
policy and with a full one is the same graph. A slice of a stack has the number of what was stacked.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax._src import source_info_util
from jax._src.sharding_impls import UnspecifiedValue
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params, subjaxprs

from .maps import Manual, Shards
from .steps import REMAT_SCOPE, Body, Equation, Scan, ScanCarry, Tracers, ancestors, makers, needed

_CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
_FIRST_CONSTANT = 1 << 40  # they are counted apart, since hosts may differ in which of them are equal
_NO_SCOPE = source_info_util.NameStack()


class _Place(NamedTuple):
    depth: int = 0  # of scans
    is_transposed: bool = False
    is_redone: bool = False
    manual: tuple[Manual, ...] = ()  # all maps around it
    tracebacks: tuple[Any, ...] = ()


class NumberedJaxpr:
    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr
        self.constants: Tracers = {}
        self.avals: dict[int, Any] = {}
        self._numbers: dict[Hashable, int] = {}
        self._count = itertools.count()
        self._unbarred: dict[int, int] = {}  # what a barrier passes on
        self._scalars: dict[int, int] = {}  # what a broadcast spreads
        self._on_host: dict[int, int] = {}  # what a copy to the host holds
        self._loops: dict[Hashable, list[Scan]] = defaultdict(list)
        self.body = self.apart(jaxpr)

    def apart(self, jaxpr: Any) -> Body:
        """For any arguments."""
        return self._body(jaxpr, [self.fresh() for _ in jaxpr.invars], _Place())

    @cached_property
    def manual_types(self) -> list[Any]:
        """Each way in which a value varies between the GPUs of a map."""
        return [*dict.fromkeys(each.mat for each in (jax.typeof(0), *self.avals.values()) if hasattr(each, "mat"))]

    def fresh(self) -> int:
        return next(self._count)

    def stack(self, loop: Scan, value: int) -> int:
        """Its slices are numbered with their depth: a scan and one inside it can run over the same array."""
        number = self._number("stack", loop.depth, loop.length, value)
        self._numbers["slice", loop.depth, number] = value
        return number

    def _number(self, *key: Hashable) -> int:
        if key not in self._numbers:
            self._numbers[key] = self.fresh()
        return self._numbers[key]

    def _plain(self, number: int) -> int:
        return self._unbarred.get(number, number)

    def _constant(self, value: Any, aval: Any) -> int:
        key = "constant", aval, np.asarray(value, aval.dtype).tobytes() if _is_small(value) else id(value)
        number = self._numbers.setdefault(key, _FIRST_CONSTANT + len(self.constants))
        self.constants[number], self.avals[number] = value, aval
        return number

    def _body(self, jaxpr: Any, inputs: list[int], place: _Place) -> Body:
        steps: list[Equation] = []
        self.avals.update(zip(inputs, jaxpr.in_avals, strict=True))
        results = self._walk(jaxpr, inputs, steps, _NO_SCOPE, place)
        return Body(needed(self.merged(steps, inputs), results, {*inputs, *self.constants}), inputs, results, jaxpr)

    def _walk(
        self, jaxpr: Any, inputs: Sequence[int], steps: list[Equation], outer_scope: Any, outer: _Place
    ) -> list[int]:
        """Appends the steps, with calls inlined, and gives the numbers of the results."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {
            var: self._constant(value, var.aval) for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True)
        }
        tracebacks: dict[Any, Any] = {}

        def read(atom: Any) -> int:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            operands, (scope, place) = [*map(read, eqn.invars)], _enter(eqn, outer_scope, outer)
            if _is_plain_call(eqn):
                results = self._walk(_callee(eqn), operands, steps, scope, place)
            elif _is_of_a_checkpoint(eqn, place, tracebacks):
                results = operands
            else:
                is_backward = place.is_transposed and not place.is_redone
                step = Equation(
                    eqn, tuple(operands), (), scope, is_backward, place.is_redone, tracebacks=place.tracebacks
                )
                if step.is_edge:
                    results = self._shard_map(step, steps, place)
                else:
                    steps.append(step := self._numbered(replace(step, is_pinned=_has_effect(eqn)), place))
                    results = [*step.outputs]
                for number, var in zip(results, eqn.outvars, strict=True):
                    self.avals.setdefault(number, var.aval)
            known.update(zip(eqn.outvars, results, strict=True))
            tracebacks.update(dict.fromkeys(eqn.outvars, eqn.source_info.traceback))
        return [*map(read, jaxpr.outvars)]

    def _numbered(self, step: Equation, place: _Place) -> Equation:
        if step.name == "scan":
            return self._scan(step, place._replace(depth=place.depth + 1))
        if step.is_pinned:
            return replace(step, outputs=tuple(self.fresh() for _ in step.eqn.outvars))
        return replace(step, outputs=tuple(self._outputs(step, place)))

    def _outputs(self, step: Equation, place: _Place) -> list[int]:
        eqn, inputs = step.eqn, [*map(self._plain, step.inputs)]
        if step.name == "optimization_barrier":
            outputs = [self.fresh() for _ in inputs]
            self._unbarred.update(zip(outputs, inputs, strict=True))
            return outputs
        if step.name == "cond":  # the backward pass's copy has more results
            branches = [self._body(each, inputs[1:], place).results for each in eqn.params["branches"]]
            return [self._number("cond", inputs[0], *each) for each in zip(*branches, strict=True)]
        if step.name == "device_put":
            return [self._moved(*each, place) for each in zip(inputs, eqn.params["devices"], eqn.outvars, strict=True)]
        if step.name in ("reshape", "squeeze") and not eqn.outvars[0].aval.shape and inputs[0] in self._scalars:
            return [self._scalars[inputs[0]]]  # JAX 0.11 hoists a shard_map's constants, as vectors of one
        params = tuple((name, _hashable(value)) for name, value in sorted(eqn.params.items()))
        generator = repr(eqn.ctx) if step.name.startswith("random") else ""  # it holds the variant of Threefry
        call = self._number(eqn.primitive, params, generator, place.manual, *inputs)
        outputs = [self._number(call, index, var.aval) for index, var in enumerate(eqn.outvars)]
        if step.name == "broadcast_in_dim" and not eqn.invars[0].aval.shape:
            self._scalars[outputs[0]] = inputs[0]
        return outputs

    def _moved(self, value: int, destination: Any, result: Any, place: _Place) -> int:
        """What a policy has offloaded is the same value when it comes back."""
        if value in self._on_host and destination is jax.memory.Space.Device and (place.depth or place.is_transposed):
            return self._on_host[value]
        number = self._number("device_put", _hashable(destination), value, result.aval)
        if destination is jax.memory.Space.Host and self.avals[value].memory_space is jax.memory.Space.Device:
            self._on_host[number] = value
        return number

    def _shard_map(self, step: Equation, steps: list[Equation], place: _Place) -> list[int]:
        """Appends its body's steps between its edges, and gives the numbers of its results."""
        params, inputs, outputs, inner = step.eqn.params, [], [], list[Equation]()
        manual = Manual(params["mesh"], params["newly_manual_axes"], params["check_vma"], step.eqn.ctx)
        for whole, spec, aval in zip(step.inputs, params["in_specs"], params["jaxpr"].in_avals, strict=True):
            is_literal = whole in self.constants and _is_small(self.constants[whole])
            inputs.append(shard := whole if is_literal else self._number("shard", manual, spec, self._plain(whole)))
            self.avals.setdefault(shard, aval)
            steps.append(replace(step, inputs=(whole,), outputs=(shard,), run=partial(_entered, shard, spec)))
        results = self._walk(params["jaxpr"], inputs, inner, step.scope, place._replace(manual=(*place.manual, manual)))
        steps += [replace(each, manual=(manual, *each.manual)) for each in inner]
        for shard, spec in zip(results, params["out_specs"], strict=True):
            outputs.append(whole := self._number("whole", manual, spec, shard))
            if manual.is_exact(spec):
                self._numbers["shard", manual, spec, whole] = shard
            steps.append(replace(step, inputs=(shard,), outputs=(whole,), run=partial(_left, manual, whole, spec)))
        return outputs

    def _scan(self, step: Equation, place: _Place) -> Equation:
        """A carry takes the number of an earlier scan's if both begin alike and, supposing that, go on alike."""
        params = step.eqn.params
        constants, firsts, arrays = map(list, params["ft_in"].update(step.inputs).unpack())
        slices = [self._number("slice", place.depth, self._plain(n)) for n in arrays]
        earlier = self._loops[place.depth, place.manual, params["length"], params["reverse"]]
        twins = self._twins(firsts, step.inputs, earlier)
        while True:
            currents = [twins[index].current if index in twins else self.fresh() for index in range(len(firsts))]
            body = self._body(params["jaxpr"], [*constants, *currents, *slices], place)
            alike = {index: twin for index, twin in twins.items() if twin.following == body.results[index]}
            if alike == twins:
                break
            twins = alike
        lasts = [self._number("last", n) for n in currents]
        carries = [*map(ScanCarry, firsts, currents, body.results, lasts)]
        sliced = dict(zip(slices, arrays, strict=True))
        loop = Scan(body.steps, constants, carries, sliced, {}, params["length"], params["reverse"], place.depth)
        stacked = body.results[len(carries) :]
        stacks = [self.stack(loop, n) for n in stacked]
        earlier.append(loop := replace(loop, stacks=dict(zip(stacks, stacked, strict=True))))
        return replace(step, outputs=(*lasts, *stacks), body=loop, is_pinned=any(each.is_pinned for each in loop.steps))

    def _twins(self, firsts: list[int], operands: Collection[int], earlier: list[Scan]) -> dict[int, ScanCarry]:
        """A guess, from the scan that shares the most operands."""
        nearest = max(reversed(earlier), key=lambda loop: len({*loop.operands} & {*operands}), default=None)
        unused, found = [*nearest.carries] if nearest else [], {}
        for index, first in enumerate(map(self._plain, firsts)):
            if twin := next((each for each in unused if self._plain(each.first) == first), None):
                found[index] = twin
                unused.remove(twin)
        return found

    def merged(self, steps: Iterable[Equation], inputs: Collection[int]) -> list[Equation]:
        """Each computation once, where it was first, in the form with the most results. Not always in order."""
        given, kept, maker = {*inputs, *self.constants}, dict[Equation, Equation](), dict[int, Equation]()
        first_form: dict[Equation, Equation] = {}
        scans: list[Equation] = []
        for step in steps:
            if not step.is_pinned and all(n in given or n in maker for n in step.outputs):
                continue
            narrow = _narrower(step, maker, [kept[each] for each in scans])
            if narrow and narrow not in ancestors((maker[n] for n in step.inputs if n in maker), maker):
                wide = self._joined(narrow, step)
                first_form[wide] = first_form.get(narrow, narrow)
                kept[first_form[wide]] = wide
                maker.update((n, wide) for n in wide.outputs if n not in given and maker.get(n, narrow) is narrow)
                continue
            kept[step] = step
            maker |= {n: step for n in step.outputs if n not in given and n not in maker}
            scans += [step] * bool(step.body and not step.is_pinned)
        return [*kept.values()]

    def _joined(self, narrow: Equation, wide: Equation) -> Equation:
        if not wide.body:
            return replace(narrow, eqn=wide.eqn, inputs=wide.inputs, outputs=wide.outputs)
        one, other = narrow.loop, wide.body
        loop = replace(
            one,
            constants=[*dict.fromkeys(one.constants + other.constants)],
            carries=[*{each.current: each for each in one.carries + other.carries}.values()],
            slices=other.slices | one.slices,
            stacks=one.stacks | other.stacks,
        )
        steps = needed(self.merged(one.steps + other.steps, loop.inputs), loop.results, {*loop.inputs, *self.constants})
        return replace(
            narrow, inputs=loop.operands, outputs=loop.outputs, body=replace(loop, steps=steps), is_joined=True
        )


def _narrower(step: Equation, maker: dict[int, Equation], scans: list[Equation]) -> Equation | None:
    """An earlier step whose work this one repeats."""
    if step.is_pinned:
        return None
    if not (loop := step.body):
        overlapping = (maker[n] for n in step.outputs if n in maker and maker[n].name == step.name)
        return next((each for each in overlapping if not each.is_pinned and {*each.outputs} <= {*step.outputs}), None)
    alike = (each for each in scans if (each.loop.length, each.loop.reverse) == (loop.length, loop.reverse))
    return next((each for each in alike if work_of(each.loop) & work_of(loop)), None)


def work_of(loop: Scan) -> set[int]:
    """Two scans that share any of these compute the same."""
    return {*(each.current for each in loop.carries), *makers(step for step in loop.steps if step.is_heavy)}


def _enter(eqn: Any, scope: Any, place: _Place) -> tuple[Any, _Place]:
    """The scope loses JAX's word for recomputation, since the step may now run in either pass."""
    own = eqn.source_info.name_stack.stack
    names = {each.name for each in own}
    is_transposed = any(isinstance(each, source_info_util.Transform) and each.name == "transpose" for each in own)
    scope += source_info_util.NameStack(tuple(each for each in own if each.name != REMAT_SCOPE))
    return scope, place._replace(
        is_transposed=place.is_transposed or is_transposed,
        is_redone=place.is_redone or REMAT_SCOPE in names,
        tracebacks=(eqn.source_info.traceback, *place.tracebacks),
    )


def _is_plain_call(eqn: Any) -> bool:
    """A `jit` that states layouts stays whole, and so does an empty one that states shardings."""
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in _CALLS
    params = eqn.params
    has_work = params["jaxpr"].eqns or not _states_shardings(eqn)
    return has_work and not any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))


def _states_shardings(eqn: Any) -> bool:
    shardings = *eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())
    return not all(isinstance(each, UnspecifiedValue) for each in shardings)


def _callee(eqn: Any) -> Any:
    """Each sharding that the call states gets an empty `jit` of its own. A constraint would change the value's type."""
    jaxpr = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    if not _states_shardings(eqn):
        return jaxpr

    def constrained(values: Sequence[Any], side: str) -> list[Any]:
        return [
            value if isinstance(sharding, UnspecifiedValue) else jax.jit(_same, out_shardings=sharding)(value)
            for value, sharding in zip(values, eqn.params[side], strict=True)
        ]

    def call(*operands: Any) -> list[Any]:
        return constrained(jaxpr_as_fun(jaxpr)(*constrained(operands, "in_shardings")), "out_shardings")

    with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
        return jax.make_jaxpr(call)(*jaxpr.in_avals)


def _same(value: Any) -> Any:
    return value


def _is_of_a_checkpoint(eqn: Any, place: _Place, tracebacks: dict[Any, Any]) -> bool:
    """Whether it only serves the checkpoint that was written. JAX gives the `reduce_precision` that it puts on a saved
    value the traceback of that value's maker, or none. One that the user wrote stays."""
    name, traceback = eqn.primitive.name, eqn.source_info.traceback
    if name != "reduce_precision":
        return name == "name" or (name == "optimization_barrier" and place.is_transposed)
    (operand,), limits = eqn.invars, jax.numpy.finfo(eqn.outvars[0].aval.dtype)
    if (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) != (limits.nexp, limits.nmant):
        return False
    return isinstance(operand, Literal) or traceback is None or tracebacks.get(operand, traceback) is traceback


def _has_effect(eqn: Any) -> bool:
    """A callback counts even if it is pure: the user's code is to run as often as it did."""
    if any(type(each).__name__ != "NamedAxisEffect" for each in eqn.effects):
        return True
    if eqn.primitive.name == "rng_uniform" or "callback" in eqn.primitive.name:
        return True
    inner = () if eqn.primitive.name == "scan" else jaxprs_in_params(eqn.params)
    return any(_holds_effect(jaxpr) for jaxpr in inner)


def _holds_effect(jaxpr: Any) -> bool:
    names = (each.primitive.name for each in jaxpr.eqns)
    has_one = any(name == "rng_uniform" or "callback" in name for name in names)
    return has_one or any(map(_holds_effect, subjaxprs(jaxpr)))


def _entered(shard: int, spec: Any, values: Tracers, _used: Collection[int]) -> Tracers:
    (whole,) = values.values()
    return {shard: Shards(whole, spec)}


def _left(manual: Manual, whole: int, spec: Any, values: Tracers, _used: Collection[int]) -> Tracers:
    (value,) = values.values()
    operands = [value] if isinstance(value, Shards) else []  # else a literal
    return {whole: manual.call(lambda shards: shards[0] if shards else value, operands, spec)}


def _is_small(value: Any) -> bool:
    return not isinstance(value, jax.Array) and np.ndim(value) == 0


def _hashable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value.hex() if isinstance(value, float) else cast(Hashable, value)  # 0.0 equals -0.0
