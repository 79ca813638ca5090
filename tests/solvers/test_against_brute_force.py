import functools
import random
from typing import get_args

import pytest

from autoreorder.goal import Goal, SolverName
from autoreorder.model.construct import construct
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.simulator import simulate
from autoreorder.model.vectors import integers
from autoreorder.solvers.exact.search import CP_SAT, MILP, ExactSearch, horizon_of
from autoreorder.solvers.solve import Request, solve
from autoreorder.solvers.task import LaneRunner, Task
from tests import oracle
from tests.solvers.samples import layers

BACKENDS = pytest.mark.parametrize("backend", [CP_SAT, MILP], ids=lambda backend: backend.name)
KINDS = pytest.mark.parametrize("annotated", [False, True], ids=["plain", "annotated"])


@functools.cache
def cases(annotated, count=25):
    """(problem, its legal orders with their prices, the worst of them, a memory limit that some order meets)."""
    found = []
    for seed in range(count):
        problem = oracle.random_problem(seed, annotated=annotated)
        if prices := oracle.legal_prices(problem):
            limit = random.Random(seed).choice(sorted({peak for _, peak in prices.values()})[:3])
            found.append((problem, prices, integers(max(prices, key=prices.get)), limit))
    assert len(found) > count // 2
    return found


@BACKENDS
@KINDS
def test_the_objective_the_decoded_sequence_and_brute_force_agree_on_time(backend, annotated):
    for problem, prices, worst, limit in cases(annotated):
        optimum = min(time for time, peak in prices.values() if peak <= limit)
        task = Task(problem, memory_limit=limit)
        best, bound = ExactSearch(backend, LaneRunner()).whole(task, simulate(problem, worst), effort=20)
        assert prices[tuple(best.order)] == (best.time, best.peak)
        assert (best.time, bound) == (optimum, optimum)
        assert best.peak <= limit


@BACKENDS
@KINDS
def test_they_agree_on_the_least_memory_within_a_deadline(backend, annotated):
    for problem, prices, _, _ in cases(annotated)[:12]:
        deadline = min(time for time, _ in prices.values()) + 2
        timely = {order: peak for order, (time, peak) in prices.items() if time <= deadline}
        start = simulate(problem, integers(max(timely, key=timely.get)))
        task = Task(problem, minimize_memory=True, deadline=deadline)
        best, bound = ExactSearch(backend, LaneRunner()).whole(task, start, effort=20)
        assert timely[tuple(best.order)] == bound == min(timely.values())


@BACKENDS
def test_a_limit_below_every_order_is_proven_impossible(backend):
    for problem, prices, worst, _ in cases(False)[:8]:
        task = Task(problem, memory_limit=min(peak for _, peak in prices.values()) - 1)
        assert ExactSearch(backend, LaneRunner()).whole(task, simulate(problem, worst), effort=20)[1] == UNLIMITED


@pytest.mark.parametrize("solver", get_args(SolverName))
@KINDS
def test_every_solver_finds_the_fastest_order_and_then_the_smallest(solver, annotated):
    for problem, prices, worst, limit in cases(annotated)[:10]:
        request = Request([worst], memory_limit=limit)
        solution = solve((problem,), request, Goal(solver=solver, effort="low"))
        optimum = min(price for price in prices.values() if price[1] <= limit)
        assert prices[tuple(solution.best.orders[0])] == optimum
        assert solution.lower_bound <= optimum[0]
        assert solution.lower_bound == optimum[0] or solver == "local-search"


def test_a_step_with_calls_is_solved_within_its_limit_and_its_bound_holds():
    optimal = []
    for seed in range(15):
        step = oracle.random_step(seed)
        if not (prices := oracle.step_prices(step)):
            continue
        limit = sorted(peak for _, peak in prices)[len(prices) // 3]
        solution = solve(step, Request([construct(problem) for problem in step], memory_limit=limit), Goal())
        optimum = min(time for time, peak in prices if peak <= limit)
        assert (solution.best.time, solution.best.peak) in prices
        assert solution.best.peak <= limit
        assert solution.lower_bound <= optimum
        optimal.append(solution.best.time == optimum)
    assert sum(optimal) >= 0.8 * len(optimal) > 8


@pytest.mark.filterwarnings("error")
def test_cp_sat_agrees_with_brute_force_on_gigabytes_and_seconds():
    """With its presolve, it misses the optimum of seed 91."""
    for seed in range(85, 100):
        rng, small = random.Random(seed), oracle.random_problem(seed)
        problem = small.with_sizes({i: rng.randrange(1 << rng.choice((4, 31, 35))) for i in range(len(small.buffers))})
        problem = problem.with_durations({i: n.duration * 10**9 for i, n in enumerate(problem.nodes)})
        if prices := oracle.legal_prices(problem):
            start = simulate(problem, integers(next(iter(prices))))
            task = Task(problem, minimize_memory=True, deadline=2 * start.time)
            least = min(peak for time, peak in prices.values() if time <= task.deadline)
            assert ExactSearch(CP_SAT, LaneRunner()).whole(task, start, effort=20)[1] == least


@pytest.mark.parametrize("claim", [UNLIMITED, 3 * 180 + 1], ids=["infeasible", "bound"])
def test_a_solver_that_denies_a_known_order_is_ignored(monkeypatch, claim):
    monkeypatch.setattr("autoreorder.solvers.exact.cp_sat.CpSat.solve", lambda *_: (None, claim))
    start = simulate(layers(3), integers(range(9)))
    with pytest.warns(RuntimeWarning, match="cp-sat denies an order that exists"):
        assert ExactSearch(CP_SAT, LaneRunner()).whole(Task(start.problem), start, effort=1) == (start, 0)


def test_the_hint_to_cp_sat_is_complete_and_feasible():
    problem = oracle.random_problem(3, size=16)
    start = simulate(problem, integers(range(len(problem))))
    task = Task(problem, memory_limit=start.peak)
    formulation, log = CP_SAT.formulate(task, horizon_of(task, start)), []
    formulation.suggest(start.order, start.peak)
    formulation.solver.parameters.log_search_progress = True
    formulation.solver.parameters.log_to_stdout = False
    formulation.solver.log_callback = log.append
    formulation.solve(1)
    assert any("hint is complete and is feasible" in line for line in log)
