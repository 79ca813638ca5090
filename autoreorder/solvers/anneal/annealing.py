"""The compiled core of the local search: simulated annealing on one window of an order.

A move is priced exactly, in time proportional to the span that it changes: the order before the span reduces to the
stream clocks, the order after it to the longest path from each clock to the end, and the memory outside it stays.

Only integers and the four basic floating-point operations are used, so every machine makes the same moves.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autoreorder.model.compiled import compiled, compiled_helper
from autoreorder.model.legality import IN_FLIGHT_COUNTS, mark_faults, note_in_flight
from autoreorder.model.problem import Arrays, Integers, Order, Problem, Records, zeros
from autoreorder.solvers.anneal.incremental import (
    Memory,
    Orders,
    Times,
    commit,
    commit_memory,
    commit_times,
    count_trial_memory,
    new_memory,
    new_orders,
    new_times,
    time_of_trial,
)
from autoreorder.solvers.anneal.moves import RandomState, draw_move, propose, random_word, take_bits

ODDS_BITS = 8  # a node is picked for a move so many times in 2 ** ODDS_BITS
_MOVE_OVERHEAD = 12  # the work that a move costs besides its span, in nodes
_STAGES, _COOLING = 64, 0.94  # the temperature falls to a fiftieth, at which only ties are still accepted
_EARLY_EXIT = 1.5  # allowances; the terms that are not yet counted very seldom make up for more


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
    reach_bits: int  # a move goes up to 2 ** reach_bits positions


class State(NamedTuple):
    """One thread's working memory."""

    orders: Orders
    nominal: Times
    stressed: Times
    memory: Memory
    marks: Integers
    moving: Integers
    random: RandomState


class Guard(NamedTuple):
    """Carried arrays in use count as memory where they are above `allowance`."""

    arrays: Arrays
    memory: Memory
    allowance: int


def new_state(arrays: Arrays, order: Order, durations: tuple[Integers, Integers], seed: int) -> State:
    nominal, stressed = (new_times(arrays, each) for each in durations)
    scratch = zeros(len(order) + 1), zeros(len(order))
    return State(new_orders(order), nominal, stressed, new_memory(arrays), *scratch, np.array([seed], np.uint64))


def new_guard(problem: Problem) -> Guard | None:
    allowance = problem.carried_allowance - problem.carried_bytes
    return Guard(problem.carried_arrays, new_memory(problem.carried_arrays), allowance) if allowance < 0 else None


def rule_scratch() -> Integers:
    return zeros(IN_FLIGHT_COUNTS)


@compiled
def anneal(
    arrays: Arrays,
    state: State,
    guard: Guard | None,
    in_flight: Integers | None,
    odds: Integers,
    objective: Objective,
    run: Run,
    halt: Integers,
    best: Order,
) -> tuple[int, int]:
    """Leaves the best order seen in `best`, and returns the two times of the last one. Another thread may set `halt`.

    Moves keep the rules of `legality` only if `in_flight` is a `rule_scratch`. If not, that code is not even compiled.
    """
    nodes, orders, memory, level = arrays.nodes, state.orders, state.memory, objective.memory_level
    count = len(best)
    count_trial_memory(arrays, orders, memory, 0, count)
    if guard is not None:
        count_trial_memory(guard.arrays, orders, guard.memory, 0, count)
    _commit(arrays, state, guard, 0, count)
    time = time_of_trial(nodes, orders, state.nominal, 0, 0, 0)
    stressed_time = time_of_trial(nodes, orders, state.stressed, 0, 0, 0)
    allowed = max(time, objective.deadlines[0]), max(stressed_time, objective.deadlines[1])
    cost = best_cost = 0.0
    excess = work = 0  # the excess is relative to the first order's
    temperature, stage = run.temperature, 1
    while work < run.work and not halt[0]:
        for at in range(run.low, run.high):
            pick, word = take_bits(random_word(state.random), ODDS_BITS)
            work += 1
            if pick >= odds[orders.current[at]]:
                continue
            move = draw_move(word, run.reach_bits, in_flight is not None)
            low, high = propose(arrays, orders, move, at, run.low, run.high, state.marks, state.moving)
            work += _MOVE_OVERHEAD + high - low
            if low == high:
                continue
            allowance = temperature * _exponential(random_word(state.random))
            area = more_excess = 0
            relief = 0.0  # if all that stands above the level went
            for inside in range(low, high):
                alive = memory.current[inside]
                if guard is not None:
                    alive += max(guard.memory.current[inside] - guard.allowance, 0)
                area -= alive
                if alive > level:
                    more_excess -= alive - level
                    relief += _excess_cost(objective, alive - level)
            new_time = time_of_trial(nodes, orders, state.nominal, time, low, high)
            change = _plus_time_cost(0.0, objective, 0, time, new_time)
            if change - relief > _EARLY_EXIT * allowance + 1.0:
                continue
            new_stressed_time = time_of_trial(nodes, orders, state.stressed, stressed_time, low, high)
            change = _plus_time_cost(change, objective, 1, stressed_time, new_stressed_time) - relief
            if change > _EARLY_EXIT * allowance + 1.0:
                continue
            count_trial_memory(arrays, orders, memory, low, high)
            if guard is not None:
                count_trial_memory(guard.arrays, orders, guard.memory, low, high)
            for inside in range(low, high):
                alive = memory.trial[inside]
                if guard is not None:
                    alive += max(guard.memory.trial[inside] - guard.allowance, 0)
                area += alive
                if alive > level:
                    more_excess += alive - level
                    change += _excess_cost(objective, alive - level)
            change += objective.area_weight * area
            if change > allowance:
                continue
            if in_flight is not None and _breaks_rules(arrays, orders, low, high, in_flight, state.moving):
                continue
            _commit(arrays, state, guard, low, high)
            time, stressed_time, cost, excess = new_time, new_stressed_time, cost + change, excess + more_excess
        is_on_time = time <= allowed[0] and stressed_time <= allowed[1]
        if cost < best_cost and is_on_time and (excess <= 0 or not objective.is_level_hard):
            best_cost = cost
            for at in range(run.low, run.high):
                best[at] = orders.current[at]
        while work * _STAGES > run.work * stage:
            temperature *= _COOLING
            stage += 1
    return time, stressed_time


