"""An update behind a conditional takes all gradients at once, unless its branch loads some of them."""

import pytest

import autoreorder
from autoreorder.rewrites.branches import find_operands, offload_operands
from autoreorder.rewrites.editing import Editor
from tests import tiny

BRANCHES = """
update {
  given = (G, G, G) parameter(0)
  g0 = G get-tuple-element(given), index=0
  g1 = G get-tuple-element(given), index=1
  g2 = G get-tuple-element(given), index=2
  step0 = A work(g0)
  step1 = A work(g1, step0)
  ROOT step2 = A work(g2, step1)
}
skip {
  kept = (G) parameter(0)
  k0 = G get-tuple-element(kept), index=0
  ROOT same = A work(k0)
}"""
ENTRY = """
  x = A parameter(0)
  finite = pred[] parameter(1)
  a = G work(x)
  b = G work(x), after=a
  c = G work(x), after=b
  all = (G, G, G) tuple(a, b, c)
  one = (G) tuple(a)
  new = A conditional(finite, all, one), true_computation=update, false_computation=skip
  ROOT out = A work(new)"""
GRADIENT_BYTES = 4_000_000
COSTS = dict.fromkeys(("a", "b", "c", "step0", "step1", "step2"), 1000)


def step(old="", new=""):
    text = tiny.text(ENTRY, BRANCHES).replace(old, new).replace("G", "f32[1000000]{0}")
    return tiny.parse_module(text, "tiny.hlo")


def test_two_of_three_gradients_go_so_that_two_are_alive_at_once():
    result = tiny.optimize(step(), COSTS, rewrite="offload", memory_limit=2 * GRADIENT_BYTES + 20_000)
    assert result.input.temporary_bytes > 3 * GRADIENT_BYTES
    assert result.output.host_bytes // GRADIENT_BYTES == 2


def test_each_branch_that_reads_it_loads_it():
    moved = offload_operands(step(), find_operands(step()).candidates[:1])
    assert tiny.names(moved, "skip") == ["a.load-start.1", "a.load-done.1", "same"]
    assert tiny.names(moved, "update")[:3] == ["a.load-start", "a.load-done", "step0"]
    assert autoreorder.check(step(), moved) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("(new)", "(new, c)"), "needed after the conditional"),
        (("(g2, step1)", "(given, step1)"), "a branch hands it on"),
    ],
)
def test_what_cannot_go_stays_with_its_reason(change, reason):
    assert reason in {each.instruction: each.reason for each in find_operands(step(*change)).refusals}["c"]


@pytest.mark.parametrize(("sequence", "user", "operand"), [("update", "step0", "g0"), ("main", "a.store-start", "x")])
def test_the_verifier_catches_a_lost_load_and_a_wrong_store(sequence, user, operand):
    editor = Editor(offload_operands(step(), find_operands(step()).candidates))
    editor[sequence].set_operand(user, 0, operand)
    assert autoreorder.check(step(), editor.finish())
