"""A time that no order within a memory limit can beat.

A transfer holds buffers from its start to its done. A kernel that leaves less room than that cannot run beside it. So
the transfers that hold at least some size, and the kernels that leave less, run one at a time as if on one stream.
"""

from __future__ import annotations

import numpy as np

from autoreorder.model.bounds import heads_and_tails, one_at_a_time
from autoreorder.model.memory_floor import CUT_WORK, MemoryFloor
from autoreorder.model.problem import DONE, KERNEL, NONE, START, Problem, pairs
from autoreorder.model.simulator import Schedule
from autoreorder.model.vectors import Flags, Integers, identity, integers, zeros

_HARMLESS_CUTS = 8  # a layer has about as many kinds of long kernels
_MOST_SIZES = 8  # that are tried on one stream; a model has few sizes of weights


def bound_within(known: Schedule, limit: int) -> int:
    """`known` only shows where memory is short."""
    problem, arrays = known.problem, known.problem.arrays
    holders = _holders(problem)
    held = zeros(len(problem) + 1)
    np.add.at(held, holders, arrays.buffer_size)
    held = held[:NONE]
    is_tight = known.memory[known.position] + held.max() > limit
    kernels = np.flatnonzero((arrays.role == KERNEL) & (arrays.duration > 0) & is_tight)
    if not len(kernels):
        return 0
    room = limit - _least_memory(problem, kernels, holders, limit - int(held.max()))
    heads, tails = heads_and_tails(problem)
    bound = 0
    for stream in range(arrays.stream_count):
        is_on_it = arrays.stream == stream
        sizes = np.unique(held[is_on_it & (held > room.min())]).tolist()
        for size in sizes[:: len(sizes) // _MOST_SIZES + 1]:
            jobs = np.append(np.flatnonzero(is_on_it & ((held >= size) | arrays.blocks)), kernels[room < size])
            bound = max(bound, one_at_a_time(heads[jobs], arrays.duration[jobs], tails[jobs]))
    return bound


def _holders(problem: Problem) -> Integers:
    """By buffer, the start whose result it is or whose done alone frees it, or NONE."""
    role, partner, edges = problem.table["role"], problem.table["partner"], problem.nodes.predecessors
    maker, users, count = problem.buffers.maker, problem.buffers.users, len(problem)
    last = users.most(identity(count), NONE)
    is_result = (role[maker] == START) & (partner[maker] != NONE) & (last >= partner[maker])
    feeds_start = np.isin(partner[last].astype(np.int64) * count + maker, edges.owners * count + edges.values)
    is_operand = (users.lengths == 1) & (role[last] == DONE) & feeds_start
    return np.where(is_result, maker, np.where(is_operand, partner[last], NONE))


def _least_memory(problem: Problem, kernels: Integers, holders: Integers, harmless: int) -> Integers:
    """What is alive while each runs, besides what is held by transfers that could run beside it.

    That is at least its own operands and results. The longest kernels get a minimum cut, which sees the rest too,
    until several in a row need no more than is `harmless`.
    """
    arrays = problem.arrays
    own = arrays.allocated + arrays.released
    users, shared = pairs(arrays.shared_uses)
    np.add.at(own, users, arrays.buffer_size[shared])
    buffers = problem.buffers
    unread = buffers.users.owners[buffers.users.values == buffers.maker[buffers.users.owners]]
    np.subtract.at(own, buffers.maker[unread], buffers.size[unread])  # counted as a result and as an operand
    longest = kernels[np.argsort(-arrays.duration[kernels], kind="stable")[: CUT_WORK // len(problem)]]
    floor, dones = MemoryFloor(problem), arrays.partner[holders]
    for tried, kernel in enumerate(longest.tolist()):
        if tried >= _HARMLESS_CUTS and own[longest[tried - _HARMLESS_CUTS : tried]].max() <= harmless:
            break
        counts = (holders == NONE) | _ancestors(problem, kernel)[dones]
        own[kernel] = max(own[kernel], floor.at(kernel, counts))
    return integers(own[kernels])


def _ancestors(problem: Problem, node: int) -> Flags:
    found = [False] * len(problem)
    for later in range(node, -1, -1):
        for earlier in problem.predecessors[later] if found[later] or later == node else ():
            found[earlier] = True
    return np.array(found)
