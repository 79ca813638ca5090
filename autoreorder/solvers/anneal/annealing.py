"""The compiled core of the local search: simulated annealing on one window of an order.

A move shifts a short run of nodes and drags along what depends on it. It is priced exactly, in time proportional to the
span that it changes: the order before the span reduces to the stream clocks (`heads`), the order after it to the
longest path from each clock to the end (`tails`), and the memory outside it does not change at all.

Only integers and the four basic floating-point operations are used, so every machine makes the same moves.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autoreorder.model.compiled import compiled, compiled_helper
from autoreorder.model.legality import mark_faults, note_in_flight, opens_window
from autoreorder.model.problem import (
    DONE,
    EARLY,
    LATE,
    NONE,
    START,
    Arrays,
    Integers,
    Order,
)
from autoreorder.solvers.anneal.incremental import (
    SCENARIOS,
    State,
    commit,
    count_trial_memory,
    load,
    time_of_trial,
    total_time,
)

_MOVE_OVERHEAD = 12  # the work that a move costs besides its span, in nodes
STAGES = 64  # of temperature


class Objective(NamedTuple):
    """The cost, in nanoseconds, that the search lowers. The pairs are for the nominal and the stressed durations."""

    time_weights: tuple[float, float]
    deadlines: tuple[int, int]
    lateness_weight: float
    memory_level: int  # bytes above it cost `excess_weight` each at every position, and more the higher they stand
    excess_weight: float
    excess_scale: float  # the height at which a byte costs double
    is_level_hard: bool
    area_weight: float  # for every byte at every position; it gives plateaus a slope


class Run(NamedTuple):
    low: int
    high: int
    work: int  # nodes to visit
    temperature: float
    cooling: float  # for each stage
    reach_bits: int  # a move goes up to 2 ** reach_bits positions
    checks_rules: bool
    seed: int


@compiled
def anneal(arrays: Arrays, state: State, interest: Integers, objective: Objective, run: Run, order: Order) -> float:
    """Leaves the best order seen in `order`, and returns by how much it lowers the cost."""
    load(arrays, state, order)
    state.random[0] = run.seed
    for scenario in range(SCENARIOS):
        state.time[scenario] = total_time(arrays, state, scenario)
    allowed = max(state.time[0], objective.deadlines[0]), max(state.time[1], objective.deadlines[1])
    cost = best_cost = 0.0
    excess = work = 0  # the excess is relative to the first order's
    temperature, stage = run.temperature, 1
    while work < run.work and not state.halt[0]:
        for at in range(run.low, run.high):
            draw = _random(state)
            work += 1
            if draw & 255 >= interest[state.order[at]]:
                continue
            low, high = _propose(arrays, state, run, at, draw >> 8)
            work += _MOVE_OVERHEAD + high - low
            if low < high:
                allowance = temperature * _exponential(_random(state))
                change, more_excess = _try_move(arrays, state, objective, run, low, high, allowance)
                cost += change
                excess += more_excess
        is_on_time = state.time[0] <= allowed[0] and state.time[1] <= allowed[1]
        if cost < best_cost and is_on_time and (excess <= 0 or not objective.is_level_hard):
            best_cost = cost
            for at in range(run.low, run.high):
                order[at] = state.order[at]
        while work * STAGES > run.work * stage:
            temperature *= run.cooling
            stage += 1
    return -best_cost


@compiled_helper
def _random(state: State) -> int:
    """62 bits of splitmix64."""
    state.random[0] += np.uint64(0x9E3779B97F4A7C15)
    mixed = state.random[0]
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]


@compiled_helper
def _exponential(draw: int) -> float:
    """Close to -log2 of a uniform number, without a library's logarithm, whose last digit differs between machines."""
    value, draw = (draw & 1023) / 1024.0, draw >> 10
    while draw & 1:
        value, draw = value + 1.0, draw >> 1
    return value