@compiled_helper
def _commit(arrays: Arrays, state: State, guard: Guard | None, low: int, high: int) -> None:
    commit(arrays.nodes, state.orders, low, high)
    commit_times(state.nominal, low, high)
    commit_times(state.stressed, low, high)
    commit_memory(arrays, state.orders.trial, state.memory, low, high)
    if guard is not None:
        commit_memory(guard.arrays, state.orders.trial, guard.memory, low, high)


@compiled_helper
def _exponential(word: int) -> float:
    """Close to -log2 of a uniform number, without a library's logarithm, whose last digit differs between machines."""
    fraction, word = take_bits(word, 10)
    value = fraction / 1024.0
    while word & 1:
        value, word = value + 1.0, word >> 1
    return value


@compiled_helper
def _plus_time_cost(cost: float, objective: Objective, scenario: int, old: int, new: int) -> float:
    deadline = objective.deadlines[scenario]
    cost += objective.time_weights[scenario] * (new - old)
    return cost + objective.lateness_weight * (max(new, deadline) - max(old, deadline))


@compiled_helper
def _excess_cost(objective: Objective, excess: int) -> float:
    return objective.excess_weight * excess * (1.0 + excess / objective.excess_scale)


@compiled_helper
def _breaks_rules(arrays: Arrays, orders: Orders, low: int, high: int, in_flight: Integers, found: Integers) -> bool:
    """Checks the trial's span, and on either side as far as a rule can see into it."""
    nodes, order, first, end = arrays.nodes, orders.current, low, high
    while first > 0 and nodes[order[first - 1]].hint:
        first -= 1
    while end < len(order) and (nodes[order[end]].hint or not nodes[order[end]].is_work):
        end += 1
    first, end = max(first - 1, 0), min(end + 1, len(order))
    _count_in_flight(nodes, orders, first, in_flight)
    _swap(orders, low, high)
    is_broken = mark_faults(arrays, order, first, end, in_flight, found)
    _swap(orders, low, high)
    return is_broken


@compiled_helper
def _count_in_flight(nodes: Records, orders: Orders, boundary: int, in_flight: Integers) -> None:
    for i in range(len(in_flight)):
        in_flight[i] = 0
    at, missing = boundary, orders.open_count[boundary]
    while missing:
        at -= 1
        node = nodes[orders.current[at]]
        if node.opens_window and orders.position[node.awaited_by] >= boundary:
            missing -= 1
            note_in_flight(nodes, orders.current[at], 1, in_flight)


@compiled_helper
def _swap(orders: Orders, low: int, high: int) -> None:
    for at in range(low, high):
        orders.current[at], orders.trial[at] = orders.trial[at], orders.current[at]
