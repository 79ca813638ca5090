"""Keeps `memory_kind="pinned_host"` on GPUs that do not exist.

JAX asks a device for its memories, and drops the kind with no word if it has none. State that a job keeps on the host
would then count against the GPU. `NamedSharding` is a C++ class whose constructor cannot be wrapped, so its name is
given to a stand-in, everywhere but inside JAX.
"""

from __future__ import annotations

import sys
from functools import cache
from types import ModuleType
from typing import Any

from jax._src import sharding_impls
from jax._src.interpreters import pxla
from jax._src.named_sharding import NamedSharding

from .devices import is_present


class _OnHost(NamedSharding):  # type: ignore[misc]
    kind = ""
    memory_kind = property(lambda self: self.kind)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OnHost) and self.kind == other.kind and bool(super().__eq__(other))

    def __hash__(self) -> int:
        return hash((super().__hash__(), self.kind))


class _StandIn(type):
    def __call__(cls, *arguments: Any, **named: Any) -> Any:
        return _with_kind(NamedSharding(*arguments, **named), named.get("memory_kind"))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, NamedSharding)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, NamedSharding)

    def __getattr__(cls, name: str) -> Any:
        return getattr(NamedSharding, name)


@cache
def keep_memory_kinds() -> None:
    """For the rest of the process. Nothing else changes until a sharding on such GPUs asks for the host."""
    update = NamedSharding.update
    NamedSharding.update = lambda self, **named: _with_kind(
        update(self, **named), named.get("memory_kind", self.memory_kind)
    )
    stand_in = _StandIn("NamedSharding", (), {"__module__": "jax.sharding", "__doc__": NamedSharding.__doc__})
    for name, module in sys.modules.copy().items():
        if isinstance(module, ModuleType) and not name.startswith(("jax._src", "jaxlib", __name__)):
            vars(module).update({key: stand_in for key, value in vars(module).copy().items() if value is NamedSharding})


def _with_kind(made: Any, kind: str | None) -> Any:
    if kind in (None, "device") or not _is_on_absent_gpus(made):
        return made
    _name_the_device()
    made = _OnHost(made.mesh, made.spec, _logical_device_ids=made._logical_device_ids)
    made.kind = kind
    return made


def _is_on_absent_gpus(sharding: Any) -> bool:
    devices = sharding.mesh._internal_device_list
    return bool(devices) and not is_present(devices[0])


@cache
def _name_the_device() -> None:
    """As on real GPUs, all other shardings now say `device`, or nothing would come back from the host."""
    check = pxla._maybe_get_and_check_out_shardings

    def unchecked(executable: Any, stated: Any, devices: Any, *more: Any) -> Any:
        """An executable for absent GPUs does not know where its results lie."""
        if is_present(devices[0]):
            return check(executable, stated, devices, *more)
        is_own = [isinstance(each, NamedSharding) and not pxla.mlir.contains_unconstrained(each) for each in stated]
        open_ = [sharding_impls.UNSPECIFIED if own else each for each, own in zip(stated, is_own, strict=True)]
        found = check(executable, open_, devices, *more)
        return [each if own else other for each, other, own in zip(stated, found, is_own, strict=True)]

    pxla._maybe_get_and_check_out_shardings = unchecked
    NamedSharding.memory_kind = property(
        lambda self: self._memory_kind or ("device" if _is_on_absent_gpus(self) else None)
    )
