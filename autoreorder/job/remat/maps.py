"""Traces a `shard_map` around other steps, and hands values from one to a later one with each GPU keeping its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax._src import core

from .numbering import NumberedJaxpr
from .steps import Equation, Tracers
from .sweeps import trace


@dataclass(frozen=True)
class Handed:
    """Values of a map's body as whole arrays outside it, joined along their first axis as JAX's residuals are."""

    specs: list[Any]
    arrays: list[list[Any]]  # by spec
    unpack: Callable[[list[list[Any]]], Tracers]  # from their shards


_NOTHING = Handed([], [], lambda _: {})


def run_map(
    program: NumberedJaxpr,
    step: Equation,
    steps: Sequence[Equation],
    values: Tracers,
    hands_on: Sequence[int] = (),
    handed: Handed = _NOTHING,
) -> tuple[Tracers, Handed]:
    """The map of `step` with `steps` as its body. With its results come the body's values that it `hands_on`."""
    body, params, unpacks = step.map, step.eqn.params, list[Callable[[list[list[Any]]], Tracers]]()
    manual = params["newly_manual_axes"]

    def spec_of(aval: Any) -> Any:
        return aval.nospec(params["mesh"], params["check_vma"], core.order_wrt_mesh(params["mesh"], manual))

    # They must be stated before the body is traced. A stack varies over the axes that its rows do.
    arrays = (
        each for each in program.avals.values() if isinstance(each, core.ShapedArray) and each.mat.varying <= manual
    )
    kinds = [core.typeof(0), *{each.mat: each for each in arrays}.values()]
    specs = [*dict.fromkeys(map(spec_of, kinds))] if hands_on else []

    def local(shards: tuple[Any, ...], others: list[list[Any]]) -> tuple[tuple[Any, ...], list[list[Any]]]:
        given = dict(zip(body.inputs, shards, strict=True)) | handed.unpack(others)
        made = trace(program, steps, given, [*body.results, *hands_on])
        packed, unpack = _packed({n: made[n] for n in hands_on}, specs, spec_of)
        unpacks.append(unpack)
        return tuple(made[n] for n in body.results), packed

    results, packed = jax.shard_map(
        local,
        mesh=params["mesh"],
        in_specs=(body.in_specs, handed.specs),
        out_specs=(body.out_specs, specs),
        axis_names=manual,
        check_vma=params["check_vma"],
    )(tuple(values[n] for n in step.inputs), handed.arrays)
    return dict(zip(step.outputs, results, strict=True)), Handed(specs, packed, unpacks[-1])


def _packed(
    values: Tracers, specs: list[Any], spec_of: Callable[[Any], Any]
) -> tuple[list[list[Any]], Callable[[list[list[Any]]], Tracers]]:
    """By spec, with the way back. A scalar gets an axis."""
    (leaves, tree), packed, places = jax.tree.flatten(values), [list[Any]() for _ in specs], []
    for leaf in leaves:
        group = specs.index(spec_of(aval := jax.typeof(leaf)))
        places.append((group, len(packed[group]), aval.ndim))
        packed[group].append(leaf if aval.ndim else lax.broadcast(leaf, (1,)))

    def unpack(shards: list[list[Any]]) -> Tracers:
        found = (shards[group][at] if rank else lax.squeeze(shards[group][at], (0,)) for group, at, rank in places)
        return dict(tree.unflatten(found))

    return packed, unpack
