"""Overlap that costs time: by hand, against a simulation in ticks, and the solvers against brute force."""

import itertools
import random
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import autoreorder
from autoreorder.goal import Goal
from autoreorder.model.calls import Call
from autoreorder.model.overlap import step_bound, with_slowdown
from autoreorder.model.problem import DONE, KERNEL, NETWORK, START, Buffer, Duplex, Node, Problem, Slowdown
from autoreorder.model.simulator import simulate, times
from autoreorder.model.step import simulate_step
from autoreorder.model.vectors import integers
from autoreorder.options import Options
from autoreorder.solvers.request import Request
from autoreorder.solvers.solve import solve
from cost_models import load_cluster
from tests import oracle, tiny
from tests.report.explain import samples

FACTORS = (Slowdown(1.7, 1.1), Slowdown(1.1, 1.1), Slowdown(2, 1.3), Slowdown(2.5, 2.5))


def real_time(problem, order):
    """In exact fractions, for one stream of collectives. Transfers on other streams are never slowed."""
    clock, queue, free, finish = Fraction(0), [], {}, {}

    def serve(span, beside_kernel):
        queue[0][1] -= span / (Fraction(problem.nodes[queue[0][0]].slowdown.collective) if beside_kernel else 1)
        while queue and queue[0][1] == 0:
            queue.pop(0)

    def idle(until, start=None):
        nonlocal clock
        while queue and (clock < until or start in [each[0] for each in queue]):
            span = queue[0][1] if start is not None else min(queue[0][1], until - clock)
            clock += span
            serve(span, False)
        clock = max(clock, until)

    for i in order:
        node = problem.nodes[i]
        work = Fraction(node.duration) if node.role == KERNEL else 0
        while work and queue:
            kernel, collective = map(Fraction, problem.nodes[queue[0][0]].slowdown)
            span = min(work * kernel, queue[0][1] * collective)
            clock, work = clock + span, work - span / kernel
            serve(span, True)
        clock += work
        if node.role == START and node.stream == NETWORK:
            queue.append([i, Fraction(node.duration)])
        elif node.role == START:
            finish[i] = free[node.stream] = max(clock, free.get(node.stream, 0)) + node.duration
        if node.role == DONE or node.blocks:
            start = node.partner if node.role == DONE else i
            idle(finish.get(start, 0), None if start in finish else start)
    return max([clock + sum(each[1] for each in queue), *free.values()])


def contended(seed, factors, size=7):
    """Durations are long enough for rounding to nanoseconds not to matter."""
    problem, rng = oracle.random_problem(seed, size=size), random.Random(seed)
    nodes = (
        node._replace(
            duration=node.duration * 10_000, slowdown=rng.choice(factors) if node.communicates else Slowdown()
        )
        for node in problem.nodes
    )
    return replace(problem, nodes=tuple(nodes))


def test_the_simulator_agrees_with_exact_fractions():
    for seed in range(40):
        problem = contended(seed, FACTORS, size=10)
        for order in itertools.islice(oracle.topological_orders(problem), 0, 300, 29):
            assert abs(simulate(problem, integers(order)).time - real_time(problem, order)) <= 1


def test_with_factors_of_one_it_is_the_machine_that_the_solvers_search():
    for seed in range(40):
        problem = oracle.random_problem(seed, size=14)
        for order in map(integers, itertools.islice(oracle.topological_orders(problem), 0, 300, 59)):
            slowed, free = (times(problem, order, None, each) for each in (np.ones((len(order), 2)), None))
            assert np.array_equal(slowed, free)


def test_no_order_beats_the_bound_whatever_the_factors():
    tight = 0
    for seed in range(60):
        problem = contended(seed, FACTORS)
        best = min(simulate(problem, integers(order)).time for order in oracle.legal_prices(problem))
        assert step_bound((problem,)) <= best
        tight += step_bound((problem,)) > 0.99 * best
    assert tight > 20


