"""The regions of a program in plain numbers, with each value's size on one GPU, for our process to choose from."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from itertools import chain
from typing import Any

import jax
from jax._src import core, effects, source_info_util
from jax._src.lib.mlir import ir, passmanager

from .layers import Layers
from .messages import MADE, REDONE, ROW_PARTS, RegionFacts, StepFacts, ValueFacts
from .numbering import NumberedJaxpr
from .regions import Block, ScanPair, regions_of
from .steps import Equation, makers, needed, reads, redoable, size_of

Ways = dict[tuple[int, tuple[int, ...]], tuple[int, ...]]  # by a step's mark and a shape: the parts along each axis

_MARK = re.compile(rf"(?:{MADE}|{REDONE})(\d+)_")
_MESH_AXIS = re.compile(r'"([^"]*)"=(\d+)')
_AXIS = re.compile(r'"([^"]*)"(?::\(\d+\)(\d+))?')  # a whole axis of the mesh, or so large a part of it
_SHARDING = re.compile(r"<(?:@([\w.$]+)|mesh<(.*?)>), \[(.*?)\]")
_LIBRARY = re.compile(r"[/\\](?:equinox|flax|haiku|jax|optax|transformer_engine)[/\\]")


def shardings(module: Any) -> Ways:
    """Of a survey's StableHLO, as Shardy propagates them: the first thing that XLA would do with it."""
    meshes: dict[str, str] = {}
    found: Ways = {}

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        if operation.name == "sdy.mesh":
            meshes[attributes["sym_name"].value] = str(attributes["mesh"])
        elif operation.results and (marks := _MARK.findall(str(operation.location))):
            stated = (
                str(attributes[name]) for name in ("sdy.sharding", "out_shardings", "sharding") if name in attributes
            )
            splits = [_ways(meshes.get(name, mesh), axes) for name, mesh, axes in _SHARDING.findall(next(stated, ""))]
            for index, result in enumerate(operation.results):
                shape = tuple(getattr(result.type, "shape", ()))
                found[int(marks[-1]), shape] = splits[index] if index < len(splits) else ()
        return ir.WalkResult.ADVANCE

    with module.context:
        copy = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy)
        copy.operation.walk(visit)
    return found


def _ways(mesh: str, axes: str) -> tuple[int, ...]:
    sizes = dict(_MESH_AXIS.findall(mesh))
    each_axis = (_AXIS.findall(names) for names in re.findall(r"\{(.*?)\}", axes))
    return tuple(math.prod(int(part or sizes[name]) for name, part in names) for names in each_axis)


