"""The program that chooses rewrites, on plain numbers. Every position takes 1,000 ns."""

import itertools
import random

import numpy as np
import pytest

from autoreorder.model.problem import NONE
from autoreorder.model.vectors import integers
from autoreorder.solvers.choice import cp_sat, milp
from autoreorder.solvers.choice.choose import choose
from autoreorder.solvers.choice.greedy import Ledger
from autoreorder.solvers.choice.menu import Breadth, build_menu
from autoreorder.solvers.choice.timeline import (
    TO_HOST,
    Link,
    LinkLoad,
    MemoryChange,
    Question,
    Read,
    Recomputation,
    Switch,
    Temporary,
    Timeline,
)

EACH_BACKEND = pytest.mark.parametrize("backend", [cp_sat, milp], ids=["cp-sat", "milp"])
BREADTH = Breadth(100, 100, 100)
LINKS = (Link(0.1), Link(0.1))  # 100 bytes for each position


def array(size, made, *reads, **more):
    return Temporary(size, Read(made, made), tuple(Read(at, at) for at in reads), **more)


def timeline(length, arrays, works=(), spike=(), **more):
    """`spike` has bytes that nothing can move, by position."""
    memory = integers([dict(spike).get(at, 0) for at in range(length)])
    for each in arrays:
        memory[each.made.first : each.reads[-1].last + 1] += each.size
    clock = np.arange(length + 1) * 1000
    return Timeline(memory, clock, (clock, clock), arrays=tuple(arrays), works=tuple(works), **more)


def chosen(backend, *timelines, **terms):
    return choose(Question(timelines, LINKS, **terms), backend, BREADTH, 5.0)


def knapsack():
    """Freeing 60 bytes takes 51 ns, and 50 bytes take 50 ns. In 100 ns, greed takes the first and no other."""
    costs = [(60, 51), (50, 50), (50, 50)]
    arrays = [array(size, at, at + 1, 6 + at, work=at) for at, (size, _) in enumerate(costs)]
    return timeline(9, arrays, [Recomputation(at, cost) for at, (_, cost) in enumerate(costs)], {4: 200})


@EACH_BACKEND
def test_the_program_beats_greed_and_proves_it(backend):
    choice = chosen(backend, knapsack(), spare_time=100)
    assert (choice.greedy, choice.forecast) == ((300, 51), (260, 100))
    assert [(each.work, each.position) for each in choice.returns] == [(1, 7), (2, 8)]
    assert choice.bound >= 259


def test_without_a_back_end_the_greedy_choice_stands():
    assert chosen(None, knapsack(), spare_time=100).forecast == (300, 51)


@EACH_BACKEND
def test_a_limit_is_met_in_the_least_time(backend):
    assert chosen(backend, knapsack(), memory_limit=310).forecast == (310, 50)


def three_to_offload():
    """Each takes two positions on the link. From the first one's making to the spike there is time for two."""
    return timeline(15, [array(200, at, 14 - at, may_offload=True) for at in range(3)], spike={6: 1000})


@EACH_BACKEND
def test_the_link_moves_one_array_at_a_time(backend):
    choice = chosen(backend, three_to_offload(), spare_time=0, spare_host_size=400)
    assert choice.forecast == (1200, 0)
    first, second = sorted(each.store for each in choice.returns)
    assert first[1] <= second[0]
    assert second[1] <= 6
    assert all(each.start > 6 and each.position - each.start >= 2 for each in choice.returns)


@EACH_BACKEND
def test_the_main_stream_waits_for_the_link_where_a_limit_needs_it(backend):
    assert chosen(backend, three_to_offload(), memory_limit=1000).forecast == (1000, 1000)


@EACH_BACKEND
def test_host_memory_is_limited(backend):
    assert chosen(backend, three_to_offload(), spare_time=0, spare_host_size=399).forecast.peak == 1400


