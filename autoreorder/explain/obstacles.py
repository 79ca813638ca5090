"""What keeps other work from running beside a transfer: its operands, or an edge that a rule added."""

from __future__ import annotations

import numpy as np

from autoreorder.lowering.edges import Reason
from autoreorder.lowering.sequence import Sequence
from autoreorder.model.compiled import compiled
from autoreorder.model.problem import Integers, Order, identity, integers, positions, zeros

FREE, DATA = -1, -2  # any other tie is the number of a rule's edge


class Ties:
    """Works on the graph with its views, since only that knows why each edge is there."""

    def __init__(self, sequence: Sequence, order: Order) -> None:
        self._graph = graph = sequence.graph
        self._rules = list(graph.reasons)
        place = positions(sequence.graph_node[sequence.shrunk.expand(order)])
        self._places = place[sequence.graph_node[sequence.shrunk.kept[order]]]
        operands = [(p, i) for i, node in enumerate(graph.nodes) for p in node.predecessors]
        pairs = [*self._rules, *(pair for pair in operands if pair not in graph.reasons)]
        earlier, later = place[integers([node for pair in pairs for node in pair]).reshape(-1, 2).T]
        kinds = np.where(identity(len(pairs)) < len(self._rules), identity(len(pairs)), DATA)
        self._backwards = _by_source(later, earlier, kinds, len(place))
        self._forwards = _by_source(earlier, later, kinds, len(place))
        self._tie = zeros(len(place))

    def around(self, start_at: int, done_at: int, near: slice) -> Integers:
        """For the positions in `near`: how each is made to precede `start_at` or to follow `done_at`."""
        places = self._places[near]
        first, last = int(places.min()), int(places.max())
        self._tie[first : last + 1] = FREE
        _spread(*self._backwards, int(self._places[start_at]), first, -1, self._tie)
        _spread(*self._forwards, int(self._places[done_at]), last, 1, self._tie)
        return self._tie[places]

    def edge(self, tie: int) -> tuple[Reason, str, str]:
        """The rule, and the names of the earlier and the later instruction."""
        earlier, later = self._rules[tie]
        instructions = self._graph.instructions
        return self._graph.reasons[earlier, later], instructions[earlier].name, instructions[later].name


def _by_source(
    sources: Integers, targets: Integers, kinds: Integers, count: int
) -> tuple[Integers, Integers, Integers]:
    ranked = np.argsort(sources, kind="stable")
    return np.searchsorted(sources[ranked], identity(count + 1)), targets[ranked], kinds[ranked]


@compiled
def _spread(
    offsets: Integers, targets: Integers, kinds: Integers, origin: int, stop: int, step: int, tie: Integers
) -> None:
    """A path of operands alone outranks any other. Otherwise a node keeps the first rule that reached it."""
    tie[origin] = DATA
    for place in range(origin, stop, step):
        if tie[place] == FREE:
            continue
        for edge in range(offsets[place], offsets[place + 1]):
            found = kinds[edge] if tie[place] == DATA else tie[place]
            if found == DATA or tie[targets[edge]] == FREE:
                tie[targets[edge]] = found
