"""The way back from a problem's nodes to the instructions of its computation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autoreorder.hlo.module import Computation, Instruction
from autoreorder.hlo.shapes import Shape
from autoreorder.lowering.edges import Reason
from autoreorder.model.folding import unfold
from autoreorder.model.problem import NONE, Integers, Order, Problem, identity, integers


@dataclass(frozen=True, eq=False)
class SourceMap:
    """A problem has its views folded away. `unfolded` still has them, and the lists here go by its nodes."""

    computation: Computation
    unfolded: Problem
    kept: Integers  # by node of the problem: its number in `unfolded`
    instructions: list[Instruction]  # both halves of a collective that may be split have the same
    unfolded_input: Order  # the input's order; it is the identity unless a scheduling group permutes the nodes
    reasons: dict[tuple[int, int], Reason]  # of the edges that are no operands
    arrays: list[tuple[Instruction, Shape] | None]  # by buffer: its maker and shape; None for a callee's temporaries
    streams: list[str]  # the name of each side stream
    group_ids: list[int]  # the user's id of each scheduling group

    def instruction(self, node: int) -> Instruction:
        """Of a node of the problem."""
        return self.instructions[int(self.kept[node])]

    @cached_property
    def folded_number(self) -> Integers:
        """By node of `unfolded`: its number in the problem, or NONE for a view."""
        found = np.full(len(self.unfolded), NONE, np.int64)
        found[self.kept] = identity(len(self.kept))
        return found

    @cached_property
    def input_order(self) -> Order:
        return self.fold(self.unfolded_input)

    def fold(self, unfolded_order: Order) -> Order:
        order = self.folded_number[unfolded_order]
        return integers(order[order != NONE])

    def unfold(self, order: Order) -> Order:
        return unfold(self.unfolded, self.kept, order)
