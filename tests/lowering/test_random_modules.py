"""Seeded modules that mix every annotation, against brute force and against a machine that runs them on symbols."""

import functools
import random

import numpy as np

import autoreorder
from autoreorder import InputError, NoLegalOrderError
from autoreorder.hlo import opcodes
from autoreorder.search.baseline import prepare
from autoreorder.search.budget import Budget
from tests import oracle, tiny
from tests.random_modules import random_module

SWITCHES = ({}, {}, {"keep_collective_order": True}, {"max_in_flight": 1}, {"force_sync": ["all-to-all"]})


def run(module):
    """What each instruction of the entry computes, when updates really overwrite. None if a transfer races one."""
    memory, address, computed, effects, last_reader = {}, {}, {}, [], {}
    for each in (each for each in module.entry.instructions if each.opcode != "tuple"):
        if opcodes.is_start(each):
            computed[each.name] = [memory[address[name]] for name in each.operands]
            continue
        launch = module.entry.by_name[each.operands[0]] if opcodes.is_done(each) else each
        read = [memory[address[name]] for name in launch.operands]
        if computed.pop(launch.name, read) != read:
            return None
        last_reader |= {address[name]: each.name for name in launch.operands}
        address[each.name] = address[each.operands[0]] if "aliasing" in each.attribute_text else each.name
        memory[address[each.name]] = computed[each.name] = (each.name, *read)
        effects += [each.name] * ("side_effect" in each.attribute_text)
    gemms = [each for each in module.entry.instructions if "cublas$lt" in each.attribute_text]
    return computed, effects, {each.name for each in gemms if last_reader[address[each.operands[2]]] == each.name}


def solved(seed, size, **options):
    """None for the few modules whose annotations contradict each other."""
    text, costs = random_module(seed, size, scheduled=seed % 3 > 0)
    try:
        return tiny.optimize(tiny.parse_module(text), costs, **SWITCHES[seed % len(SWITCHES)], **options)
    except (InputError, NoLegalOrderError) as error:
        if "scheduling group" not in str(error):
            raise
    return None


@functools.cache
def prices(seed):
    """The time of each legal order that XLA allocates within the input's bytes."""
    result = solved(seed, 5, memory_limit="input")
    baseline = prepare(result.source, result.target)
    limits, allocator = Budget.of(baseline, result.goal).limits, baseline.plain.allocator
    found = oracle.legal_prices(result.explanations[-1].schedule.schedules[-1].problem)
    callees = result.explanations[-1].schedule.orders[:-1]
    allocations = {order: allocator.allocation([*callees, np.array(order)]) for order in found}
    return [time for order, (time, _) in found.items() if limits.excess(allocations[order]) <= 0]


@tiny.EACH_SOLVER
def test_each_solver_meets_brute_force_within_the_default_limit(solver):
    results = {seed: result for seed in range(40) if (result := solved(seed, 5, solver=solver, memory_limit="input"))}
    assert len(results) > 30
    for seed, result in results.items():
        assert result.lower_bound_us * 1000 <= min(prices(seed)) <= result.output.step_us * 1000, seed
    # The solvers are exact in live bytes. An order that fits only by how XLA packs it is left to the repacking.
    missed = [seed for seed, result in results.items() if result.output.step_us * 1000 > min(prices(seed))]
    assert len(missed) <= len(results) // 7


def test_what_is_written_computes_the_same_and_costs_what_was_reported():
    gains = 0
    for seed in range(60):
        result = solved(seed, 9, solver="cp-sat")
        if result and (expected := run(result.explanations[-1].lowered.module)):
            assert run(result.module) == expected, seed
            again = tiny.analyze(tiny.parse_module(tiny.format_module(result.module)), random_module(seed, 9)[1])
            assert {key: getattr(again, key) for key in vars(result.output)} == vars(result.output), seed
            gains += result.output.step_us < result.input.step_us
    assert gains > 25


def test_check_accepts_no_shuffle_that_computes_something_else():
    verdicts = []
    for seed in range(60):
        result = solved(seed, 5, solver="cp-sat")
        if result and (expected := run(source := result.explanations[-1].lowered.module)):
            names = tiny.names(source)
            for attempt in range(5):
                shuffled = tiny.permuted(source, " ".join(random.Random(attempt).sample(names, len(names))))
                verdicts.append((not autoreorder.check(source, shuffled), run(shuffled) == expected))
    assert set(verdicts) == {(True, True), (False, True), (False, False)}
