"""Which axes of the user's mesh a collective runs along.

XLA's partitioner renames the axes of most collectives to `axis_0`, or lists bare devices. But some collective or
sharding usually still spells the user's mesh, and the devices of the others can be looked up in that.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.replica_groups import RankGroups, device_groups, parse_groups

_MESH = re.compile(r"mesh\[([^\]]{0,4096})\](?:,\s*device_ids=\([^{]*\))?")
_AXIS = re.compile(r"'([^'=,]+)'\s*=\s*(\d+)")
_MADE_UP = re.compile(r"_?axis_\d+")


class MeshAxes:
    def __init__(self, module: Module, devices: int) -> None:
        self._module, self._devices = module, devices
        self._named: dict[RankGroups, str] = {}

    def of(self, instruction: Instruction) -> str:
        """Such as `fsdp` or `fsdp+tp`. Empty if it is no collective, or if the dump names no axis."""
        collective = next(self._collectives(instruction), None)
        if collective is None or not self._coordinates:
            return ""
        groups = device_groups(self._module, collective, self._devices)
        if groups not in self._named:
            self._named[groups] = "+".join(
                axis
                for axis, coordinate in self._coordinates.items()
                if any(coordinate[device] != coordinate[group[0]] for group in groups for device in group)
            )
        return self._named[groups]

    def _collectives(self, instruction: Instruction) -> Iterator[Instruction]:
        """Itself, or those that XLA has wrapped or fused into it."""
        if opcodes.kind(self._module, instruction) in opcodes.COMMUNICATING:
            yield instruction
        elif instruction.called and opcodes.kind(self._module, instruction) in ("call", "fusion"):
            for each in self._module.callees(opcodes.wrapped(self._module, instruction))[0].instructions:
                yield from self._collectives(each)

    @cached_property
    def _coordinates(self) -> dict[str, dict[int, int]]:
        """By axis, each device's place along it."""
        for mesh in self._meshes():
            axes = [name for name, size in _AXIS.findall(mesh[1]) if size != "1"]
            if not axes or any(map(_MADE_UP.fullmatch, axes)):
                continue
            with suppress(ValueError):  # a sharding is not validated when it is read
                along = {axis: parse_groups(f"{mesh[0]} {{'{axis}'}}") for axis in axes}
                if sum(map(len, along[axes[0]])) == self._devices:
                    return {a: {d: at for group in along[a] for at, d in enumerate(group)} for a in axes}
        return {}

    def _meshes(self) -> Iterator[re.Match[str]]:
        texts = (each.attribute_text for c in self._module.computations.values() for each in c.prototype.instructions)
        found = (_MESH.search(text) for text in texts if "mesh[" in text)
        return iter({mesh[0]: mesh for mesh in found if mesh}.values())
