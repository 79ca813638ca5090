"""Which collectives may share time, and the caution switches."""

import pytest

import autoreorder
from autoreorder.hlo import opcodes
from tests import tiny

SYNC = 'backend_config={"collective_backend_config":{"is_sync":true}}'
ONE = """
  x = A parameter(0)
  sent = A gather(x)
  busy = A work(x)
  ROOT out = (A, A) tuple(sent, busy)"""
PAIR = ONE.replace("sent = A gather(x)", "start = (A, A) begin(x){}\n sent = A finish(start)")
COSTS = {"sent": 10, "start": 10, "busy": 10}


@tiny.EACH_SOLVER
def test_a_synchronous_collective_is_split_and_the_done_keeps_its_name(solver):
    result = tiny.optimize(tiny.module(ONE), COSTS, solver=solver)
    assert (result.input.step_us, result.output.step_us, result.output.exposed_us) == (20, 10, 0)
    assert tiny.names(result.module) == ["sent.start", "busy", "sent"]


@tiny.EACH_SOLVER
def test_is_sync_is_cleared_where_that_pays(solver):
    result = tiny.optimize(tiny.module(PAIR.format(f", {SYNC}")), COSTS, solver=solver)
    assert result.output.step_us == 10
    assert not opcodes.is_marked_sync(result.module.entry.by_name["start"])


def test_a_collective_with_nothing_to_hide_behind_stays_as_it_is():
    text = tiny.text(ONE.replace("work(x)", "work(sent)"))
    assert tiny.format_module(tiny.optimize(tiny.parse_module(text), COSTS).module) == text


def test_a_window_with_no_work_may_not_share_time():
    source = tiny.module("""
        x = A parameter(0)
        a = (A, A) begin(x)
        a.done = A finish(a)
        b = (A, A) begin(x)
        busy = A work(x)
        b.done = A finish(b)
        ROOT out = (A, A, A) tuple(a.done, b.done, busy)""")
    assert tiny.faults(source, "a b busy a.done b.done") == []
    assert tiny.faults(source, "a b a.done busy b.done") == [
        "a shares time with another collective, and one of them is synchronous"
    ]


INSIDE = "inside {\n given = A parameter(0)\n ROOT inner = A gather(given)\n}"
HOLDERS = {
    "loop": "A while(y), condition=more, body=inside, trips=1",
    "call": 'A call(y), to_apply=inside, frontend_attributes={inlineable="false"}',
    "stream call": 'A call(y), to_apply=inside, frontend_attributes={_xla_stream_annotation="1"}',
    "fusion": "A fusion(y), kind=kCustom, calls=inside",
}


@tiny.EACH_SOLVER
@pytest.mark.parametrize("kind", HOLDERS)
def test_no_collective_spans_an_instruction_that_has_one_inside(kind, solver):
    """Only `busy` can hide, so 10 + 10. With both collectives at once it would be 11."""
    source = tiny.module(
        f"""
        x = A parameter(0)
        y = A parameter(1)
        start = (A, A) begin(x)
        busy = A work(x)
        done = A finish(start)
        holder = {HOLDERS[kind]}
        ROOT out = (A, A, A) tuple(done, holder, busy)""",
        INSIDE + "\nmore {\n state = A parameter(0)\n ROOT go = pred[] constant(true)\n}",
    )
    assert tiny.best_us(source, {"start": 10, "busy": 1, "inner": 10, "holder": 10}, solver=solver) == 20
    fault = tiny.faults(source, "start busy holder done")[0]
    assert "holder" in fault
    assert "collective" in fault


# `b` is ready at once, but in the input it comes after `a`, which waits for `slow`.
LATE_FIRST = """
  x = A parameter(0)
  slow = A work(x)
  a = A gather(slow)
  b = A gather(x)
  ROOT out = (A, A) tuple(a, b)"""


@tiny.EACH_SOLVER
def test_keep_collective_order(solver):
    source, costs = tiny.module(LATE_FIRST), {"slow": 10, "a": 10, "b": 10}
    assert tiny.best_us(source, costs, solver=solver) == 20
    assert tiny.best_us(source, costs, solver=solver, keep_collective_order=True) == 30
    assert tiny.faults(source, "b slow a") == []
    assert tiny.faults(source, "b slow a", keep_collective_order=True) == [
        "a must precede b: the kept order of collectives"
    ]


THREE = """
  x = A parameter(0)
  a = A gather(x)
  b = A gather(x)
  c = A gather(x)
  busy = A work(x)
  ROOT out = (A, A, A, A) tuple(a, b, c, busy)"""
THREE_COSTS = {"a": 10, "b": 10, "c": 10, "busy": 30}


@tiny.EACH_SOLVER
@pytest.mark.parametrize(("cap", "best_us"), [(1, 50), (2, 40), (3, 30), (10**30, 30)])
def test_max_in_flight_is_how_many_can_hide_behind_one_kernel(solver, cap, best_us):
    assert tiny.best_us(tiny.module(THREE), THREE_COSTS, solver=solver, max_in_flight=cap) == best_us


@tiny.EACH_SOLVER
def test_max_in_flight_pulls_up_what_a_done_has_to_follow(solver):
    source = tiny.module("""
      x = A parameter(0)
      start = (A, A) begin(x)
      sent = A gather(x)
      busy = A work(x)
      done = A finish(start), after=busy
      ROOT out = (A, A) tuple(sent, done)""")
    costs = {"start": 10, "sent": 10, "busy": 30}
    assert tiny.best_us(source, costs, solver=solver, max_in_flight=1) == 40


def test_check_names_the_collective_that_is_one_too_many():
    source = tiny.module(THREE)
    best = tiny.optimize(source, THREE_COSTS).module
    third = tiny.names(best)[2].removesuffix(".start")
    assert autoreorder.check(source, best, max_in_flight=2) == [f"{third} starts with 2 collectives in flight already"]


@tiny.EACH_SOLVER
@pytest.mark.parametrize(
    ("entry", "kind", "name"),
    [(ONE, "all-to-all", "sent"), (PAIR.format(""), "collective-permute", "start")],
    ids=["bare", "pair"],
)
def test_force_sync(entry, kind, name, solver):
    source = tiny.module(entry)
    assert tiny.best_us(source, COSTS, solver=solver, force_sync=[kind]) == 20
    overlapped = tiny.optimize(source, COSTS, solver=solver, force_sync=["all-reduce"])
    assert overlapped.output.step_us == 10
    assert autoreorder.check(source, overlapped.module, force_sync=[kind]) == [f"{name} must be synchronous"]


def test_force_sync_undoes_the_overlap_of_the_input_and_says_so():
    source = tiny.permuted(tiny.module(PAIR.format("")), "start busy sent")
    result = tiny.optimize(source, COSTS, force_sync=["collective-permute"])
    assert (result.input.step_us, result.output.step_us) == (10, 20)
    assert opcodes.is_marked_sync(result.module.entry.by_name["start"])
    assert any("slower than the input" in warning for warning in result.warnings)
