import pytest

import autoreorder
from autoreorder.rewrites.async_pairs import wrap_stream_calls
from tests import tiny


def callee(name, asked=""):
    return f"\n{name} {{\n {name}.x = A parameter(0)\n ROOT {name}.kernel = A work({name}.x){asked}\n}}"


def on_stream(stream, more=""):
    return f', frontend_attributes={{_xla_stream_annotation="{stream}"{more}}}'


def two_calls(first, second):
    entry = f"""
      x = A parameter(0)
      a = A call(x), to_apply=f{on_stream(first)}
      b = A call(x), to_apply=g{on_stream(second)}
      busy = A work(x)
      ROOT out = (A, A, A) tuple(a, b, busy)"""
    return tiny.module(entry, callee("f") + callee("g"))


COSTS = {"f.kernel": 10, "g.kernel": 10, "busy": 10}


@tiny.EACH_SOLVER
@pytest.mark.parametrize(("streams", "best_us"), [((1, 2), 10), ((0, 1), 10), ((1, 1), 20)])
def test_each_stream_is_a_resource_of_its_own(streams, best_us, solver):
    result = tiny.optimize(two_calls(*streams), COSTS, solver=solver)
    assert (result.input.step_us, result.output.step_us) == (30, best_us)


@pytest.mark.parametrize(("stream", "best_us"), [("1", 10), ("collective", 20)])
def test_the_stream_named_collective_is_the_network(stream, best_us):
    entry = f"""
      x = A parameter(0)
      a = A call(x), to_apply=f{on_stream(stream)}
      sent = A gather(x)
      busy = A work(x)
      ROOT out = (A, A, A) tuple(a, sent, busy)"""
    assert tiny.best_us(tiny.module(entry, callee("f")), COSTS | {"sent": 10}) == best_us


def grouped():
    """What `set_xla_metadata(_scheduling_group_id=1)` around `compute_on("gpu_stream:1")` gives."""
    asked = on_stream(1, ',_scheduling_group_id="1",inlineable="false",mine="kept"')
    entry = f"""
      x = A parameter(0)
      a = A call(x), to_apply=f{asked}
      stranger = A work(x)
      sent = A gather(x), group=1
      ROOT out = (A, A, A) tuple(a, stranger, sent)"""
    return tiny.module(entry, callee("f", asked), header="")


def test_start_and_done_get_every_attribute_and_the_inside_loses_stream_and_group():
    wrapped = wrap_stream_calls(grouped())
    start, done = wrapped.entry.by_name["a.start"], wrapped.entry.by_name["a"]
    others = {"inlineable": "false", "mine": "kept"}
    assert (start.opcode, done.opcode) == ("async-start", "async-done")
    assert start.frontend_attributes == done.frontend_attributes == grouped().entry.by_name["a"].frontend_attributes
    assert wrapped.callees(start)[0].root.frontend_attributes == others
    assert wrapped.computations["f"].root.frontend_attributes == others


@tiny.EACH_SOLVER
def test_a_stream_call_overlaps_with_the_collective_of_its_group(solver):
    costs = COSTS | {"sent": 10, "stranger": 5}
    assert tiny.best_us(grouped(), costs, solver=solver) == 15
    assert tiny.best_us(grouped(), costs, solver=solver, ignore_groups=True) == 10


def test_a_stream_call_may_be_timed_as_a_whole():
    entry = "\n x = A parameter(0)\n ROOT a = A call(x), to_apply=f"
    assert tiny.analyze(tiny.module(entry + on_stream(1), callee("f")), COSTS | {"a": 3}).step_us == 3
    stated = tiny.module(entry + on_stream(1, ',latency_metadata="4000"'), callee("f"))
    assert autoreorder.analyze(stated).step_us == 4


def test_check_refuses_a_call_that_was_moved_to_another_stream():
    moved = tiny.optimize(two_calls(1, 2), COSTS).module
    assert autoreorder.check(two_calls(1, 1), moved) == ["b was moved to another stream"]