@pytest.mark.parametrize("solver", ["cp-sat", "milp"])
def test_with_one_pair_of_factors_the_exact_solvers_agree_with_brute_force(solver):
    problems = [contended(seed, FACTORS[:1]) for seed in range(40)]
    problems = [each for each in problems if each.is_contended and each.arrays.stream_count == 1][:8]
    assert len(problems) == 8
    for problem in problems:
        prices = {order: real_time(problem, order) for order in oracle.legal_prices(problem)}
        worst, optimum = max(prices, key=prices.get), float(min(prices.values()))
        solution = solve((problem,), Request([integers(worst)]), Goal(solver=solver, effort="low"))
        assert solution.best.time == pytest.approx(optimum, abs=3)
        assert optimum - 10 <= solution.lower_bound <= optimum + 1


def test_the_bound_holds_through_loops_and_conditionals():
    for seed in range(25):
        step = with_slowdown(oracle.random_step(seed), FACTORS[seed % 3])
        step = tuple(p.with_durations({i: n.duration * 10_000 for i, n in enumerate(p.nodes)}) for p in step)
        orders = [list(map(integers, oracle.legal_prices(problem)))[::3][:5] for problem in step]
        assert all(step_bound(step) <= simulate_step(step, each).time for each in itertools.product(*orders))


def solved(sample, **options):
    return tiny.optimize(tiny.module(sample.entry, sample.others), sample.costs, **options)


def test_a_kernel_and_a_collective_slow_each_other():
    # `move` (10) ends after 11. By then `side` has done 11 / 1.7 of its 10; the rest and `join` (1) run alone.
    result = solved(samples.POOR_ORDER, overlap="1.7,1.1")
    assert result.output.step_us == pytest.approx(11 + 10 - 11 / 1.7 + 1, abs=1e-3)
    assert (result.input.step_us, result.output.exposed_us) == (21, 0)
    assert result.gap < 1e-3


def test_gaps_and_the_wait_for_the_last_rank_count_once():
    cluster = load_cluster().with_values({"kernel_gap_us": 2, "rank_wait_us": 5})
    assert solved(samples.POOR_ORDER, cluster=cluster, overlap=None).input.step_us == 21 + 2 * 2 + 5
    assert solved(samples.POOR_ORDER, cluster=cluster, overlap="free").input.step_us == 21


def test_where_overlap_does_not_pay_there_is_none():
    cluster = load_cluster().with_values({"overlap_slowdown": 2.5, "kernel_gap_us": 0, "rank_wait_us": 0})
    result = solved(samples.POOR_ORDER, cluster=cluster, overlap=None)
    assert (result.output.step_us, result.lower_bound_us, result.output.exposed_us) == (21, 21, 10)
    overlapped = solved(samples.POOR_ORDER).module
    undone = tiny.optimize(overlapped, samples.POOR_ORDER.costs, overlap="2.5,2.5")
    assert (undone.input.step_us, undone.output.step_us) == (26, 21)


def test_a_loop_whose_count_is_given_runs_its_condition_and_blocks_the_host():
    module = tiny.module(
        "p = A parameter(0)\n ROOT loop = A while(p), condition=test, body=layer",
        "test {\n t = A parameter(0)\n ROOT go = pred[] work(t)\n}\n"
        "layer {\n x = A parameter(0)\n ROOT y = A work(x)\n}",
    )
    cluster = load_cluster().with_values({"kernel_gap_us": 0, "host_sync_us": 20})
    options = {"cluster": cluster, "overlap": None, "trip_count": "loop=3"}
    assert tiny.optimize(module, {"go": 1, "y": 100}, **options).input.step_us == 3 * 100 + 4 * (1 + 20)


@pytest.mark.parametrize("given", ["1.7", "0.5,1", "1,7,1,1", "fast", "nan,1"])
def test_bad_factors_are_refused(given):
    with pytest.raises(ValueError, match="overlap must be free, or two factors"):
        Options(overlap=given)


