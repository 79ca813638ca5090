"""Random moves. One shifts a short run of nodes, and drags along what depends on it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autoreorder.model.compiled import compiled_helper
from autoreorder.model.legality import is_glued
from autoreorder.model.problem import DONE, START, Arrays, Order, Records
from autoreorder.model.vectors import Integers
from autoreorder.solvers.anneal.incremental import Orders

RandomState = NDArray[np.uint64]


class Move(NamedTuple):
    step: int  # 1 for later, -1 for earlier
    length: int  # of the run
    distance: int
    drags: bool  # otherwise it stops at the first node that depends on it
    takes_neighbours: bool  # the dones before the run and the starts after it
    keeps_blocks: bool  # what groups and hints glue together stays together


@compiled_helper
def random_word(state: RandomState) -> int:
    """62 bits of splitmix64 (Steele, Lea and Flood, 2014)."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    mixed = state[0]
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]


@compiled_helper
def take_bits(word: int, count: int) -> tuple[int, int]:
    """A number below 2 ** count, and what is left of the word."""
    return word & ((1 << count) - 1), word >> count


@compiled_helper
def draw_move(word: int, reach_bits: int, has_blocks: bool) -> Move:
    """Most moves are of one or two nodes over a short way, as these are cheap and often accepted."""
    goes_later, word = take_bits(word, 1)
    drags, word = take_bits(word, 2)  # 3 in 4 do
    usual_length, word = take_bits(word, 3)
    is_usual, word = take_bits(word, 4)  # 15 in 16 are
    extra_length, word = take_bits(word, 5)
    takes_neighbours, word = take_bits(word, 1)
    keeps_blocks, word = take_bits(word, 3)  # 7 in 8 do; the others reorder a block's inside
    scale, word = take_bits(word, 6)
    other_scale, word = take_bits(word, 6)  # the lesser of two draws makes far moves rarer
    distance, _ = take_bits(word, min(scale % reach_bits, other_scale % (reach_bits + 3)) + 1)
    length = (1, 1, 1, 1, 2, 2, 3, 5)[usual_length] + (0 if is_usual else extra_length)
    step = 1 if goes_later else -1
    return Move(step, length, distance + 1, drags != 0, takes_neighbours != 0, has_blocks and keeps_blocks != 0)


@compiled_helper
def propose(
    arrays: Arrays, orders: Orders, move: Move, at: int, low: int, high: int, marks: Integers, moving: Integers
) -> tuple[int, int]:
    """Writes a changed span between `low` and `high` into the trial, and returns its ends. No move, no span.

    `moving` and `marks` are scratch by node. The spare last entry of `marks` counts the calls.
    """
    nodes, order, step = arrays.nodes, orders.current, move.step
    first, last = at, min(at + move.length, high) - 1
    while first > low and (
        (move.takes_neighbours and nodes[order[first - 1]].role == DONE)
        or (move.keeps_blocks and is_glued(nodes, order, first))
    ):
        first -= 1
    while last + 1 < high and (
        (move.takes_neighbours and nodes[order[last + 1]].role == START)
        or (move.keeps_blocks and is_glued(nodes, order, last + 1))
    ):
        last += 1
    near, far = (first, min(last + move.distance, high - 1)) if step == 1 else (last, max(first - move.distance, low))
    while move.keeps_blocks and low < far < high - 1 and is_glued(nodes, order, max(far, far + step)):
        far += step
    # Walking away from the run, a node moves with it if it depends on one that moves; the others close ranks.
    edges = arrays.successors if step == 1 else arrays.predecessors
    mark = marks[-1] = marks[-1] + 1
    moved, write = 0, near
    for at in range(near, far + step, step):
        node, is_beyond = order[at], not first <= at <= last
        if is_beyond and move.keeps_blocks and not is_glued(nodes, order, max(at, at - step)):
            _mark_block(nodes, order, at, step, far + step, marks)
        if is_beyond and marks[node] != mark:
            orders.trial[write] = node
            write += step
        elif is_beyond and not move.drags:
            break
        else:
            moving[moved] = node
            moved += 1
            for edge in range(edges[node], edges[node + 1]):
                marks[edges[edge]] = mark
    if write == near:
        return near, near
    for i in range(moved):
        orders.trial[write] = moving[i]
        write += step
    return (near, write) if step == 1 else (write + 1, near + 1)


@compiled_helper
def _mark_block(nodes: Records, order: Order, at: int, step: int, end: int, marks: Integers) -> None:
    """If any node of the glued block that begins at `at` must move, all do."""
    after, any_moves = at + step, marks[order[at]] == marks[-1]
    while after != end and is_glued(nodes, order, max(after, after - step)):
        any_moves |= marks[order[after]] == marks[-1]
        after += step
    for inside in range(at, after if any_moves else at, step):
        marks[order[inside]] = marks[-1]