@compiled_helper
def _propose(arrays: Arrays, state: State, run: Run, at: int, draw: int) -> tuple[int, int]:
    """Writes a changed span into `state.trial`, and returns its ends; they are equal if there is no move."""
    order = state.order
    step = 1 if draw & 1 else -1
    drags, length = (draw >> 1) & 3 != 0, (1, 1, 1, 1, 2, 2, 3, 5)[(draw >> 3) & 7]
    if (draw >> 6) & 15 == 0:
        length += (draw >> 10) & 31
    takes_neighbours, keeps_blocks = (draw >> 15) & 1, run.checks_rules and (draw >> 16) & 7 != 0
    bits = min(((draw >> 19) & 63) % run.reach_bits, ((draw >> 25) & 63) % (run.reach_bits + 3)) + 1
    distance = 1 + ((draw >> 31) & ((1 << bits) - 1))
    first, last = at, min(at + length, run.high) - 1
    while first > run.low and (
        (takes_neighbours and arrays.role[order[first - 1]] == DONE)
        or (keeps_blocks and _is_glued(arrays, order, first))
    ):
        first -= 1
    while last + 1 < run.high and (
        (takes_neighbours and arrays.role[order[last + 1]] == START)
        or (keeps_blocks and _is_glued(arrays, order, last + 1))
    ):
        last += 1
    near, far = (first, min(last + distance, run.high - 1)) if step == 1 else (last, max(first - distance, run.low))
    while keeps_blocks and run.low < far < run.high - 1 and _is_glued(arrays, order, far + (step == 1)):
        far += step
    # Walking away from the run, a node moves with it if it depends on one that moves; the others close ranks.
    edges = arrays.successors if step == 1 else arrays.predecessors
    state.stamp[0] += 1
    mark, moved, stayed, write = state.stamp[0], 0, 0, near
    at, end = near, far + step
    while at != end:
        node = order[at]
        is_dragged = not first <= at <= last
        if is_dragged and keeps_blocks and not _is_glued(arrays, order, at + (step == -1)):
            _mark_block(arrays, state, at, step, end, mark)
        if is_dragged and state.marks[node] != mark:
            state.trial[write] = node
            write += step
            stayed += 1
        elif is_dragged and not drags:
            break
        else:
            state.moving[moved] = node
            moved += 1
            for edge in range(edges.offsets[node], edges.offsets[node + 1]):
                state.marks[edges.values[edge]] = mark
        at += step
    if stayed == 0:
        return 0, 0
    for i in range(moved):
        state.trial[write] = state.moving[i]
        write += step
    return (near, write) if step == 1 else (write + 1, near + 1)


@compiled_helper
def _is_glued(arrays: Arrays, order: Order, at: int) -> bool:
    """Whether a group or a hint ties the node at `at` to the one before it."""
    before, node = order[at - 1], order[at]
    in_one_group = arrays.group[node] != NONE and arrays.group[node] == arrays.group[before]
    return bool(in_one_group or arrays.hint[node] == EARLY or arrays.hint[before] == LATE)


@compiled_helper
def _mark_block(arrays: Arrays, state: State, at: int, step: int, end: int, mark: int) -> None:
    """If any node of the glued block that begins at `at` must move, all do."""
    after, any_moves = at + step, state.marks[state.order[at]] == mark
    while after != end and _is_glued(arrays, state.order, after + (step == -1)):
        any_moves |= state.marks[state.order[after]] == mark
        after += step
    while any_moves and at != after:
        state.marks[state.order[at]] = mark
        at += step


@compiled_helper
def _try_move(
    arrays: Arrays, state: State, objective: Objective, run: Run, low: int, high: int, allowance: float
) -> tuple[float, int]:
    """Makes the move unless it raises the cost by more than `allowance`. Returns the change in cost and in excess."""
    level, best_case, area, excess = objective.memory_level, 0.0, 0, 0
    for at in range(low, high):
        area -= state.memory[at]
        if state.memory[at] > level:
            excess -= state.memory[at] - level
            best_case -= _excess_cost(objective, state.memory[at] - level)
    change = 0.0
    for scenario in range(SCENARIOS):
        old, deadline = state.time[scenario], objective.deadlines[scenario]
        new = state.trial_time[scenario] = time_of_trial(arrays, state, scenario, low, high)
        change += objective.time_weights[scenario] * (new - old)
        change += objective.lateness_weight * (max(new, deadline) - max(old, deadline))
        if change + best_case > 1.5 * allowance + 1.0:  # the other terms are very unlikely to make up for it
            return 0.0, 0
    count_trial_memory(arrays, state, low, high)
    change += best_case
    for at in range(low, high):
        area += state.trial_memory[at]
        if state.trial_memory[at] > level:
            excess += state.trial_memory[at] - level
            change += _excess_cost(objective, state.trial_memory[at] - level)
    change += objective.area_weight * area
    if change > allowance or (run.checks_rules and _breaks_rules(arrays, state, low, high)):
        return 0.0, 0
    commit(arrays, state, low, high)
    return change, excess


@compiled_helper
def _excess_cost(objective: Objective, excess: int) -> float:
    return objective.excess_weight * excess * (1.0 + excess / objective.excess_scale)


@compiled_helper
def _breaks_rules(arrays: Arrays, state: State, low: int, high: int) -> bool:
    """Checks the trial's span, and on either side as far as a rule can see into it."""
    order, first, end = state.order, low, high
    while first > 0 and arrays.hint[order[first - 1]]:
        first -= 1
    first = max(first - 1, 0)
    while end < len(order) and (arrays.hint[order[end]] or not arrays.is_work[order[end]]):
        end += 1
    end = min(end + 1, len(order))
    for i in range(3):
        state.in_flight[i] = 0
    at, missing = first, state.open_count[first]
    while missing:
        at -= 1
        node = order[at]
        if opens_window(arrays, node) and state.position[arrays.partner[node]] >= first:
            missing -= 1
            if arrays.communicates[node]:
                note_in_flight(arrays, node, 1, state.in_flight)
    for at in range(low, high):
        order[at], state.trial[at] = state.trial[at], order[at]
    is_broken = mark_faults(arrays, order, first, end, state.in_flight, state.moving)
    for at in range(low, high):
        order[at], state.trial[at] = state.trial[at], order[at]
    return is_broken
