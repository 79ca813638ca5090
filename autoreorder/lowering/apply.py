"""From orders back to a module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.source_map import SourceMap
from autoreorder.lowering.storage import analyze_storage
from autoreorder.model.problem import NONE, START, Order, Problem, positions
from autoreorder.rewrites.async_pairs import Choice, split, with_sync


def apply_orders(lowered: Lowered, orders: Sequence[Order]) -> Module:
    """A synchronous collective becomes asynchronous exactly where its order puts something into its window."""
    module = lowered.module
    changed = {
        problem.name: (source, order)
        for problem, source, order in zip(lowered.step, lowered.sources, orders, strict=True)
        if not is_as_written(problem, source, order)
    }
    opened = dict(
        zip(
            (each.name for each in lowered.step),
            map(opened_windows, lowered.step, lowered.sources, orders),
            strict=True,
        )
    )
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


def splits_in_place(source: Module | Lowered) -> Choice:
    """Whether a bare all-reduce, once split, overwrites its operand. Lowering has found that out already."""
    if isinstance(source, Lowered):
        return lambda _, each: each in source.split_in_place
    known = cache(lambda: {each for found in analyze_storage(source).values() for each in found.split_in_place()})
    return lambda _, each: opcodes.is_marked_sync(each) and each in known()


def is_as_written(problem: Problem, source: SourceMap, order: Order) -> bool:
    if (order != source.input_order).any():
        return False
    is_switched = any(node.blocks and not node.was_sync for node in problem.nodes)
    return not (is_switched or opened_windows(problem, source, order) or problem.is_annotated)


def opened_windows(problem: Problem, source: SourceMap, order: Order) -> set[str]:
    position = positions(order)
    return {
        source.instruction(start).name
        for start, node in enumerate(problem.nodes)
        if node.was_sync and not node.blocks and node.partner != NONE and position[node.partner] > position[start] + 1
    }


def _in_order(source: SourceMap, order: Order, current: dict[str, Instruction], opened: set[str]) -> list[Instruction]:
    found = []
    for number in source.unfold(order).tolist():
        node, original = source.unfolded.nodes[number], source.instructions[number]
        instruction = current[original.name]
        if node.role != START:
            found.append(instruction)
        elif node.partner != NONE and source.instructions[node.partner] is original:  # the first half of a split
            found += [current[instruction.operands[0]]] if original.name in opened else []
        else:
            is_sync = node.blocks or (node.was_sync and original.name not in opened)
            found.append(instruction if is_sync == node.was_sync else with_sync(instruction, is_sync))
    return found


def _marked_scheduled(module: Module) -> Module:
    others = {key: value for key, value in module.attributes.items() if key != "is_scheduled"}
    return replace(module, attributes={"is_scheduled": "true"} | others, header=None)
