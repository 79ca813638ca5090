"""The way back from a problem's nodes to the instructions of its computation."""

from __future__ import annotations

from functools import cached_property

from autoreorder.hlo.module import Instruction
from autoreorder.hlo.shapes import Shape
from autoreorder.lowering.edges import Reason
from autoreorder.lowering.graph import Graph
from autoreorder.model.folding import Folding
from autoreorder.model.problem import Problem
from autoreorder.model.vectors import Integers, positions


class SourceMap:
    """A problem has its views folded away. `unfolded` still has them, and the lists here go by its nodes.

    `number` has the node of `unfolded` for each of the graph's. They differ if a scheduling group permutes them.
    """

    def __init__(
        self,
        graph: Graph,
        unfolded: Problem,
        folding: Folding,
        number: Integers,
        reasons: dict[tuple[int, int], Reason],
        group_ids: list[int],
    ) -> None:
        self.computation, self.dependencies, self.streams = graph.computation, graph.dependencies, graph.streams
        self.unfolded, self.reasons, self.group_ids = unfolded, reasons, group_ids  # the user's id of each group
        self.kept, self.folded_number, self.unfold = folding.kept, folding.number[:-1], folding.unfold
        self.unfolded_input, self.input_order = number, folding.fold(number)
        self.first, self.last = number[graph.first], number[graph.last]  # by position in the computation
        # Both halves of a collective that may be split have the same.
        self.instructions: list[Instruction] = [graph.instructions[node] for node in positions(number).tolist()]
        self._storages, self._call_count = graph.storages, len(graph.callers)

    def instruction(self, node: int) -> Instruction:
        """Of a node of the problem."""
        return self.instructions[int(self.kept[node])]

    @cached_property
    def arrays(self) -> list[tuple[Instruction, Shape] | None]:
        """By buffer: its maker and shape, or None for a callee's temporaries."""
        storages = self.dependencies.storages
        return [
            *((storages.maker(each), storages.values.shape[each]) for each in self._storages),
            *[None] * self._call_count,
        ]
