import pytest

import autoreorder
from autoreorder.rewrites.inlining import inline_calls
from tests import tiny

CALLEE = """
callee {
  given = A parameter(0)
  sent = A gather(given)
  small = A work(given)
  ROOT use = A work(sent, small)
}"""
COSTS = {"sent": 10, "small": 2, "use": 1, "busy": 8}


def caller(settings="", busy=""):
    entry = f"""
      x = A parameter(0)
      called = A call(x), to_apply=callee{settings}
      busy = A work(x){busy}
      ROOT out = (A, A) tuple(called, busy)"""
    return tiny.module(entry, CALLEE)


@tiny.EACH_SOLVER
@pytest.mark.parametrize("settings", ["", ', frontend_attributes={inlineable="true"}'], ids=["plain", "asked"])
def test_work_overlaps_across_the_boundary_of_a_call(settings, solver):
    result = tiny.optimize(caller(settings), COSTS, solver=solver)
    assert (result.input.step_us, result.output.step_us) == (21, 11)
    assert "callee" not in result.module.computations


@tiny.EACH_SOLVER
@pytest.mark.parametrize(
    "settings",
    [
        ', frontend_attributes={inlineable="false"}',
        ', frontend_attributes={inlineable="xla_late"}',
        ', backend_config={"operation_queue_id":"0"}',
    ],
    ids=["false", "xla_late", "backend_config"],
)
def test_a_call_that_stays_is_scheduled_inside(settings, solver):
    result = tiny.optimize(caller(settings), COSTS, solver=solver)
    assert result.output.step_us == 11 + 8
    assert tiny.names(result.module, "callee") == ["sent.start", "small", "sent", "use"]


def test_check_refuses_the_inlining_of_a_call_that_must_stay():
    kept = caller(', frontend_attributes={inlineable="false"}')
    assert "called is missing" in autoreorder.check(kept, inline_calls(caller()))


@tiny.EACH_SOLVER
def test_a_control_successor_follows_the_inlined_result(solver):
    source = caller(busy=", after=called")
    assert inline_calls(source).entry.by_name["busy"].control_predecessors == ("use",)
    assert tiny.best_us(source, COSTS, solver=solver) == 19


@tiny.EACH_SOLVER
def test_a_control_predecessor_precedes_every_inlined_instruction(solver):
    entry = "\n x = A parameter(0)\n busy = A work(x)\n ROOT called = A call(x), to_apply=callee, after=busy"
    result = tiny.optimize(tiny.module(entry, CALLEE), COSTS, solver=solver)
    assert result.output.step_us == 19
    for name in ("sent.start", "small", "use"):
        assert result.module.entry.by_name[name].control_predecessors == ("busy",)


def test_control_edges_pass_through_a_call_that_only_returns_its_argument():
    entry = """
      x = A parameter(0)
      busy = A work(x)
      called = A call(x), to_apply=identity, after=busy
      sent = A gather(x), after=called
      ROOT out = (A, A, A) tuple(busy, called, sent)"""
    assert tiny.best_us(tiny.module(entry, "identity {\n ROOT same = A parameter(0)\n}"), COSTS) == 18


TWICE = """
  x = A parameter(0)
  first = A call(x), to_apply=callee
  ROOT second = A call(first), to_apply=callee"""


def test_copies_get_unique_names_and_keep_their_profile_entries():
    result = tiny.optimize(tiny.module(TWICE, CALLEE), COSTS)
    assert (result.input.step_us, result.output.step_us) == (26, 22)
    assert {"sent", "small", "use", "sent.1", "small.1", "use.1"} < set(tiny.names(result.module))


def test_copies_of_a_fusion_or_a_loop_own_their_computations():
    callees = """
      fused {
        inner = A parameter(0)
        ROOT negated = A negate(inner)
      }
      body {
        state = A parameter(0)
        ROOT step = A fusion(state), kind=kLoop, calls=fused
      }
      more {
        tested = A parameter(0)
        ROOT go = pred[] constant(true)
      }
      callee {
        given = A parameter(0)
        ROOT loop = A while(given), condition=more, body=body, trips=5
      }"""
    result = tiny.optimize(tiny.module(TWICE, callees), {"step": 3})
    assert result.output.step_us == 2 * 5 * 3
    assert set(result.module.computations) == {"main", "fused", "body", "more", "fused.1", "body.1", "more.1"}


def test_calls_nest():
    outer = CALLEE + "\nouter {\n passed = A parameter(0)\n ROOT inner = A call(passed), to_apply=callee\n}"
    entry = "\n x = A parameter(0)\n called = A call(x), to_apply=outer\n ROOT busy = A work(x)"
    assert tiny.best_us(tiny.module(entry, outer), COSTS) == 11


def test_a_command_buffer_is_priced_by_its_contents():
    entry = "\n x = A parameter(0)\n ROOT graph = A call(x), to_apply=command_buffer.1"
    assert tiny.analyze(tiny.module(entry, CALLEE.replace("callee", "command_buffer.1")), COSTS).step_us == 13


def test_calls_that_multiply_without_end_are_refused():
    levels = ["f0 {\n ROOT p0 = A parameter(0)\n}"] + [
        f"f{i} {{\n p{i} = A parameter(0)\n a{i} = A call(p{i}), to_apply=f{i - 1}\n"
        f" ROOT b{i} = A call(a{i}), to_apply=f{i - 1}\n}}"
        for i in range(1, 40)
    ]
    source = tiny.module("\n x = A parameter(0)\n ROOT top = A call(x), to_apply=f39", "\n".join(levels))
    with pytest.raises(autoreorder.InputError, match="inlined, it has more instructions than the limit"):
        autoreorder.analyze(source)
