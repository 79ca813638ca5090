import pytest

from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.rewrites.barriers import count_barriers, lift_barriers

BARRIER = """HloModule m, is_scheduled=true
ENTRY e {
  x = f32[] parameter(0)
  a = f32[] sine(x)
  b = f32[] cosine(x)
  both = (f32[], f32[]) tuple(a, b)
  held = (f32[], f32[]) opt-barrier(both)
  second = f32[] get-tuple-element(held), index=1
  c = f32[] negate(second)
  ROOT out = (f32[], f32[]) tuple(c, a)
}
"""
COMPACT = BARRIER.replace("  second = f32[] get-tuple-element(held), index=1\n", "").replace("second", "held#1")


def lifted(text):
    return parse_module(format_module(lift_barriers(parse_module(text))))


@pytest.mark.parametrize("text", [BARRIER, COMPACT], ids=["plain", "compact"])
def test_a_reader_takes_its_array_from_before_the_barrier(text):
    entry = lifted(text).entry
    assert list(entry.by_name) == ["x", "a", "b", "c", "out"]
    assert entry.by_name["c"].operands == ("b",)


def test_a_barrier_with_a_control_edge_stays():
    module = lifted(BARRIER.replace("opt-barrier(both)", "opt-barrier(both), control-predecessors={a}"))
    assert count_barriers(module) == 1
    assert module.entry.by_name["c"].operands == ("second",)


def test_a_barrier_that_is_the_root_hands_that_on():
    text = BARRIER.replace("ROOT ", "").replace("  held", "  ROOT held")
    assert lifted(text).entry.root_name == "both"
