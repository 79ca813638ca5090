import random

import pytest

from autoreorder.model.construct import construct
from autoreorder.model.legality import broken_edges, is_legal
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.simulator import simulate
from autoreorder.model.vectors import identity, integers, zeros
from autoreorder.solvers.anneal.annealing import Annealing, Energy, anneal, new_state
from autoreorder.solvers.anneal.incremental import CURRENT
from autoreorder.solvers.anneal.justification import justified
from autoreorder.solvers.exact.windows import excerpt, joinable
from autoreorder.solvers.task import Task, Window
from tests import oracle
from tests.solvers.samples import layers


def random_order(problem, rng):
    return construct(problem, [i + rng.uniform(0, 12) for i in range(len(problem))])


def test_an_excerpt_prices_every_order_of_its_window_as_the_whole_does():
    for seed in range(40):
        rng, problem = random.Random(seed), oracle.random_problem(seed, size=30)
        whole, low = simulate(problem, random_order(problem, rng)), rng.randrange(21)
        part = excerpt(whole, Window(low, low + 10))
        assert list(part.spliced(whole.order, identity(len(part.problem)))) == list(whole.order)
        for _ in range(5):
            inner = simulate(part.problem, random_order(part.problem, rng))
            outer = simulate(problem, part.spliced(whole.order, inner.order))
            assert not broken_edges(problem, outer.order)
            assert inner.time + part.elapsed == outer.time
            assert inner.peak == outer.memory[low : low + 10].max()


def test_joined_kernels_take_the_same_time_and_no_less_memory():
    joined = 0
    for seed in range(40):
        rng, problem = random.Random(seed), oracle.random_problem(seed, size=30)
        whole = simulate(problem, random_order(problem, rng))
        part = excerpt(whole, Window(5, 25), joinable(problem, whole.order, short=5))
        inner = simulate(part.problem, random_order(part.problem, rng))
        outer = simulate(problem, part.spliced(whole.order, inner.order))
        assert not broken_edges(problem, outer.order)
        assert inner.time + part.elapsed == outer.time
        assert inner.peak >= outer.memory[5:25].max()
        joined += 20 - len(part.originals)
    assert joined > 40


def test_packing_hides_every_gather_but_the_first():
    problem = layers(5)
    assert simulate(problem, justified(simulate(problem, identity(15)), [1], 0, identity(15))).time == 80 + 5 * 100
    late = simulate(problem, justified(simulate(problem, identity(15)), [-1], 0, identity(15)))
    assert (late.time, late.peak) == (80 + 5 * 100, 20)  # each just in time


@pytest.mark.parametrize("is_large", [False, True], ids=["small moves", "large moves"])
@pytest.mark.parametrize("annotated", [False, True])
def test_annealing_keeps_exact_books_and_stays_legal(annotated, is_large):
    moved = 0
    for seed in range(40):
        problem = oracle.random_problem(seed, size=40, annotated=annotated)
        order, task = construct(problem), Task(problem, stress_percent=50)
        if not is_legal(problem, order):
            continue
        state = new_state(simulate(problem, order), simulate(problem, order, task.stressed_durations), seed)
        start = order.copy()
        objective = Energy((1.0, 0.5), (UNLIMITED, UNLIMITED), 0.0, 20, 0.1, 10.0, False, 0.01, good_enough=0)
        run, odds = Annealing(seed % 7, 40 - seed % 5, 20_000, 30.0, 1.0, 4, is_large, True), integers([256] * 40)
        for _ in range(2):
            anneal(problem.arrays, state, True, odds, objective, run, zeros(1), order)
        last = simulate(problem, order)
        assert list(state.orders.current) == list(order)
        assert [times.total[CURRENT] for times in state.times] == [last.time, task.stressed_time(order)]
        assert list(state.memory.current) == list(last.memory)
        assert is_legal(problem, last.order)
        moved += list(last.order) != list(start)
    assert moved > (2 if annotated and is_large else 15)  # among so many rules, few large moves are legal
