"""Which bytes are alive: a buffer is, from its maker to the last of its users."""

from __future__ import annotations

from autoreorder.model.compiled import compiled_helper
from autoreorder.model.problem import Arrays, Order
from autoreorder.model.vectors import Integers


@compiled_helper
def count_alive(
    arrays: Arrays, order: Order, low: int, high: int, alive: int, last_use: Integers, seen: Integers, memory: Integers
) -> None:
    """Fills `memory` from `low` to `high`, given the bytes that outlast that span.

    Walking backwards, a buffer appears at its last user. One with several users is alive already if `last_use` lies
    beyond the span. `seen` is scratch by buffer, whose spare last entry counts the calls, so that it needs no clearing.
    """
    uses = arrays.shared_uses
    mark = seen[-1] = seen[-1] + 1
    for at in range(high - 1, low - 1, -1):
        node = order[at]
        alive += arrays.nodes[node].released
        for use in range(uses[node], uses[node + 1]):
            buffer = uses[use]
            if last_use[buffer] < high and seen[buffer] != mark:
                seen[buffer] = mark
                alive += arrays.buffer_size[buffer]
        memory[at] = alive
        alive -= arrays.nodes[node].allocated
