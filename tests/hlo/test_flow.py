from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.text_reader import parse_module

ENTRY = parse_module(
    """HloModule m, is_scheduled=true
ENTRY main {
  p = f32[4] parameter(0)
  two = (f32[4], f32[4]) custom-call(p, p), custom_call_target="work"
  second = f32[4] get-tuple-element(two), index=1
  square = f32[2,2] bitcast(second)
  start = (f32[2,2], f32[2,2], u32[]) copy-start(square)
  both = (f32[4], f32[2,2]) tuple(p, square)
  use = f32[4] custom-call(both, second), custom_call_target="work"
  ROOT done = f32[2,2] copy-done(start)
}""",
    "m.hlo",
).entry


def test_users_are_listed_once_and_in_order():
    flow = flow_of(ENTRY)
    assert flow is flow_of(ENTRY)
    assert flow.users == [[1, 5], [2], [3, 6], [4, 5], [7], [6], [], []]
    assert [each.name for each in flow.users_of("second")] == ["square", "use"]
    assert (flow.done[4], flow.start[7], flow.done[6], flow.start[6]) == (7, 4, 6, 6)


def test_readers_are_seen_through_views():
    values = flow_of(ENTRY).values
    assert (values.find("two", (1,)), values.find("two"), values.find("square")) == (2, None, None)
    assert (values.maker[2], values.path[2], values.readers[2], values.readers[1]) == (1, (1,), [4, 6], [])
    assert (values.held[5], values.held_by(5), values.reads[6], values.reads[5]) == ((0, 2), [0, 2], (0, 2), ())


def test_results_and_elements_of_an_opaque_tuple_are_bound():
    flow = flow_of(ENTRY)
    assert {flow.instructions[flow.values.maker[value]].name for value in flow.bound} == {"start", "done"}
