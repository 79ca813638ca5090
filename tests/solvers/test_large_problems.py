"""The parts of the search that only problems of more than a few dozen nodes get."""

import pytest

from autoreorder.goal import Goal
from autoreorder.model.calls import Call
from autoreorder.model.problem import DONE, KERNEL, NETWORK, START, UNLIMITED, Buffer, Node, Problem
from autoreorder.model.simulator import simulate
from autoreorder.model.vectors import identity
from autoreorder.solvers.anneal import precompile
from autoreorder.solvers.exact.search import CP_SAT, MILP, ExactSearch
from autoreorder.solvers.greedy import packed
from autoreorder.solvers.solve import Request, solve
from autoreorder.solvers.task import LaneRunner, Task
from tests.solvers.samples import layers


def solved(step, limit, **options):
    return solve(step, Request([identity(len(each)) for each in step], memory_limit=limit), Goal(**options))


@pytest.mark.parametrize(("backend", "count"), [(CP_SAT, 55), (MILP, 7)], ids=["cp-sat", "milp"])
def test_windows_hide_every_gather_but_the_first(backend, count):
    problem = layers(count)
    task = Task(problem, memory_limit=20, good_enough=80 + count * 100)
    best = ExactSearch(backend, LaneRunner()).in_windows(task, simulate(problem, identity(len(problem))), effort=20)
    assert (best.time, best.peak) == (80 + count * 100, 20)


def test_an_exact_solver_alone_reaches_the_optimum_of_a_problem_too_large_to_take_whole():
    assert solved((layers(55),), 20, solver="cp-sat").best.time == 80 + 55 * 100


def test_the_bound_of_a_long_chain_knows_that_memory_forbids_all_overlap():
    """With room for one weight, 100 gathers and 100 kernels run in series. With two, 99 gathers are hidden."""
    solution = solved((layers(100),), 10, solver="local-search", effort="low")
    assert solution.best.time == solution.lower_bound == 100 * (80 + 100)
    assert solution.unlimited_bound == 80 + 100 * 100


def test_the_order_does_not_depend_on_the_number_of_cores(monkeypatch):
    found = []
    for cores in (1, 8):
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
        found.append(solved((layers(700, gather=95),), 30, effort="low").best)
    assert found[0].time == 95 + 700 * 100
    assert list(found[0].orders[0]) == list(found[1].orders[0])


def test_spare_memory_goes_into_slack_for_transfers_that_run_long():
    """A last kernel sets the peak. Below it gathers may start early, so a slow run waits only for the first two."""
    chain = layers(25, gather=9000, kernel=10_000)
    nodes = [node._replace(duration=1000) if i % 6 == 0 else node for i, node in enumerate(chain.nodes)]
    problem = Problem((*nodes, Node(KERNEL, 0, (74,))), (*chain.buffers, Buffer(40, 75, (75,))))
    best = solved((problem,), 40).best
    assert best.time == 1000 + 25 * 10_000
    assert Task(problem).stressed_time(best.orders[0]) == 1250 + 11_250 + 24 * 10_000


def test_a_caller_makes_room_for_a_loop_body_that_is_short_of_memory():
    """The entry holds 10 bytes across the loop for no reason, and the body needs them to gather ahead."""
    nodes = Node(KERNEL, 5), Node(KERNEL), Node(KERNEL, 5, (0, 1)), Node(KERNEL, 0, (2,))
    buffers = Buffer(10, 0, (2,)), Buffer(0, 1, (1,)), Buffer(20, 3, (3,))  # the last keeps the peak where it is
    entry = Problem(nodes, buffers, calls=(Call(1, 1, (0,), runs=(4,)),))
    best = solved((layers(12, runs=4), entry), 20, effort="low").best
    assert (best.time, best.peak) == (4 * (80 + 12 * 100) + 10, 20)


def test_what_a_second_process_compiles_ahead_is_what_a_search_calls():
    precompile._compile()
    assert solved((layers(100),), 20, solver="local-search", effort="low").best.time == 80 + 100 * 100
    assert len(precompile.anneal.signatures) == 1


@pytest.mark.parametrize("solver", ["auto", "cp-sat"])
@pytest.mark.parametrize("gather", [80, 130])
def test_the_peak_is_the_least_among_equally_fast_orders(solver, gather):
    """Two weights are alive, one in use and one on its way, whether kernels or gathers set the pace."""
    best = solved((layers(24, gather=1000 * gather, kernel=100_000),), UNLIMITED, solver=solver).best
    assert (best.time, best.peak) == (1000 * (min(gather, 100) + 24 * max(gather, 100)), 20)


def test_packing_brings_forward_the_kernels_that_transfers_wait_for():
    """Each layer's gradient is computed last in the input, as XLA does. Done at once, all but one sum are hidden."""
    count = 40
    nodes = [Node(KERNEL, 100, (i - 1,) if i else ()) for i in range(count)]
    for i in range(count):
        at = len(nodes)
        nodes += [
            Node(KERNEL, 10, (i,)),
            Node(START, 90, (at,), NETWORK, at + 2, communicates=True, is_work=False),
            Node(DONE, 0, (at + 1,), partner=at + 1, is_work=False),
        ]
    problem = Problem(tuple(nodes))
    assert packed(Task(problem), simulate(problem, identity(len(problem))), LaneRunner()).time == count * 110 + 90


def test_a_greedy_request_hides_the_gathers_and_keeps_their_order():
    problem = layers(40)
    request = Request([identity(120)], memory_limit=20, share=0.0, is_final=False, is_greedy=True)
    best = solve((problem,), request, Goal()).best
    assert (best.time, best.peak) == (80 + 40 * 100, 20)
    assert [node for node in best.orders[0] if node % 3 == 0] == list(range(0, 120, 3))