class Description:
    def __init__(self, program: NumberedJaxpr, block: Block, ways: Ways) -> None:
        self._program, self._ways, self._by_shape = program, ways, defaultdict[Any, Counter[Any]](Counter)
        for (_, shape), split in ways.items():
            self._by_shape[shape][split] += 1
        self._can_move = not effects.ordered_effects.filter_in(program.jaxpr.effects)  # JAX cannot lower both at once
        self.row_axes: dict[int, int] = {}
        self.regions: list[RegionFacts] = []
        found = [*regions_of(block)]
        for region, outer, runs in found:
            facts = self._layers(region) if isinstance(region, Layers) else self._pair(region, outer is not None)
            facts["runs"], facts["outer"] = runs, [each for each, _, _ in found].index(outer) if outer else None
            self.regions.append(facts)

    def _pair(self, pair: ScanPair, is_nested: bool) -> RegionFacts:
        program, loop = self._program, pair.forward.loop
        primal = needed(loop.steps, loop.results, {*loop.inputs, *program.constants})
        maker = makers(loop.steps)
        maker |= {each.current: maker.get(each.following, pair.forward) for each in loop.carries}
        inner = [n for each in pair.inner for n in each.forward.inputs]  # it may run again for its stacks alone
        again = redoable(loop.steps, pair.needs + inner, pair.free)
        again = [*dict.fromkeys(again + [each.forward for each in pair.inner if not each.forward.is_pinned])]
        facts = self._region(again, primal, pair.needs, pair.free, maker)
        for value in facts["values"]:
            if is_nested:
                value["stack"] = program.stack(loop, value["number"])
            if value["number"] in loop.inputs:
                value["name"], value["source"] = "carry", _source(pair.forward)
        carried = sum(self._size(each.current, maker[each.current]) for each in loop.carries)
        facts["kind"], facts["source"], facts["length"] = "scan", _source(pair.forward), loop.length
        facts["carried_size"] = None if pair.forward.is_pinned else carried
        facts["scan"] = next(iter(pair.forward.outputs), None) if is_nested else None
        return facts

    def _layers(self, layers: Layers) -> RegionFacts:
        again = redoable(layers.pool, layers.needs, layers.free)
        return self._region(again, layers.primal, layers.needs, layers.free, makers(layers.pool))

    def _region(
        self,
        again: list[Equation],
        primal: list[Equation],
        needs: list[int],
        free: set[int],
        maker: dict[int, Equation],
    ) -> RegionFacts:
        numbers = sorted({*reads(again, needs), *makers(again)} - free)
        is_primal = set(primal)
        return RegionFacts(
            kind="layers",
            source=_source(next((step for step in primal if step.is_heavy), None)),
            length=1,
            runs=1,
            outer=None,
            scan=None,
            steps=[self._step(step, step in is_primal, free) for step in again],
            values=[self._value(n, maker[n]) for n in numbers],
            needs=needs,
            forward=[step.outputs[0] for step in primal if step.outputs],
            carried_size=None,
        )

    def _step(self, step: Equation, is_primal: bool, free: set[int]) -> StepFacts:
        flops, is_gemm = 0, step.name == "dot_general"
        if is_gemm:
            left, ((contracted, _), _) = self._program.avals[step.inputs[0]], step.eqn.params["dimension_numbers"]
            flops = 2 * self._program.avals[step.outputs[0]].size * math.prod(left.shape[axis] for axis in contracted)
        return StepFacts(
            inputs=sorted({*step.inputs} - free),
            outputs=[*step.outputs],
            primitive=step.name,
            is_heavy=step.is_heavy,
            is_primal=is_primal,
            flops=flops,
            operands=[*step.inputs] * is_gemm,
        )

    def _value(self, number: int, maker: Equation) -> ValueFacts:
        aval = self._program.avals[number]
        is_array = isinstance(aval, core.ShapedArray)
        is_float = is_array and jax.numpy.issubdtype(aval.dtype, jax.numpy.floating)
        can_move = self._can_move and not (maker.is_edge and number in maker.outputs)  # its input can
        if maker.name == "dot_general" and number in maker.outputs:
            self._find_rows(number, maker)
        scopes = [each.name for each in maker.scope.stack if isinstance(each, source_info_util.Scope)]
        return ValueFacts(
            number=number,
            size=self._size(number, maker),
            name="/".join([*scopes[-1:], maker.name]),
            source=_source(maker),
            is_rounded=is_float and aval.dtype.itemsize < 4,
            can_move=can_move and is_float and aval.ndim > 1 and aval.memory_space is jax.memory.Space.Device,
            has_rows=number in self.row_axes,
        )

    def _split(self, number: int, maker: Equation) -> tuple[int, ...]:
        """A value that the survey does not show is taken to be split as most of its shape are."""
        shape = tuple(getattr(self._program.avals[number], "shape", ()))
        usual = max(self._by_shape[shape], key=self._by_shape[shape].__getitem__, default=())
        return self._ways.get((maker.outputs[0] if maker.outputs else -1, shape), usual)

    def _size(self, number: int, maker: Equation) -> int:
        if maker.is_edge:  # a GPU holds one shard, on either side
            return min(size_of(self._program.avals[n]) for n in (*maker.inputs, *maker.outputs))
        return -(-size_of(self._program.avals[number]) // math.prod(self._split(number, maker)))

    def _find_rows(self, number: int, gemm: Equation) -> None:
        """The first axis that the result has from the left factor alone, and that no GPUs share."""
        (contracted, _), (batch, _) = gemm.eqn.params["dimension_numbers"]
        shape, split = self._program.avals[number].shape, dict(enumerate(self._split(number, gemm)))
        for axis in range(len(batch), self._program.avals[gemm.inputs[0]].ndim - len(contracted)):
            if split.get(axis, 1) == 1 and shape[axis] and shape[axis] % ROW_PARTS == 0:
                self.row_axes.setdefault(number, axis)


def _source(step: Equation | None) -> str:
    frames = chain.from_iterable(map(source_info_util.user_frames, step.tracebacks if step else ()))
    own = next((each for each in frames if not _LIBRARY.search(each.file_name)), None)
    return f"{own.file_name}:{own.start_line}" if own else ""
