"""How time passes: one step forwards and one backwards. Whatever needs the times of an order is built on these two.

The machine has one main stream and first-in, first-out side streams. A transfer begins when its start is reached and
its stream is free; its done makes the main stream wait for its end. A sequence ends when all streams are idle.

A table by stream has the main stream last, where the `stream` NONE of a kernel or a done points. A table by node has a
spare last entry, where NONE points too. So all nodes take the same path, and the processor has no branch to guess.
"""

from __future__ import annotations

from autoreorder.model.compiled import compiled, compiled_helper
from autoreorder.model.problem import NETWORK, NONE, START, Node, Order, Records
from autoreorder.model.vectors import Integers

MAIN = NONE


@compiled_helper
def forwards(node: Node, duration: int, clock: int, free: int, awaited: int) -> tuple[int, int]:
    """The main stream's clock after the node, and the end of its kernel, wait or transfer.

    Before it, the main stream is free at `clock` and its own at `free`. A done's transfer ends at `awaited`.
    """
    transfer = duration if node.role == START else 0
    clock = max(clock, awaited) + duration - transfer
    end = max(clock, free) + transfer
    return end if node.blocks else clock, end


@compiled_helper
def backwards(node: Node, duration: int, rest: int, queued: int, waiting: int) -> tuple[int, int]:
    """The longest paths to the end from just before the node: from the main stream, and from its own.

    After it, these are `rest` and `queued`. The longest path from its done is `waiting`.
    """
    transfer = duration if node.role == START else 0
    queued = max(rest if node.blocks else waiting, queued) + transfer
    return max(rest, queued) + duration - transfer, queued


@compiled_helper
def copy_side_streams(table: Integers, source: int, target: int) -> None:
    """From one row to another. Most problems have only the network, for which a loop costs more than the copy."""
    table[target, NETWORK] = table[source, NETWORK]
    for stream in range(NETWORK + 1, table.shape[1] - 1):
        table[target, stream] = table[source, stream]


@compiled_helper
def fill_tails(
    nodes: Records, durations: Integers, order: Order, position: Integers, low: int, high: int, tails: Integers
) -> None:
    """Row p is the longest path to the end from each stream, just before position p. Fills `high - 1` down to `low`."""
    rest = tails[high, MAIN]
    for at in range(high - 1, low - 1, -1):
        node = nodes[order[at]]
        copy_side_streams(tails, at + 1, at)
        queued, waiting = tails[at + 1, node.stream], tails[position[node.awaited_by], MAIN]
        rest, tails[at, node.stream] = backwards(node, durations[order[at]], rest, queued, waiting)
        tails[at, MAIN] = rest


fill_tails_compiled = compiled(fill_tails)