def test_one_loop_is_bounded_by_its_copy_and_another_by_what_overlap_costs():
    """A copy of 10,000. Then a kernel and a collective of 17,000: 18,700 side by side, and 6,000 of kernel left."""
    copying = Problem((Node(START, 10_000, stream=1, partner=1), Node(DONE, predecessors=(0,), partner=0)))
    gather = Node(START, 17_000, stream=NETWORK, partner=2, communicates=True, slowdown=Slowdown(1.7, 1.1))
    computing = Problem((gather, Node(KERNEL, 17_000), Node(DONE, predecessors=(0,), partner=0)))
    calls = tuple(Call(i, i, (i,), runs=(1,)) for i in range(2))
    entry = Problem((Node(), Node(predecessors=(0,))), tuple(Buffer(0, i, (i,)) for i in range(2)), calls=calls)
    assert step_bound((copying, computing, entry)) == pytest.approx(10_000 + 18_700 + 6000, abs=2)


def both_ways(store, load, factor):
    nodes = (
        Node(START, store, stream=1, partner=2),
        Node(START, load, stream=2, partner=3),
        Node(DONE, predecessors=(0,), partner=0),
        Node(DONE, predecessors=(1,), partner=1),
    )
    return Problem(nodes, duplex=Duplex(1, 2, factor))


@pytest.mark.parametrize(("factor", "together", "bound"), [(1.5, 1200, 1200), (3, 1800, 1400)])
def test_the_directions_of_the_host_link_slow_each_other(factor, together, bound):
    """The store's 400 take `factor` times as long, and so do the first 400 of the load's 1,000."""
    problem = both_ways(400, 1000, factor)
    assert simulate(problem, integers([0, 1, 2, 3])).end[:2].tolist() == [400 * factor, together]
    assert simulate(problem, integers([0, 2, 1, 3])).time == 1400
    solution = solve((problem,), Request([integers([0, 2, 1, 3])]), Goal(effort="low"))
    assert (solution.best.time, solution.lower_bound, step_bound((problem,))) == (bound, bound, bound)


def test_the_bound_holds_with_copies_in_both_directions():
    slowed = 0
    for seed in range(60):
        problem, rng = oracle.random_problem(seed), random.Random(seed)
        starts = [i for i, node in enumerate(problem.nodes) if node.role == START and not node.stays_async]
        for number, start in enumerate(starts[:3]):
            problem = problem.with_fields([start], stream=1 + number % 2, communicates=False, is_work=True)
        problem = problem.with_durations({i: node.duration * 10_000 for i, node in enumerate(problem.nodes)})
        if len(starts) > 1:
            (plain,) = with_slowdown((problem,), FACTORS[seed % 3])
            problem = replace(plain, duplex=Duplex(1, 2, rng.choice((1.2, 1.75, 2.5))))
            orders = list(map(integers, oracle.legal_prices(problem)))[::3]
            assert all(step_bound((problem,)) <= simulate(problem, order).time for order in orders[:40])
            slowed += any(simulate(problem, order).time > simulate(plain, order).time for order in orders[:40])
    assert slowed > 10


@pytest.mark.parametrize("share", [1, 0.625])
def test_a_cluster_gives_the_share_that_is_left(share):
    module = tiny.module("""
        x = u8[1000000000]{0} parameter(0)
        far = u8[1000000000]{0:S(5)} parameter(1)
        store = (u8[1000000000]{0:S(5)}, u8[1000000000]{0}, u32[]) copy-start(x)
        load = (u8[1000000000]{0}, u8[1000000000]{0:S(5)}, u32[]) copy-start(far)
        stored = u8[1000000000]{0:S(5)} copy-done(store)
        loaded = u8[1000000000]{0} copy-done(load)
        ROOT out = (u8[1000000000]{0:S(5)}, u8[1000000000]{0}) tuple(stored, loaded)""")
    link = {"host_gb_per_s": 50, "to_host_gb_per_s": 50, "host_efficiency": 1, "host_shared_efficiency": 1}
    cluster = load_cluster().with_values(link | {"host_duplex_efficiency": share})
    assert autoreorder.analyze(module, cluster=cluster).step_us == pytest.approx(20_000 / share, rel=0.002)
