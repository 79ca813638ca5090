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
from autoreorder.model.problem import UNLIMITED, Arrays, Order, Records
from autoreorder.model.simulator import Schedule
from autoreorder.model.vectors import Integers, zeros
from autoreorder.solvers.anneal.incremental import (
    CURRENT,
    TRIAL,
    Memory,
    Orders,
    Times,
    commit,
    commit_times,
    count_trial_memory,
    new_memory,
    new_orders,
    new_times,
    time_trial,
)
from autoreorder.solvers.anneal.justification import Packing, new_packing, propose_large
from autoreorder.solvers.anneal.moves import RandomState, draw_move, propose, random_word, take_bits

ODDS_BITS = 8  # a node is picked for a move so many times in 2 ** ODDS_BITS
_MOVE_OVERHEAD = 12  # the work that a move costs besides its span, in nodes
_LARGE_STRIDE = 256  # positions between large moves, at most; walking on keeps heads and tails near at hand
_PACKING_WORK = 7  # what a large move costs for each node of its span, besides pricing it
_STAGES = 16  # of temperature, in one run
_EARLY_EXIT = 1.5  # allowances; the terms that are not yet counted very seldom make up for more


class Energy(NamedTuple):
    """The cost, in nanoseconds, that the search lowers. The pairs are for the nominal and the stressed durations."""

    time_weights: tuple[float, float]
    deadlines: tuple[int, int]
    lateness_weight: float
    memory_level: int  # bytes above it cost `excess_weight` each at every position, and more the higher they stand
    excess_weight: float
    excess_scale: float  # the height at which a byte costs double
    is_level_hard: bool
    area_weight: float  # for every byte at every position; it gives plateaus a slope
    good_enough: int  # a time at which to stop


class Annealing(NamedTuple):
    low: int
    high: int
    work: int  # nodes to visit
    temperature: float
    cooling: float  # for each stage
    reach_bits: int  # a small move goes up to 2 ** reach_bits positions, and a large one disturbs as many
    is_large: bool  # of its moves
    has_blocks: bool  # whether groups or hints glue any nodes together


class State(NamedTuple):
    """One thread's working memory."""

    orders: Orders
    times: tuple[Times, Times]  # nominal and stressed; the second is kept up only if the objective reads it
    memory: Memory
    marks: Integers
    moving: Integers
    in_flight: Integers
    packing: Packing
    random: RandomState


def new_state(nominal: Schedule, stressed: Schedule, seed: int) -> State:
    """Of one order, with two sets of durations."""
    arrays, count = nominal.problem.arrays, len(nominal.order)
    orders = new_orders(nominal)
    times = new_times(nominal), new_times(stressed)
    scratch = zeros(count + 1), zeros(count), zeros(IN_FLIGHT_COUNTS), new_packing(arrays)
    return State(orders, times, new_memory(nominal), *scratch, np.array([seed], np.uint64))


