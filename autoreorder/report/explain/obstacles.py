"""What keeps other work from running beside a transfer: its operands, or an edge that a rule added."""

from __future__ import annotations

import numpy as np

from autoreorder.lowering.edges import Reason
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.compiled import compiled
from autoreorder.model.problem import Order
from autoreorder.model.vectors import Integers, columns, identity, positions, zeros

FREE, DATA = -1, -2  # any other obstacle is the number of a rule's edge


class Obstacles:
    """Works on the problem with its views, since only that knows why each edge is there."""

    def __init__(self, source: SourceMap, order: Order) -> None:
        self._source, self._rules = source, list(source.reasons)
        place = positions(source.unfold(order))
        self._places = place[source.kept[order]]
        edges, rules = source.unfolded.nodes.predecessors, columns(self._rules)
        is_operand = np.isin(edges.values * len(place) + edges.owners, rules[0] * len(place) + rules[1], invert=True)
        earlier, later = place[np.append(rules, np.stack((edges.values, edges.owners))[:, is_operand], axis=1)]
        kinds = np.where(identity(len(earlier)) < len(self._rules), identity(len(earlier)), DATA)
        self._backwards = _by_source(later, earlier, kinds, len(place))
        self._forwards = _by_source(earlier, later, kinds, len(place))
        self._obstacle = zeros(len(place))

    def around(self, start_at: int, done_at: int, near: slice) -> Integers:
        """For the positions in `near`: how each is made to precede `start_at` or to follow `done_at`."""
        places = self._places[near]
        first, last = int(places.min()), int(places.max())
        self._obstacle[first : last + 1] = FREE
        _spread(*self._backwards, int(self._places[start_at]), first, -1, self._obstacle)
        _spread(*self._forwards, int(self._places[done_at]), last, 1, self._obstacle)
        return self._obstacle[places]

    def edge(self, obstacle: int) -> tuple[Reason, str, str]:
        """The rule, and the names of the earlier and the later instruction."""
        earlier, later = self._rules[obstacle]
        instructions = self._source.instructions
        return self._source.reasons[earlier, later], instructions[earlier].name, instructions[later].name


def _by_source(
    sources: Integers, targets: Integers, kinds: Integers, count: int
) -> tuple[Integers, Integers, Integers]:
    ranked = np.argsort(sources, kind="stable")
    return np.searchsorted(sources[ranked], identity(count + 1)), targets[ranked], kinds[ranked]


@compiled
def _spread(
    offsets: Integers, targets: Integers, kinds: Integers, origin: int, stop: int, step: int, obstacle: Integers
) -> None:
    """A path of operands alone outranks any other. Otherwise a node keeps the first rule that reached it."""
    obstacle[origin] = DATA
    for place in range(origin, stop, step):
        if obstacle[place] == FREE:
            continue
        for edge in range(offsets[place], offsets[place + 1]):
            found = kinds[edge] if obstacle[place] == DATA else obstacle[place]
            if found == DATA or obstacle[targets[edge]] == FREE:
                obstacle[targets[edge]] = found
