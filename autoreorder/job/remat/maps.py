"""A `shard_map` is taken apart into its steps, so that any value inside it can be stored. This traces them again.

Outside a map, a value of its body is a `Shards`. Each GPU keeps its own shard, so XLA moves nothing between two maps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax import lax


@partial(jax.tree_util.register_dataclass, data_fields=["whole"], meta_fields=["spec", "is_scalar"])
@dataclass(frozen=True)
class Shards:
    whole: Any
    spec: Any
    is_scalar: bool = False  # then each shard has an axis of one


@dataclass(frozen=True)
class Manual:
    """What maps must have in common for their steps to run in one."""

    mesh: Any
    axes: frozenset[str]
    check_vma: bool
    context: Any = field(compare=False)  # JAX's, around the map

    def run(self, function: Callable[[Any], Any], operands: Any, types: Iterable[Any]) -> Any:
        """From a tree of `Shards` to another. `types` has each way in which a result may vary between GPUs."""
        specs, unpacks = [*dict.fromkeys(map(self._spec, types))], list[Callable[[Any], Any]]()

        def local(shards: Any) -> list[list[Any]]:
            (leaves, tree), packed, places = jax.tree.flatten(function(shards)), [list[Any]() for _ in specs], []
            for leaf in leaves:
                group, is_scalar = specs.index(self._spec(jax.typeof(leaf).mat)), not jax.typeof(leaf).ndim
                places.append((group, len(packed[group]), is_scalar))
                packed[group].append(lax.broadcast(leaf, (1,)) if is_scalar else leaf)
            unpacks.append(lambda wholes: tree.unflatten(Shards(wholes[g][at], specs[g], s) for g, at, s in places))
            return packed

        wholes = self.call(local, operands, specs)  # by spec, since those must be stated before the body is traced
        return unpacks[-1](wholes)

    def call(self, function: Callable[[Any], Any], operands: Any, out_specs: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands, lambda each: _is_shards(each) and not _is_shards(each.whole))

        def local(*shards: Any) -> Any:
            pairs = zip(shards, leaves, strict=True)
            return function(tree.unflatten(lax.squeeze(shard, (0,)) if of.is_scalar else shard for shard, of in pairs))

        settings = {"mesh": self.mesh, "axis_names": self.axes, "check_vma": self.check_vma, "out_specs": out_specs}
        with self.context.manager:
            mapped = jax.shard_map(local, in_specs=tuple(each.spec for each in leaves), **settings)
            return mapped(*(each.whole for each in leaves))

    def _spec(self, varies: Any) -> Any:
        """Shards are joined along their first axis, as JAX's own residuals are."""
        axes = tuple(name for name in self.mesh.axis_names if name in self.axes)
        if not self.check_vma:
            return jax.P(axes)
        split = [tuple(name for name in axes if name in varies.varying)] * bool(self.axes & varies.varying)
        return jax.P(*split, unreduced=varies.unreduced & self.axes, reduced=varies.reduced & self.axes)

    def is_exact(self, spec: Any) -> bool:
        """Whether the whole array holds every GPU's shard, so that another map gets back what this one gave."""
        unnamed = self.axes.difference(jax.tree.leaves(spec.partitions))
        return self.check_vma or all(self.mesh.shape[axis] == 1 for axis in unnamed)


def shard_count(aval: Any) -> int:
    """Of the maps around a value."""
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    return math.prod(mesh.shape[axis] for axis in mesh.manual_axes) if mesh else 1


def _is_shards(value: Any) -> bool:
    return isinstance(value, Shards)
