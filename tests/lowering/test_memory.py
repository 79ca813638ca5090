"""What counts as live bytes, and the limit on what XLA allocates. An array is 1,000 bytes."""

import pytest

import autoreorder
from autoreorder import NoLegalOrderError
from tests import tiny

ALIASED = "output_to_operand_aliasing={{}: (0, {})}"


def peak(*lines, others=""):
    entry = "\n".join(["", "x = A parameter(0)", *lines])
    return autoreorder.analyze(tiny.module(entry, others)).live_bytes


def test_arguments_constants_and_results_do_not_count():
    assert peak("one = s32[] constant(1)", "a = A work(x, one)", "b = A work(a)", "ROOT out = (A, A) tuple(a, b)") == 0


def test_an_operand_and_a_result_are_alive_together():
    assert peak("a = A work(x)", "b = A work(a)", "c = A work(b)", "ROOT out = A work(c)") == 2000


def test_an_update_in_place_takes_no_more():
    assert peak("a = A work(x)", f"b = A work(a), {ALIASED}", "ROOT out = A work(b)") == 1000


def test_a_view_takes_nothing_and_keeps_its_array_alive():
    assert peak("a = A work(x)", "view = A bitcast(a)", "b = A work(x)", "ROOT out = A work(view, b)") == 2000


def test_the_elements_of_a_tuple_die_one_by_one():
    first = "first = A get-tuple-element(pair), index=0"
    assert peak("pair = (A, A) work(x)", first, "b = A work(first)", "ROOT out = A work(b)") == 2000


def test_host_memory_does_not_count():
    assert peak("a = u16[20,25]{1,0:S(5)} work(x)", "ROOT out = A work(a)") == 0


def test_a_transfer_holds_its_operand_and_its_result_from_start_to_done():
    lines = "a = A work(x)", "start = (A, A) begin(a)", "b = A work(x)", "done = A finish(start)"
    assert peak(*lines, "ROOT out = A work(done)") == 3000


INSIDE = "inside {\n given = A parameter(0)\n t = A negate(given)\n ROOT r = A negate(t)\n}"
MORE = "\nmore {\n tested = A parameter(0)\n ROOT go = pred[] constant(true)\n}"


@pytest.mark.parametrize(
    ("caller", "arrays"),
    [
        ("fusion(a), kind=kLoop, calls=inside", 2),
        ('call(a), to_apply=inside, frontend_attributes={inlineable="false"}', 3),
        ("while(a), condition=more, body=inside, trips=9", 2),
    ],
    ids=["a fusion's inside takes nothing", "a callee's adds", "a loop works in its operand"],
)
def test_callers(caller, arrays):
    assert peak("a = A work(x)", f"b = A {caller}", "ROOT out = A work(b)", others=INSIDE + MORE) == 1000 * arrays


# Hiding `sent` behind `big` needs both their arrays at once.
TRADE = """
  x = A parameter(0)
  sent = A gather(x)
  use = u8[] work(sent)
  big = A work(x)
  ROOT out = (u8[]) tuple(use)"""
COSTS = {"sent": 10, "use": 1, "big": 10}


@tiny.EACH_SOLVER
@pytest.mark.parametrize(("limit", "best"), [("input", (21, 1000)), (2535, (21, 1000)), (2536, (11, 2536))])
def test_the_limit_is_hard(limit, best, solver):
    """Overlap takes two arrays, of which the first is padded to 1,024 bytes, and the start's two tables of 256."""
    output = tiny.optimize(tiny.module(TRADE), COSTS, solver=solver, memory_limit=limit).output
    assert (output.step_us, output.temporary_bytes) == best


def test_an_impossible_limit_says_what_is_needed():
    with pytest.raises(
        NoLegalOrderError, match=r"provably impossible: every order needs at least 1\.00 kB.* in the way.*: \w+ \(u16"
    ):
        tiny.optimize(tiny.module(TRADE), COSTS, memory_limit=999)


@tiny.EACH_SOLVER
@pytest.mark.parametrize(("limit", "best_us"), [(3500, 1 + 3 * 21 + 1), (4200, 1 + 3 * 11 + 1)])
def test_a_loop_body_has_the_memory_that_its_caller_leaves(limit, best_us, solver):
    body = TRADE.replace("x = A parameter(0)", "x = u8[] parameter(0)").replace("big = A work(x)", "big = A work()")
    body = body.replace("ROOT out = (u8[]) tuple(use)", "").replace("use =", "ROOT use =")
    entry = """
      init = u8[] parameter(0)
      held = A work(init)
      loop = u8[] while(init), condition=more, body=body, trips=3
      ROOT out = u8[] work(held, loop)"""
    source = tiny.module(entry, f"body {{{body}}}" + MORE.replace("A param", "u8[] param"))
    assert tiny.best_us(source, COSTS | {"held": 1, "out": 1}, solver=solver, memory_limit=limit) == best_us


# In the input the carried array is empty from `small` to `sent`, and XLA puts `big` there.
CARRYING = """
body {
  old = A parameter(0)
  small = u8[] work(old)
  big = A work(small)
  ROOT sent = A collective-broadcast(small), channel_id=1, replica_groups={{0,1}}
}"""


def test_by_default_a_carried_array_is_not_filled_while_a_temporary_could_live_in_it():
    """Starting `sent` before `big` adds no temporary, but XLA would need one more array."""
    entry = "\n x = A parameter(0)\n init = A work(x)\n ROOT loop = A while(init), condition=more, body=body, trips=2"
    source, costs = tiny.module(entry, CARRYING + MORE), {"init": 1, "small": 1, "big": 10, "sent": 10}
    within, free = (tiny.optimize(source, costs, memory_limit=x, jax_version="0.12.1").output for x in ("input", None))
    assert (within.step_us, free.step_us) == (1 + 2 * 21, 1 + 2 * 11)
    assert within.live_bytes == free.live_bytes == 1001
    assert within.temporary_bytes < 1000 < free.temporary_bytes
