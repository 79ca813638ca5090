"""From orders back to a module."""

from __future__ import annotations

from collections.abc import Sequence as Listed
from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.sequence import Sequence
from autoreorder.model.problem import NONE, START, Order, positions
from autoreorder.rewrites.async_pairs import split, with_sync


def apply_orders(lowered: Lowered, orders: Listed[Order]) -> Module:
    """A synchronous collective becomes asynchronous exactly where its order puts something into its window."""
    module = lowered.module
    changed = {
        sequence.graph.computation.name: (sequence, order, _opened_windows(sequence, order))
        for sequence, order in zip(lowered.sequences, orders, strict=True)
        if not _is_as_written(sequence, order)
    }
    opened = {name: windows for name, (_, _, windows) in changed.items()}
    module = split(
        module,
        lambda computation, each: not opcodes.is_start(each) and each.name in opened.get(computation.name, ()),
        # Only an all-reduce that XLA itself made synchronous is known to have been given its operand to overwrite.
        lambda _, each: each.opcode == "all-reduce" and opcodes.is_marked_sync(each),
    )
    computations = dict(module.computations)
    for name, (sequence, order, windows) in changed.items():
        instructions = _in_order(sequence, order, computations[name].by_name, windows)
        computations[name] = replace(computations[name], instructions=tuple(instructions))
    module = replace(module, computations=computations)
    return module if module.is_scheduled else _marked_scheduled(module)


def _is_as_written(sequence: Sequence, order: Order) -> bool:
    if (order != sequence.written_order).any():
        return False
    nodes = sequence.problem.nodes
    is_switched = any(node.blocks and not node.was_sync for node in nodes)
    return not (is_switched or _opened_windows(sequence, order) or sequence.problem.is_annotated)


def _opened_windows(sequence: Sequence, order: Order) -> set[str]:
    position = positions(order)
    return {
        sequence.instruction(start).name
        for start, node in enumerate(sequence.problem.nodes)
        if node.was_sync and not node.blocks and node.partner != NONE and position[node.partner] > position[start] + 1
    }


def _in_order(sequence: Sequence, order: Order, current: dict[str, Instruction], opened: set[str]) -> list[Instruction]:
    graph = sequence.graph
    found = []
    for node in sequence.graph_node[sequence.shrunk.expand(order)].tolist():
        name = graph.instructions[node].name
        instruction = current[name]
        if graph.last[name] != node:
            found += [current[instruction.operands[0]]] if name in opened else []
        elif graph.nodes[node].role == START and not graph.dependencies.rules.schedule_only:
            is_sync = graph.nodes[node].blocks or (graph.nodes[node].was_sync and name not in opened)
            is_switched = is_sync != graph.nodes[node].was_sync
            found.append(with_sync(instruction, is_sync) if is_switched else instruction)
        else:
            found.append(instruction)
    return found


def _marked_scheduled(module: Module) -> Module:
    others = {key: value for key, value in module.attributes.items() if key != "is_scheduled"}
    return replace(module, attributes={"is_scheduled": "true"} | others, header=None)
