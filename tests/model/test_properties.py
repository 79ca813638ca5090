"""The simulator, the rules and the bounds against brute force, on seeded random problems."""

import itertools

import pytest

from autoreorder.model.bounds import lower_bound
from autoreorder.model.construct import construct, settle
from autoreorder.model.folding import Folding
from autoreorder.model.legality import is_legal
from autoreorder.model.memory_bound import bound_within
from autoreorder.model.memory_floor import MemoryFloor
from autoreorder.model.problem import NONE
from autoreorder.model.simulator import simulate
from autoreorder.model.vectors import integers
from tests import oracle

SEEDS = range(60)


def some_orders(problem):
    return itertools.islice(oracle.topological_orders(problem), 0, 600, 7)


@pytest.mark.parametrize("annotated", [False, True])
def test_the_simulator_and_the_rules_agree_with_the_oracle(annotated):
    verdicts = set()
    for seed in SEEDS:
        problem = oracle.random_problem(seed, annotated=annotated)
        for order in some_orders(problem):
            schedule = simulate(problem, integers(order))
            assert (schedule.time, schedule.peak) == oracle.price(problem, order)
            assert is_legal(problem, integers(order)) == oracle.obeys_rules(problem, order)
            verdicts.add(oracle.obeys_rules(problem, order))
    assert verdicts == {True, False}


@pytest.mark.parametrize("annotated", [False, True])
def test_the_bound_is_valid_and_mostly_exact(annotated):
    exact = []
    for seed in SEEDS:
        problem = oracle.random_problem(seed, size=7, annotated=annotated)
        if prices := oracle.legal_prices(problem):
            optimum = min(time for time, _ in prices.values())
            assert lower_bound(problem) <= optimum
            exact.append(lower_bound(problem) == optimum)
    assert sum(exact) > 0.6 * len(exact)


def test_the_bound_within_a_memory_limit_is_valid_and_often_higher():
    raised = 0
    for seed in SEEDS:
        problem = oracle.random_problem(seed, size=7)
        prices = oracle.legal_prices(problem)
        for limit in sorted({peak for _, peak in prices.values()})[:3]:
            best = min((order for order in prices if prices[order][1] <= limit), key=prices.get)
            bound = bound_within(simulate(problem, integers(best)), limit)
            assert bound <= prices[best][0]
            raised += bound > lower_bound(problem)
    assert raised >= 10


def test_the_memory_floor_of_a_node_is_the_least_that_any_order_holds_there():
    for seed in range(20):
        problem = oracle.random_problem(seed, size=6)
        schedules = [simulate(problem, integers(order)) for order in oracle.topological_orders(problem)]
        for node in range(len(problem)):
            assert MemoryFloor(problem).at(node) == min(s.memory[list(s.order).index(node)] for s in schedules)


def test_settling_makes_an_order_legal_at_no_cost():
    for seed in SEEDS:
        problem = oracle.random_problem(seed, size=12)
        if any(node.stays_async and node.partner == NONE for node in problem.nodes):
            continue  # a send with no done is in flight to the end, whatever moves
        for order in some_orders(problem):
            settled = settle(problem, integers(order))
            assert is_legal(problem, settled)
            (time, peak), (old_time, old_peak) = oracle.price(problem, settled), oracle.price(problem, order)
            assert time <= old_time
            assert peak <= old_peak


def test_construction_keeps_a_legal_order_as_it_is():
    for seed in SEEDS:
        problem = oracle.random_problem(seed, size=7, annotated=True)
        for order in list(oracle.legal_prices(problem))[::9]:
            assert tuple(construct(problem, [order.index(i) for i in range(len(order))])) == order


def test_folding_views_away_keeps_every_price_and_leads_back_to_it():
    folded_away = 0
    for seed in range(20):
        full = oracle.random_problem(seed, size=7, views=True)
        problem = (folding := Folding(full)).problem
        prices, full_prices = oracle.legal_prices(problem), oracle.legal_prices(full)
        assert set(prices.values()) == set(full_prices.values())
        for order, price in list(prices.items())[::5]:
            assert full_prices[tuple(folding.unfold(integers(order)))] == price
        folded_away += len(full) - len(problem)
    assert folded_away > 20
