"""A sequence as buffer assignment meets it: with no barriers, and in the post-order by which XLA breaks ties."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.hlo.module import Computation, Instruction


class FinalGraph(NamedTuple):
    """By the name of each instruction that is left."""

    operands: dict[str, tuple[str, ...]]
    position: dict[str, int]  # in post-order
    root: str


def final_graph(computation: Computation, folds_tuples: bool) -> FinalGraph:
    """With `folds_tuples`, an element that is taken from a `tuple` is read from where the tuple took it."""
    stand_in: dict[str, str] = {}
    operands: dict[str, tuple[str, ...]] = {}
    emptied = set()
    for each in computation.instructions:
        read = tuple([stand_in.get(name, name) for name in each.operands]) if stand_in else each.operands
        if each.opcode == "opt-barrier":
            stand_in[each.name] = read[0]
        elif folds_tuples and each.opcode == "get-tuple-element" and computation.by_name[read[0]].opcode == "tuple":
            stand_in[each.name] = operands[read[0]][each.number]
            emptied.add(read[0])
        else:
            operands[each.name] = read
    root = stand_in.get(computation.root_name, computation.root_name)
    used = {root}
    for name in reversed(list(operands)):
        if name in emptied and name not in used:
            del operands[name]
        else:
            used.update(operands[name])

    def before(each: Instruction) -> list[str]:
        pinned = (stand_in.get(name, name) for name in reversed(each.control_predecessors))
        return [*(name for name in pinned if name in operands), *operands[each.name]]

    earlier = {name: before(computation.by_name[name]) for name in operands}
    return FinalGraph(operands, _post_order(earlier, [root, *(name for name in operands if name not in used)]), root)


def _post_order(earlier: dict[str, list[str]], roots: list[str]) -> dict[str, int]:
    position: dict[str, int] = {}
    opened = set()
    stack = roots[::-1]
    while stack:
        name = stack[-1]
        if name in opened:
            position.setdefault(stack.pop(), len(position))
        else:
            opened.add(name)
            stack += [each for each in reversed(earlier[name]) if each not in opened]
    return position
