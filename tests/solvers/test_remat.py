"""The choice of what the backward pass stores, on loops that can be worked out by hand, and against brute force."""

import itertools
import random

import pytest

from autoreorder.solvers.remat.choose import choose, solve
from autoreorder.solvers.remat.question import Cut, LoopForm, Region, RematQuestion, RematWork, Value

CARRY, SMALL, LARGE = range(3)
# From a carry of 10 bytes, one GEMM makes 10 bytes in 100 ns and another 40 in 200. To store anything takes 1 ns.
VALUES = {CARRY: Value(10, 1), SMALL: Value(10, 1, (0,), can_move=True), LARGE: Value(40, 1, (1,), can_move=True)}
LOOP = Region(VALUES, [RematWork(100, (CARRY,)), RematWork(200, (CARRY,))], [*VALUES], 16, 1, 400, 10)

both = pytest.mark.parametrize("uses_pulp", [False, True])


@both
@pytest.mark.parametrize(
    ("gpu_size", "cuts"),
    [
        (16 * 60, [Cut(16, 0, [CARRY, SMALL, LARGE], [], [])]),
        (16 * 20, [Cut(16, 0, [CARRY, SMALL], [], [1])]),
        (16 * 20 + 6 * 40, [Cut(10, 0, [CARRY, SMALL], [], [1]), Cut(6, 0, [CARRY, SMALL, LARGE], [], [])]),
        # Nothing fits. The least is the carries of three segments, and four more.
        (0, [Cut(12, 4, [CARRY], [], [0, 1]), Cut(4, 0, [CARRY], [], [0, 1])]),
    ],
)
def test_memory_goes_to_what_saves_the_most_for_a_byte(gpu_size, cuts, uses_pulp):
    assert choose(RematQuestion([LOOP], gpu_size), uses_pulp).cuts == [cuts]


@both
@pytest.mark.parametrize(
    ("rate", "host_size", "host"), [(1, 10**6, [SMALL, LARGE]), (0.025, 10**6, [SMALL]), (1, 160, [SMALL])]
)
def test_the_host_takes_what_its_link_and_its_memory_allow(rate, host_size, host, uses_pulp):
    """The GPU has room for the carries, and for three of each value on their way."""
    question = RematQuestion([LOOP], 16 * 10 + 3 * 50, host_size, rate, rate)
    assert solve(question, LoopForm.UNIFORM, uses_pulp).cuts[0][0].host == host


@pytest.mark.parametrize(("rounding_time", "is_stored"), [(16 * 98, True), (16 * 100, False)])
def test_other_rounding_has_to_earn_its_place(rounding_time, is_stored):
    loop = LOOP._replace(values=VALUES | {SMALL: VALUES[SMALL]._replace(changes_rounding=True)})
    (cut,) = solve(RematQuestion([loop], 10**6, rounding_time=rounding_time), LoopForm.UNIFORM).cuts[0]
    assert (SMALL in cut.gpu) == is_stored


@both
@pytest.mark.parametrize("seed", range(5))
def test_the_optimum_is_that_of_brute_force(seed, uses_pulp):
    rng = random.Random(seed)
    works = [RematWork(rng.randint(1, 99), tuple(rng.sample(range(n + 1), min(n + 1, 2)))) for n in range(7)]
    values = {n: Value(rng.randint(1, 9), rng.randint(1, 20), (n - 1,) * (n > 0)) for n in range(8)}
    needs, budget = rng.sample(range(8), 3), rng.randint(9, 20)

    def time(stored):
        missing = set(needs) - set(stored)
        for n in range(7, 0, -1):
            missing |= set(works[n - 1].inputs) - set(stored) if n in missing else set()
        if 0 in missing or sum(values[n].size for n in stored) > budget:
            return 10**9
        return sum(works[n - 1].time for n in missing) + sum(values[n].store_time for n in stored)

    best = min(time(stored) for count in range(9) for stored in itertools.combinations(values, count))
    assert solve(RematQuestion([Region(values, works, needs)], budget), LoopForm.UNIFORM, uses_pulp).time == best