@EACH_BACKEND
def test_a_chain_is_run_again_from_what_is_small(backend):
    arrays = [array(10, 0, 1), array(300, 1, 2, work=0), array(300, 2, 3, 7, work=1)]
    works = [Recomputation(1, 20, (0,)), Recomputation(2, 30, (1,))]
    choice = chosen(backend, timeline(8, arrays, works, {5: 1000}), spare_time=100)
    assert choice.forecast == (1010, 50)
    last, first = sorted(choice.returns, key=lambda each: -each.work)
    assert (last.readers, first.feeds) == (((2, 7),), ((1, choice.returns.index(last)),))


@EACH_BACKEND
def test_a_clone_reads_what_comes_back_from_the_host(backend):
    arrays = [array(200, 0, 1, 13, may_offload=True), array(500, 1, 2, 11, work=0)]
    choice = chosen(backend, timeline(14, arrays, [Recomputation(1, 40, (0,))], {5: 1000}), spare_time=100)
    assert choice.forecast == (1000, 40)
    (load,) = [each for each in choice.returns if each.work == NONE]
    assert (load.position, load.readers, len(load.feeds)) == (11, ((0, 13),), 1)


@EACH_BACKEND
def test_nothing_is_cloned_after_its_operand_is_overwritten(backend):
    late = timeline(8, [array(300, 0, 1, 7, work=0)], [Recomputation(0, 10, latest=3)], {5: 1000})
    assert chosen(backend, late, spare_time=100).returns == []


@EACH_BACKEND
def test_a_clone_in_a_loop_costs_its_time_in_each_trip(backend):
    body = timeline(6, [array(300, 0, 1, 5, work=0)], [Recomputation(0, 10)], {3: 1000}, runs=8)
    entry = timeline(3, [], spike={1: 50}, calls=((1, 0),))
    assert chosen(backend, body, entry, spare_time=79).forecast == (1350, 0)
    assert chosen(backend, body, entry, spare_time=80).forecast == (1050, 80)


@EACH_BACKEND
def test_stacks_share_the_time_that_a_loop_gives_the_link(backend):
    body, entry = timeline(2, [], runs=5), timeline(3, [], spike={1: 4000}, calls=((1, 0),))
    stack = Switch((MemoryChange(1, 0, 3, -750),), host_size=750, traffic=(LinkLoad(0, TO_HOST, 150),))
    assert chosen(backend, body, entry, switches=(stack, stack), spare_time=0).forecast == (3250, 0)
    assert chosen(backend, body, entry, switches=(stack, stack), memory_limit=2500).forecast == (2500, 5 * 1000)


@EACH_BACKEND
def test_a_slice_that_is_made_late_has_only_the_rest_of_the_body(backend):
    """Of its 1,500 ns on the link, the last position hides 1,000."""
    body, entry = timeline(4, [], runs=5), timeline(3, [], spike={1: 4000}, calls=((1, 0),))
    stack = Switch((MemoryChange(1, 0, 3, -750),), host_size=750, traffic=(LinkLoad(0, TO_HOST, 150, release=3),))
    assert chosen(backend, body, entry, switches=(stack,), spare_time=0).forecast == (4000, 0)
    assert chosen(backend, body, entry, switches=(stack,), memory_limit=3250).forecast == (3250, 5 * 500)


def random_timeline(rng):
    arrays, works = [], []
    for at in range(3):
        inputs = (at - 1,) if at and rng.random() < 0.6 else ()
        works.append(Recomputation(at, rng.randint(10, 60), inputs))
        size, last = rng.randint(1, 3) * 100, rng.randint(8, 11)
        arrays.append(array(size, at, at + 1, last, work=at, may_offload=rng.random() < 0.5))
    return timeline(12, arrays, works, {rng.randint(5, 6): 1000})


@EACH_BACKEND
@pytest.mark.parametrize("seed", range(6))
def test_the_program_finds_what_trying_every_choice_finds(backend, seed):
    given = random_timeline(random.Random(seed))
    question = Question((given,), LINKS, spare_time=min(work.cost for work in given.works))
    menu, peaks = build_menu(question, BREADTH), []
    for flags in itertools.product((False, True), repeat=len(menu.decisions)):
        if all(any(flags[each.decision] == each.is_taken for each in clause) for clause in menu.clauses):
            ledger = Ledger(menu)
            ledger.toggle(itertools.compress(itertools.count(), flags))
            peaks += [ledger.forecast().peak] if ledger.time <= question.spare_time else []
    choice = choose(question, backend, BREADTH, 5.0)
    # What is left of the time may buy a stall, which moves a byte in 10 ns.
    assert min(peaks) - 2 * question.spare_time // 10 <= choice.forecast.peak <= min(peaks)


