"""An instruction in the terms of the user's model: its mesh axis, its pass, and its parameter or layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Literal

from autoreorder.hlo.module import Computation, Instruction
from autoreorder.hlo.shapes import Index
from autoreorder.hlo.sources import Sources
from autoreorder.lowering.lower import Lowered
from autoreorder.report.explain.carried import CarriedArray, ancestors, array_of, slice_writers
from autoreorder.report.explain.layers import LayerNames, folded
from autoreorder.report.explain.mesh_axes import MeshAxes
from autoreorder.report.explain.passes import Passes

Facet = Literal["mesh_axis", "model_pass", "layer"]
TERMS: tuple[Facet, ...] = ("mesh_axis", "model_pass", "layer")
UNNAMED = ""  # the key of whatever the dump gives no name
_MOST_OPERANDS, _INDEX_BYTES = 32, 8
_LEAST_SHARE = 1e-9  # less is rounding


class Labels:
    def __init__(self, lowered: Lowered) -> None:
        self._module = module = lowered.module
        self._durations = lowered.durations
        self._writers: dict[str, dict[CarriedArray, tuple[Computation, Instruction]]] = {}
        self.sources = Sources(module)
        self.passes, self.layers = Passes(module, self.sources), LayerNames(module, self.sources)
        self._axes = MeshAxes(module, lowered.durations.device_count)

    def mesh_axis(self, computation: Computation, instruction: Instruction) -> str:
        """Of a transfer. Where the dump names no axis, its groups stand for it."""
        transfer = self._durations.transfer(computation, instruction)
        if transfer is None or transfer.group == "host":
            return transfer.limiting_link if transfer else UNNAMED
        return self._axes.of(instruction) or transfer.group

    def origin(self, computation: Computation, maker: Instruction, index: Index) -> tuple[Computation, Instruction]:
        """The instruction that says most of an array: its maker or, if a loop fills it, the maker of its slices."""
        if computation.name not in self._writers:
            self._writers[computation.name] = slice_writers(self._module, computation)
        array = array_of(computation.operands_of(maker)[0]) if maker.opcode == "copy" else (maker.name, index)
        if array not in self._writers[computation.name]:
            return computation, maker
        body, writer = self._writers[computation.name][array]
        of_the_scan = ("", self.sources.frame(writer).line)
        arrays = (e for e in islice(ancestors(body, writer), _MOST_OPERANDS) if e.shape.size_bytes > _INDEX_BYTES)
        return body, next((each for each in arrays if self.sources.frame(each).line not in of_the_scan), writer)

    def shares(self, term: Facet, computation: Computation, instruction: Instruction) -> dict[str, float]:
        if term == "layer":
            return self.layers.of(computation, instruction)
        name = self.mesh_axis if term == "mesh_axis" else self.passes.of
        return {name(computation, instruction): 1.0}


def totals(term: Facet, amounts: Iterable[tuple[float, dict[str, float]]]) -> dict[str, float]:
    """Divides each amount by its shares. The largest total is first, and `UNNAMED` is last."""
    found = defaultdict[str, float](float)
    for amount, shares in amounts:
        for name, share in shares.items():
            found[name] += amount * share
        if (rest := 1 - sum(shares.values())) > _LEAST_SHARE:
            found[UNNAMED] += amount * rest
    merged = folded(found) if term == "layer" else found
    return dict(sorted(merged.items(), key=lambda each: (each[0] == UNNAMED, -each[1])))
