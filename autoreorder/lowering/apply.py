"""From orders back to a module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.source_map import SourceMap
from autoreorder.lowering.storage import analyze_storage
from autoreorder.model.problem import NONE, START, Order, Problem
from autoreorder.model.vectors import Integers, positions
from autoreorder.rewrites.async_pairs import InstructionFilter, split, with_sync


def apply_orders(lowered: Lowered, orders: Sequence[Order]) -> Module:
    """A synchronous collective becomes asynchronous exactly where its order puts something into its window."""
    module = lowered.module
    changed = {
        problem.name: (source, order)
        for problem, source, order in zip(lowered.step, lowered.sources, orders, strict=True)
        if not is_as_written(problem, source, order)
    }
    opened = {
        problem.name: {source.instruction(start).name for start in opened_windows(problem, order).tolist()}
        for problem, source, order in zip(lowered.step, lowered.sources, orders, strict=True)
    }
    module = split(
        module,
        lambda computation, each: not opcodes.is_start(each) and each.name in opened.get(computation.name, ()),
        splits_in_place(lowered),
    )
    computations = dict(module.computations)
    for name, (source, order) in changed.items():
        instructions = _in_order(source, order, computations[name].by_name, opened[name])
        computations[name] = replace(computations[name], instructions=tuple(instructions))
    module = replace(module, computations=computations, stated_temporary_bytes=None)
    return module if module.is_scheduled else _marked_scheduled(module)


def splits_in_place(source: Module | Lowered) -> InstructionFilter:
    """Whether a bare all-reduce, once split, overwrites its operand. Lowering has found that out already."""
    if isinstance(source, Lowered):
        return lambda _, each: each in source.split_in_place
    known = cache(lambda: {each for found in analyze_storage(source).values() for each in found.split_in_place()})
    return lambda _, each: opcodes.is_marked_sync(each) and each in known()


def is_as_written(problem: Problem, source: SourceMap, order: Order) -> bool:
    if (order != source.input_order).any():
        return False
    is_switched = (problem.table["blocks"] & ~problem.table["was_sync"]).any()
    return not (is_switched or len(opened_windows(problem, order)) or problem.is_annotated)


def opened_windows(problem: Problem, order: Order) -> Integers:
    """The starts that block in the input, and have something in their windows in this order."""
    table, position = problem.table, positions(order)
    may_open = table["was_sync"] & ~table["blocks"] & (table["partner"] != NONE)
    return np.flatnonzero(may_open & (position[table["partner"]] > position + 1))


def _in_order(source: SourceMap, order: Order, current: dict[str, Instruction], opened: set[str]) -> list[Instruction]:
    found: list[Instruction | None] = [current[each.name] for each in source.instructions]
    for number in np.flatnonzero(source.unfolded.table["role"] == START).tolist():
        node, original = source.unfolded.nodes[number], source.instructions[number]
        instruction, is_opened = current[original.name], original.name in opened
        if node.partner != NONE and source.instructions[node.partner] is original:  # the first half of a split
            found[number] = current[instruction.operands[0]] if is_opened else None
        elif (is_sync := node.blocks or (node.was_sync and not is_opened)) != node.was_sync:
            found[number] = with_sync(instruction, is_sync)
    return [each for number in source.unfold(order).tolist() if (each := found[number])]


def _marked_scheduled(module: Module) -> Module:
    others = {key: value for key, value in module.attributes.items() if key != "is_scheduled"}
    return replace(module, attributes={"is_scheduled": "true"} | others, header=None)
