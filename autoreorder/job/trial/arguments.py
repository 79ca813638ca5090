"""A call's arguments. Those that a run consumes wait on the host, so that the GPU never holds them twice."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.lib.mlir import ir

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")  # JAX's marks on an argument of `main`


class _Saved(NamedTuple):
    shape: tuple[int, ...]
    sharding: Any
    shards: list[tuple[Any, Any]]  # each with its device, memory and layout


class Arguments:
    def __init__(self, arrays: list[Any], module: Any) -> None:
        self._arrays, self._saved = list(arrays), dict[int, _Saved]()
        marks = attributes_of(module, "arg_attrs")
        self._donated = [at for at, each in enumerate(marks) if any(name in each for name in _DONATED)]

    @property
    def donated_bytes(self) -> int:
        """In this process."""
        return sum(shard.data.nbytes for at in self._donated for shard in self._arrays[at].addressable_shards)

    def save(self) -> None:
        for at in self._donated:
            array = self._arrays[at]
            shards = [(on_host(each.data), each.data.format) for each in array.addressable_shards]
            self._saved[at] = _Saved(array.shape, array.sharding, shards)

    def whole(self) -> list[Any]:
        """As the job gave them. The last run's results must be gone by now."""
        for at, (shape, sharding, shards) in self._saved.items():
            if self._arrays[at].is_deleted():
                placed = [_on_device(data, place) for data, place in shards]
                self._arrays[at] = jax.make_array_from_single_device_arrays(shape, sharding, placed)
        return list(jax.block_until_ready(self._arrays))


def attributes_of(module: Any, kind: str) -> list[dict[str, Any]]:
    """Those of each argument (`arg_attrs`) or result (`res_attrs`) of a StableHLO module."""
    attributes = ir.SymbolTable(module.operation)["main"].attributes
    listed = attributes[kind] if kind in attributes else ()  # noqa: SIM401, as the map has no `get`
    return [{each.name: each.attr for each in ir.DictAttr(own)} for own in listed]


def on_host(shard: Any) -> Any:
    return _unshared(np.asarray(shard), shard.format)


def _on_device(data: Any, place: Any) -> Any:
    """JAX may compile a copy to set a layout, which holds the shard twice. So only an unusual layout is asked for."""
    with jax.set_mesh(None):  # under the job's mesh, nothing can be compiled for one device
        shard = jax.device_put(_unshared(data, place), place.sharding)
        return shard if shard.format.layout == place.layout else jax.device_put(shard, place)


def _unshared(data: Any, place: Any) -> Any:
    """A CPU device shares memory with NumPy, and a donation would overwrite it."""
    (device,) = place.sharding.device_set
    return data.copy() if device.platform == "cpu" else data