@compiled
def anneal(
    arrays: Arrays,
    state: State,
    checks_rules: bool,
    odds: Integers,
    objective: Energy,
    run: Annealing,
    halt: Integers,
    best: Order,
) -> None:
    """`state` holds the order `best`, and both end as the best one seen. Another thread may set `halt`.

    Moves keep the rules of `legality` only if `checks_rules`.
    Each large helper is called in one place only, which halves the time to compile.
    """
    nodes, orders, memory, level = arrays.nodes, state.orders, state.memory, objective.memory_level
    nominal, stressed = state.times
    scenarios = 2 if objective.time_weights[1] or objective.deadlines[1] != UNLIMITED else 1
    allowed = max(nominal.total[CURRENT], objective.deadlines[0]), max(stressed.total[CURRENT], objective.deadlines[1])
    first_excess = excess = _excess(objective, memory.current, run.low, run.high)[0]
    above_best, temperature, stage, work = 0.0, run.temperature, 1, 0
    at, unsaved, is_last = run.low, (run.high, run.low), False  # `unsaved` is where the order differs from `best`
    while not is_last:
        if work * _STAGES > run.work * stage:
            temperature, stage = temperature * run.cooling, stage + 1
        pick, word = take_bits(random_word(state.random), ODDS_BITS)
        at, work = at + (1 + word % _LARGE_STRIDE if run.is_large else 1), work + 1
        if at >= run.high:
            at = run.low + (at - run.high) % (run.high - run.low)
        is_last = work >= run.work or halt[0] != 0
        if is_last:  # it goes back to the best order, whatever that costs
            low, high = unsaved
            _copy(best, orders.trial, low, high)
        elif pick >= odds[orders.current[at]]:
            continue
        elif run.is_large:
            window = run.low, run.high
            low, high = propose_large(arrays, orders, nominal, state.packing, state.random, at, window, run.reach_bits)
            work += _PACKING_WORK * (high - low)
        else:
            move = draw_move(word, run.reach_bits, run.has_blocks)
            low, high = propose(arrays, orders, move, at, run.low, run.high, state.marks, state.moving)
        work += _MOVE_OVERHEAD + high - low
        if low >= high:
            continue
        allowance = np.inf if is_last else temperature * _exponential(random_word(state.random))
        old_excess, relief = _excess(objective, memory.current, low, high if excess else low)
        change, scenario = -relief, 0
        while scenario < scenarios and change <= _EARLY_EXIT * allowance:
            times = stressed if scenario else nominal
            time_trial(nodes, orders, times, low, high)
            change += _time_cost(objective, scenario, times.total[CURRENT], times.total[TRIAL])
            scenario += 1
        if change > _EARLY_EXIT * allowance:
            continue
        count_trial_memory(arrays, orders, memory, low, high)
        area, peak = _compare_memory(memory, low, high)
        new_excess, pressure = _excess(objective, memory.trial, low, high if peak > level else low)
        change += pressure + objective.area_weight * area
        if change > allowance:
            continue
        if checks_rules and not is_last and _breaks_rules(arrays, orders, low, high, state.in_flight, state.moving):
            continue
        commit(arrays, orders, memory, low, high)
        commit_times(nominal, low, high)
        commit_times(stressed, low, high)
        above_best, excess = above_best + change, excess + new_excess - old_excess
        unsaved = min(unsaved[0], low), max(unsaved[1], high)
        is_on_time = nominal.total[CURRENT] <= allowed[0] and stressed.total[CURRENT] <= allowed[1]
        if above_best <= 0 and is_on_time and (excess <= first_excess or not objective.is_level_hard):
            _copy(orders.current, best, unsaved[0], unsaved[1])
            above_best, unsaved = 0.0, (run.high, run.low)
            is_last |= nominal.total[CURRENT] <= objective.good_enough


@compiled_helper
def _copy(source: Order, target: Order, low: int, high: int) -> None:
    for at in range(low, high):
        target[at] = source[at]


@compiled_helper
def _compare_memory(memory: Memory, low: int, high: int) -> tuple[int, int]:
    """By how much the trial's memory is more, summed over a span, and its peak there."""
    area = peak = 0
    for at in range(low, high):
        area += memory.trial[at] - memory.current[at]
        peak = max(peak, memory.trial[at])
    return area, peak


@compiled_helper
def _exponential(word: int) -> float:
    """Close to -log2 of a uniform number, without a library's logarithm, whose last digit differs between machines."""
    fraction, word = take_bits(word, 10)
    value = fraction / 1024.0
    while word & 1:
        value, word = value + 1.0, word >> 1
    return value


@compiled_helper
def _time_cost(objective: Energy, scenario: int, old: int, new: int) -> float:
    deadline = objective.deadlines[scenario]
    later = max(new, deadline) - max(old, deadline)
    return objective.time_weights[scenario] * (new - old) + objective.lateness_weight * later


@compiled_helper
def _excess(objective: Energy, memory: Integers, low: int, high: int) -> tuple[int, float]:
    """The bytes above the level, summed over a span, and their cost."""
    total, cost = 0, 0.0
    for at in range(low, high):
        excess = max(memory[at] - objective.memory_level, 0)
        total += excess
        cost += objective.excess_weight * excess * (1.0 + excess / objective.excess_scale)
    return total, cost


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