ALSO_GREEDILY = pytest.mark.parametrize("backend", [cp_sat, milp, None], ids=["cp-sat", "milp", "greedy"])


@ALSO_GREEDILY
def test_only_as_many_parts_of_a_stack_move_as_the_limit_needs(backend):
    """A part frees 100 bytes and takes 500 ns of each trip's 2,000. The window takes 50 bytes, whatever the parts."""
    body, entry = timeline(2, [], runs=5), timeline(3, [], spike={1: 4000}, calls=((1, 0),))
    stack = Switch(
        (MemoryChange(1, 0, 3, -800), MemoryChange(0, 0, 2, 50)), 0, 800, (LinkLoad(0, TO_HOST, 400),), parts=8
    )
    for terms, parts, forecast in [
        ({"memory_limit": 3800}, 3, (3750, 0)),
        ({"memory_limit": 3450}, 6, (3450, 5 * 1000)),
        ({"spare_time": 0}, 4, (3650, 0)),
        ({"spare_host_size": 299}, 2, (3850, 0)),
    ]:
        choice = chosen(backend, body, entry, switches=(stack,), **terms)
        assert (choice.switches, choice.forecast) == ({0: parts}, forecast)


@ALSO_GREEDILY
def test_one_variant_of_a_rewrite_is_taken(backend):
    small, large = Switch((MemoryChange(0, 0, 3, -100),), 50), Switch((MemoryChange(0, 0, 3, -300),), 60, rivals=(0,))
    assert chosen(backend, timeline(3, [], spike={1: 4000}), switches=(small, large), memory_limit=0).switches == {1: 1}


@EACH_BACKEND
def test_the_two_directions_of_the_link_slow_each_other(backend):
    """Alone, each copy takes the 2,000 ns of a trip. At 80% of their rates they take 2,500."""
    body, entry = timeline(2, [], runs=5), timeline(3, [], spike={1: 4000}, calls=((1, 0),))
    stack = Switch((MemoryChange(1, 0, 3, -750),), traffic=(LinkLoad(0, TO_HOST, 200), LinkLoad(0, 1 - TO_HOST, 200)))
    choice = chosen(backend, body, entry, switches=(stack,), memory_limit=3250, duplex_efficiency=0.8)
    assert choice.forecast == (3250, 5 * 500)


@EACH_BACKEND
def test_work_does_not_move_past_what_a_rule_ties_to_it(backend):
    free, tied = (timeline(8, [array(300, 0, 7, work=0)], [Recomputation(0, 50, tied=at)], {4: 1000}) for at in (8, 2))
    assert [chosen(backend, each, spare_time=10).forecast.peak for each in (free, tied)] == [1000, 1300]


@EACH_BACKEND
def test_a_gather_that_runs_again_holds_its_result_from_its_start(backend):
    """It starts two positions before its reader, or five, and so before the spike."""
    short, long = (
        timeline(9, [array(300, 0, 1, 8, work=0)], [Recomputation(0, 5, lead=ns)], {4: 1000}) for ns in (2000, 5000)
    )
    assert [chosen(backend, each, spare_time=10).forecast.peak for each in (short, long)] == [1000, 1300]


@EACH_BACKEND
def test_no_transfer_is_in_flight_across_a_loop_that_needs_its_room(backend):
    """The store takes three positions, and has one before the loop."""
    body, entry = timeline(2, [], spike={0: 1000}), timeline(9, [array(300, 0, 8, may_offload=True)], calls=((2, 0),))
    (offload,) = chosen(backend, body, entry, memory_limit=1000).returns
    assert offload.store[1] <= 2 < offload.start
