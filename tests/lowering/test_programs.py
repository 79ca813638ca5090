"""Loops, conditionals, and modules with no schedule."""

import pytest

import autoreorder
from autoreorder import InputError
from tests import tiny

OVERLAP = """
  x = A parameter(0)
  sent = A gather(x)
  busy = A work(x)
  ROOT use = A work(sent, busy)"""
COSTS = {"sent": 10, "busy": 10, "use": 1, "test": 1, "quick": 4}
MORE = "\nmore {\n tested = A parameter(0)\n ROOT test = pred[] work(tested)\n}"


def loop(config):
    entry = f"\n init = A parameter(0)\n ROOT loop = A while(init), condition=more, body=body{config}"
    return tiny.module(entry, f"body {{{OVERLAP}\n}}{MORE}")


@pytest.mark.parametrize(
    ("config", "trips"),
    [
        (", trips=7", 7),
        (', backend_config={"known_trip_count":{}}', 0),
        (', backend_config="{\\"known_trip_count\\":{\\"n\\":3}}"', 3),
    ],
)
def test_a_body_and_its_condition_count_once_a_trip(config, trips):
    result = tiny.optimize(loop(config), COSTS)
    assert (result.input.step_us, result.output.step_us, result.lower_bound_us) == (22 * trips, 12 * trips, 12 * trips)
    assert not result.warnings


def test_an_unknown_trip_count_is_one_with_a_warning():
    result = tiny.optimize(loop(""), COSTS)
    assert (result.input.step_us, result.output.step_us) == (22, 12)
    (warning,) = result.warnings
    assert warning.endswith("loop has no known trip count; one iteration is assumed. --trip-count loop=N sets it")


def test_a_negative_trip_count_is_an_error():
    with pytest.raises(InputError, match="loop: known_trip_count must be a whole number"):
        autoreorder.analyze(loop(', backend_config={"known_trip_count":{"n":"-1"}}'))


@pytest.mark.parametrize(
    ("selector", "branches"),
    [("s32[]", "branch_computations={fast, slow}"), ("pred[]", "true_computation=fast, false_computation=slow")],
)
def test_a_conditional_costs_its_slowest_branch(selector, branches):
    entry = f"\n a = A parameter(0)\n which = {selector} parameter(1)\n ROOT c = A conditional(which, a, a), {branches}"
    others = f"slow {{{OVERLAP}\n}}\nfast {{\n y = A parameter(0)\n ROOT quick = A work(y)\n}}"
    result = tiny.optimize(tiny.module(entry, others), COSTS)
    assert (result.input.step_us, result.output.step_us) == (21, 11)


@tiny.EACH_SOLVER
def test_a_module_with_no_schedule_gets_one_with_no_default_limit(solver):
    entry = OVERLAP.replace("ROOT use = A work(sent, busy)", "").replace("busy =", "ROOT use = A work(sent)\n busy =")
    result = tiny.optimize(tiny.module(entry, header=""), COSTS, solver=solver, memory_limit="input")
    assert (result.input.live_bytes, result.output.live_bytes) == (1000, 2000)
    assert (result.output.step_us, result.memory_limit_bytes) == (11, None)
    assert tiny.format_module(result.module).startswith("HloModule tiny, is_scheduled=true, num_partitions=2\n")
    assert any("before fusion are rough" in each and "copy insertion has not run" in each for each in result.warnings)


def test_with_no_limit_a_peak_above_the_device_is_a_warning():
    entry = "\n x = A parameter(0)\n huge = u8[90000000000] work(x)\n ROOT out = A work(huge)"
    warnings = autoreorder.optimize(tiny.module(entry, header="")).warnings
    assert any("90.00 GB of temporaries" in each and "more than the device's memory" in each for each in warnings)
