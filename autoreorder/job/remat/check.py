"""Proves that two jaxprs compute the same, with the same effects and random numbers. It shares nothing with the edit.

Both run on symbolic values, every scan iteration by iteration. So it assumes nothing of how loops were paired or split.
The results and the list of effects must be the very same terms. Rounding is not modelled.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from .terms import Term, TermTable

_UNROLLED_OPERATIONS = 300_000  # about a second; beyond it, a loop around whole gradients is proven by induction
_MOST_OPERATIONS = 8_000_000
_CALLED = {"jit": "jaxpr", "remat2": "jaxpr"} | dict.fromkeys(
    ("eval_jaxpr", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"
)
_IDENTITIES = {"name", "optimization_barrier", "pvary"}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}

_Rule = Callable[[list[Term]], list[Term] | None]  # None: no law applies


def difference(original: Any, edited: Any) -> str:
    """Why the two are not proven to be the same. Empty if they are."""
    if _types(original) != _types(edited):
        return "the types of its arguments or results differ"
    folds = _operations(original, folds=False) > _UNROLLED_OPERATIONS
    if (count := _operations(original, folds)) > _MOST_OPERATIONS:
        return f"its loops run {count:,} operations, and the check follows at most {_MOST_OPERATIONS:,}"
    run = _Interpreter(folds)
    arguments = [run.terms.of("argument", index) for index in range(len(original.in_avals))]
    (results, effects), (new_results, new_effects) = (run.apart(each, arguments) for each in (original, edited))
    if effects != new_effects:
        return "its effects differ"
    differing = [index for index, pair in enumerate(zip(results, new_results, strict=True)) if pair[0] != pair[1]]
    return f"its result {differing[0]} differs" if differing else ""


def _types(jaxpr: Any) -> str:
    """As printed. That omits only a mesh of automatic axes, which spreads from value to value and binds nothing."""
    return repr((jaxpr.in_avals, jaxpr.out_avals))


def _operations(jaxpr: Any, folds: bool) -> int:
    def of(eqn: Any) -> int:
        is_unrolled = eqn.primitive.name == "scan" and not (folds and _holds_gradient(eqn))
        inside = sum(_operations(each, folds) for each in jaxprs_in_params(eqn.params))
        return 1 + inside * (eqn.params["length"] if is_unrolled else 1)

    return sum(map(of, jaxpr.eqns))


def _inside(eqn: Any) -> Iterator[Any]:
    for jaxpr in jaxprs_in_params(eqn.params):
        for each in jaxpr.eqns:
            yield each
            yield from _inside(each)


def _holds_gradient(scan: Any) -> bool:
    """As a loop that accumulates gradients does. This only picks the method of proof, and either is sound."""
    directions = {each.params["reverse"] for each in _inside(scan) if each.primitive.name == "scan"}
    return not scan.params["reverse"] and len(directions) == 2


def _acts(eqn: Any) -> bool:
    """Whether running it twice, or not at all, could be told."""
    names = [each.primitive.name for each in (eqn, *_inside(eqn))]
    is_declared = any(type(each).__name__ != "NamedAxisEffect" for each in eqn.effects)
    return is_declared or any(name == "rng_uniform" or "callback" in name for name in names)


def _identity(value: Any) -> Hashable:
    if isinstance(value, float):
        return value.hex()
    return value if isinstance(value, Hashable) and _can_hash(value) else ("object", id(value))


def _can_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


class _Interpreter:
    def __init__(self, folds: bool) -> None:
        self.terms, self._folds, self._depth = TermTable(), folds, 0
        self._effects: Term = 0  # all so far, in their order
        self._prepared: dict[Any, tuple[list[Term], list[tuple[_Rule, list[int]]], list[int]]] = {}

    def apart(self, jaxpr: Any, arguments: list[Term]) -> tuple[list[Term], Term]:
        """Its results, and its own effects."""
        outer, self._effects = self._effects, self.terms.of("no effects", self._depth)
        results = self._call(jaxpr, arguments)
        own, self._effects = self._effects, outer
        return results, own

    def _call(self, jaxpr: Any, arguments: list[Term]) -> list[Term]:
        if jaxpr not in self._prepared:
            self._prepared[jaxpr] = self._prepare(jaxpr)
        constants, operations, results = self._prepared[jaxpr]
        values = constants + arguments
        for rule, operands in operations:
            values += rule([values[each] for each in operands]) or ()
        return [values[each] for each in results]

    def _prepare(self, jaxpr: Any) -> tuple[list[Term], list[tuple[_Rule, list[int]]], list[int]]:
        """Values lie in one list: constants, arguments, and then results as they come."""
        atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
        literals = [atom for atom in atoms if isinstance(atom, Literal)]
        constants = [self._constant(each.val, each.aval) for each in literals]
        constants += [self._constant(value, var.aval) for value, var in zip(jaxpr.consts, jaxpr.constvars, strict=True)]
        made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
        place = {id(atom): index for index, atom in enumerate([*literals, *jaxpr.constvars, *jaxpr.invars, *made])}
        operations = [(self._rule(eqn), [place[id(atom)] for atom in eqn.invars]) for eqn in jaxpr.eqns]
        return constants, operations, [place[id(atom)] for atom in jaxpr.outvars]

    def _constant(self, value: Any, aval: Any) -> Term:
        if isinstance(value, jax.Array) or not hasattr(aval, "dtype"):
            return self.terms.of("array", id(value))
        return self.terms.constant(np.asarray(value, aval.dtype))

    def _rule(self, eqn: Any) -> _Rule:
        name = eqn.primitive.name
        if name in _CALLED:
            return partial(self._call, eqn.params[_CALLED[name]])
        if name == "scan":
            return partial(self._induction if self._folds and _holds_gradient(eqn) else self._scan, eqn)
        if name == "shard_map":
            return partial(self._shard_map, eqn.params)
        params = tuple((key, _identity(value)) for key, value in sorted(eqn.params.items()))
        generator = repr(eqn.ctx) if name.startswith("random") else ""  # which names the variant of Threefry
        types = tuple(getattr(each.aval, "dtype", None) for each in eqn.outvars)
        operation = self.terms.of("primitive", eqn.primitive, params, generator, types)
        if _acts(eqn):
            return partial(self._act, operation, len(types))
        if name in ("cond", "while"):
            return partial(self._cond if name == "cond" else self._while, eqn.params)
        law = _law(self.terms, eqn, operation)
        of, indices = self.terms.of, range(len(types))
        return lambda operands: (law and law(operands)) or [of(operation, index, *operands) for index in indices]

    def _act(self, operation: Term, count: int, operands: list[Term]) -> list[Term]:
        self._effects = self.terms.of("effect", self._effects, operation, *operands)
        return [self.terms.of("result of", self._effects, index) for index in range(count)]

    def _cond(self, params: Any, operands: list[Term]) -> list[Term]:
        results = [self._call(branch, operands[1:]) for branch in params["branches"]]
        return [self.terms.of("case", operands[0], *each) for each in zip(*results, strict=True)]

    def _while(self, params: Any, operands: list[Term]) -> list[Term]:
        """By induction: loops that begin alike are the same if their tests and bodies do the same to any carry."""
        of, test, body = self.terms.of, params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        self._depth += 1
        carry = [of("any carry", self._depth, index) for index in range(len(operands) - body)]
        goes_on = self._call(params["cond_jaxpr"], operands[:test] + carry)
        results = self._call(params["body_jaxpr"], operands[test:body] + carry)
        self._depth -= 1
        loop = of("while", self._depth, tuple(operands[body:]), *goes_on, tuple(results))
        return [of("last", loop, each) for each in carry]

    def _shard_map(self, params: Any, operands: list[Term]) -> list[Term]:
        mesh, manual, terms = params["mesh"], params["newly_manual_axes"], self.terms

        def is_exact(spec: Any) -> bool:
            unnamed = manual - set(jax.tree.leaves(spec.partitions))
            return bool(params["check_vma"]) or all(mesh.shape[axis] == 1 for axis in unnamed)

        def shard(spec: Any, term: Term) -> Term:
            is_constant = terms.parts(term, "constant") or terms.parts(term, "array")
            return term if is_constant and not any(spec.partitions) else terms.shard((mesh, manual, spec), term)

        results = self._call(params["jaxpr"], [*map(shard, params["in_specs"], operands)])
        pairs = zip(params["out_specs"], results, strict=True)
        return [terms.of("whole", (mesh, manual, spec), is_exact(spec), term) for spec, term in pairs]

    def _scan(self, eqn: Any, operands: list[Term]) -> list[Term]:
        constants, carry, arrays = map(list, eqn.params["ft_in"].update(operands).unpack())
        length, direction, rows = eqn.params["length"], -1 if eqn.params["reverse"] else 1, []
        if not length:
            return carry + [self.terms.of("no rows", each.aval) for each in eqn.outvars[len(carry) :]]
        for index in range(length)[::direction]:
            slices = [self.terms.row(array, index, length) for array in arrays]
            results = self._call(eqn.params["jaxpr"], constants + carry + slices)
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        return carry + [self.terms.stack(each) for each in zip(*rows[::direction], strict=True)]

    def _induction(self, eqn: Any, operands: list[Term]) -> list[Term]:
        """Two loops are the same if they begin alike, and their bodies do the same to any carry at any index."""
        (constants, firsts, arrays), of = map(list, eqn.params["ft_in"].update(operands).unpack()), self.terms.of
        self._depth += 1
        carry = [of("any carry", self._depth, index) for index in range(len(firsts))]
        slices = [of("any row", self._depth, array) for array in arrays]
        results, effects = self.apart(eqn.params["jaxpr"], constants + carry + slices)
        has_effects = effects != of("no effects", self._depth)
        self._depth -= 1
        loop = of("loop", self._depth, eqn.params["length"], tuple(firsts), tuple(results[: len(carry)]), effects)
        if has_effects:
            loop = self._effects = of("effect", self._effects, loop)
        return [of("last", loop, each) for each in carry] + [of("rows", loop, each) for each in results[len(carry) :]]


def _law(terms: TermTable, eqn: Any, operation: Term) -> _Rule | None:
    """What is known of a primitive with these shapes. The law gives None for operands that it says nothing of."""
    name, params = eqn.primitive.name, eqn.params
    if name in _IDENTITIES or _changes_nothing(eqn):
        return lambda operands: operands
    if not (
        eqn.invars and eqn.outvars and hasattr(eqn.invars[0].aval, "shape") and hasattr(eqn.outvars[0].aval, "shape")
    ):
        return None
    shape, result = eqn.invars[0].aval.shape, eqn.outvars[0].aval
    if name in _ARITHMETIC and not result.shape and jax.numpy.issubdtype(result.dtype, np.integer):
        return partial(_arithmetic, terms, _ARITHMETIC[name], np.iinfo(result.dtype), result.dtype)
    if name == "convert_element_type" and not shape and not jax.numpy.issubdtype(result.dtype, jax.dtypes.extended):
        return partial(_converted, terms, result.dtype)
    if name == "broadcast_in_dim" and len(eqn.invars) == 1 and result.shape == (1, *shape):
        is_in_order = tuple(params["broadcast_dimensions"]) == tuple(range(1, len(shape) + 1))
        return (lambda operands: [terms.of("one row", *operands)]) if is_in_order else None
    if (
        name in ("squeeze", "reshape")
        and shape == (1, *result.shape)
        and (name == "squeeze" or not params["dimensions"])
    ):
        return lambda operands: [*(terms.parts(operands[0], "one row") or ())] or None
    if name == "dynamic_slice" and shape and result.shape == (1, *shape[1:]):
        return partial(_read_row, terms, shape[0])
    if name == "dynamic_update_slice" and shape and eqn.invars[1].aval.shape == (1, *shape[1:]):
        return partial(_write_row, terms, shape[0])
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        cut = [axis for axis, size in enumerate(shape) if result.shape[axis] != size]
        if len(cut) == 1:
            (axis,), (starts, stops) = cut, (params["start_indices"], params["limit_indices"])
            return lambda operands: [terms.span(operands[0], axis, starts[axis], stops[axis], shape[axis])]
    if name == "concatenate" and len(eqn.invars) == 2:
        return lambda operands: None if (whole := terms.joined(params["dimension"], *operands)) is None else [whole]
    if name == "dot_general":
        (contracted, _), (batch, _) = params["dimension_numbers"]
        free = (axis for axis in range(len(shape)) if axis not in contracted and axis not in batch)
        result_axes = {axis: index for index, axis in enumerate(free, len(batch))}
        return lambda operands: [terms.product(operation, operands[0], operands[1], result_axes)]
    return None


def _changes_nothing(eqn: Any) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if name == "device_put":
        return all(isinstance(each, jax.memory.Space) for each in params["devices"])
    if name == "reduce_precision":
        limits = jax.numpy.finfo(eqn.outvars[0].aval.dtype)
        return bool(params["exponent_bits"] >= limits.nexp and params["mantissa_bits"] >= limits.nmant)
    if name == "reshard":
        return not eqn.outvars[0].aval.shape and jax.numpy.issubdtype(eqn.outvars[0].aval.dtype, np.integer)
    return bool(name == "convert_element_type" and eqn.invars[0].aval.dtype == params["new_dtype"])


def _arithmetic(terms: TermTable, apply: Any, limits: Any, dtype: Any, operands: list[Term]) -> list[Term] | None:
    numbers = [*map(terms.integer, operands)]
    if None in numbers or not limits.min <= (result := apply(*numbers)) <= limits.max:
        return None
    return [terms.constant(np.asarray(result, dtype))]


def _converted(terms: TermTable, dtype: Any, operands: list[Term]) -> list[Term] | None:
    """JAX converts a literal as it traces, and so does it again when it traces the edit."""
    scalar = terms.scalar(operands[0])
    return None if scalar is None else [terms.constant(scalar.astype(dtype))]


def _read_row(terms: TermTable, length: int, operands: list[Term]) -> list[Term] | None:
    """The other indices do not matter: XLA clamps them to 0, as the slice spans those axes."""
    index = terms.integer(operands[1])
    if index is None or not 0 <= index < length:
        return None
    return [terms.of("one row", terms.row(operands[0], index, length))]


def _write_row(terms: TermTable, length: int, operands: list[Term]) -> list[Term] | None:
    index, row = terms.integer(operands[2]), terms.parts(operands[1], "one row")
    if index is None or not 0 <= index < length or not row:
        return None
    return [terms.with_row(operands[0], index, row[0], length)]
