"""Orders that are topological and faster, and would compute other numbers.

Most cases are one race. `read` takes 10, `write` 1, and the collective `sent` of what was written 10. Where the two
touch different arrays, `read` hides behind the collective and the step takes 11. Where they clash it takes 21.
"""

import pytest

from tests import tiny

RACE = {"read": 10, "write": 1, "sent": 10}
ALIASED = "output_to_operand_aliasing={{}: (0, {})}"
UPDATER = """
updater {
  old = A parameter(0)
  patch = u16[1,1] constant({{7}})
  zero = s32[] constant(0)
  ROOT new = A dynamic-update-slice(old, patch, zero, zero)
}"""
SUM = """
sum {
  left = u16[] parameter(0)
  right = u16[] parameter(1)
  ROOT total = u16[] add(left, right)
}"""
CALLEE = f"""
callee {{
  given = A parameter(0)
  ROOT inner = A work(given), {ALIASED}
}}"""
WRITERS = {
    "dynamic-update-slice": ("write = A dynamic-update-slice(x, u, z, z)", ""),
    "through a bitcast": ("view = A bitcast(x)\n write = A dynamic-update-slice(view, u, z, z)", ""),
    "through a tuple": (
        f"t = (A, A) tuple(u, x)\n view = A get-tuple-element(t), index=1\n write = A work(view), {ALIASED}",
        "",
    ),
    "scatter": (
        "write = A scatter(x, z, u), update_window_dims={0,1}, inserted_window_dims={}, "
        "scatter_dims_to_operand_dims={0}, index_vector_dim=0, to_apply=sum",
        SUM,
    ),
    "fusion with no annotation": ("write = A fusion(x), kind=kLoop, calls=updater", UPDATER),
    "fusion with two results": (
        "write = (A, A) fusion(u, x), kind=kLoop, calls=both",
        UPDATER.replace("updater", "both")
        .replace("old = A parameter(0)", "other = A parameter(0)\n old = A parameter(1)")
        .replace("ROOT ", "")
        .replace("\n}", "\n view = A bitcast(new)\n neg = A negate(other)\n ROOT pair = (A, A) tuple(neg, view)\n}"),
    ),
    "aliasing custom call": (f"write = A work(x), {ALIASED}", ""),
    "call": ('write = A call(x), to_apply=callee, frontend_attributes={inlineable="false"}', CALLEE),
    "conditional": (
        "write = A conditional(z, u, x), branch_computations={other, callee}",
        CALLEE + "\nother {\n unused = A parameter(0)\n ROOT fresh = A work(unused)\n}",
    ),
    "loop": (
        "write = A while(x), condition=more, body=callee, trips=1",
        CALLEE + "\nmore {\n state = A parameter(0)\n ROOT go = pred[] constant(true)\n}",
    ),
}


def race(writer, others="", read="x", header=", is_scheduled=true"):
    shape = "(A, A)" if "write = (A, A)" in writer else "A"
    body = f"""
      x = A parameter(0)
      y = A parameter(1)
      u = A parameter(2)
      z = s32[] parameter(3)
      read = A work({read})
      {writer}
      {"part = A get-tuple-element(write), index=1" if shape != "A" else "part = A bitcast(write)"}
      sent = A gather(part)
      ROOT out = (A, A, A) tuple(read, sent, part)"""
    return tiny.module(body, others, header)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_write_in_place_waits_for_the_readers_of_the_old_value(kind):
    costs = RACE | {"inner": 1, "fresh": 1}
    clashing, apart = race(*WRITERS[kind]), race(*WRITERS[kind], read="y")
    assert (tiny.best_us(clashing, costs), tiny.best_us(apart, costs)) == (21, 11)
    assert tiny.faults(clashing, "write read sent") == ["read must precede write: a buffer hazard"]
    assert tiny.faults(apart, "write read sent") == []


def test_a_fusion_that_computes_on_its_update_is_not_in_place():
    body = UPDATER.replace("ROOT new", "new").replace("\n}", "\n ROOT neg = A negate(new)\n}")
    assert tiny.best_us(race("write = A fusion(x), kind=kLoop, calls=updater", body), RACE) == 11


def test_whatever_makes_a_donated_result_overwrites_the_argument():
    header = ", is_scheduled=true, input_output_alias={ {2}: (0, {}, may-alias) }"
    donating = race("write = A work(y)", header=header)
    assert (tiny.best_us(donating, RACE), tiny.best_us(race("write = A work(y)"), RACE)) == (21, 11)
    assert tiny.faults(donating, "write read sent") == ["read must precede write: a buffer hazard"]


@pytest.mark.parametrize(("read", "best_us"), [("x", 20), ("y", 10)])
def test_an_all_reduce_start_overwrites_its_operand(read, best_us):
    source = tiny.module(
        f"""
        x = A parameter(0)
        y = A parameter(1)
        read = A work({read})
        start = A all-reduce-start(x), replica_groups={{}}, to_apply=sum
        done = A all-reduce-done(start)
        ROOT out = (A, A) tuple(read, done)""",
        SUM,
    )
    assert tiny.best_us(source, {"read": 10, "start": 10}) == best_us
    assert tiny.faults(source, "start read done") == ["read must precede start: a buffer hazard"] * (read == "x")


IN_FLIGHT = {
    "collective": ("start = (A, A) begin(x)\n done = A finish(start)", ""),
    "copy": ("start = (A, A, u32[]) copy-start(x)\n done = A copy-done(start)", ""),
    "async call": (
        "start = ((A), A) async-start(x), calls=side\n done = A async-done(start)",
        "side {\n given = A parameter(0)\n ROOT inner = A work(given)\n}",
    ),
    "send": (
        "ready = token[] after-all()\n start = (A, u32[], token[]) send(x, ready), channel_id=1, "
        "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}\n"
        "done = token[] send-done(start), channel_id=1",
        "",
    ),
}


@pytest.mark.parametrize("kind", IN_FLIGHT)
@pytest.mark.parametrize(("written", "best_us"), [("x", 20), ("y", 10)])
def test_an_async_operation_reads_its_operand_until_its_done(kind, written, best_us):
    pair, others = IN_FLIGHT[kind]
    lines = f"\n x = A parameter(0)\n y = A parameter(1)\n {pair}\n ROOT write = A work({written}), {ALIASED}"
    source = tiny.module(lines, others)
    assert tiny.best_us(source, {"start": 10, "write": 10}) == best_us
    assert tiny.faults(source, "start write done") == ["done must precede write: a buffer hazard"] * (written == "x")


def test_a_collective_that_is_split_reads_its_operand_until_its_done():
    source = tiny.module(f"""
        x = A parameter(0)
        sent = A gather(x)
        write = A work(x), {ALIASED}
        ROOT out = (A, A) tuple(sent, write)""")
    assert tiny.best_us(source, {"sent": 10, "write": 10}) == 20


BODY = """
body {{
  state = (A, A, A, A) parameter(0)
  x = A get-tuple-element(state), index=0
  y = A get-tuple-element(state), index=1
  read = A work({read})
  write = A work(y)
  sent = A gather(write)
  ROOT next = (A, A, A, A) tuple(write, y, read, sent)
}}
more {{
  tested = (A, A, A, A) parameter(0)
  ROOT go = pred[] constant(true)
}}"""
LOOP = "\n init = (A, A, A, A) parameter(0)\n ROOT loop = (A, A, A, A) while(init), condition=more, body=body, trips=3"


@pytest.mark.parametrize(("read", "best_us"), [("x", 3 * 21), ("y", 3 * 11)])
def test_whatever_makes_a_carried_value_overwrites_the_old_one(read, best_us):
    assert tiny.best_us(tiny.module(LOOP, BODY.format(read=read)), RACE) == best_us


def test_a_carried_value_is_guarded_although_a_bare_all_reduce_hands_it_to_another_place():
    body = BODY.format(read="x").replace(
        "write = A work(y)", "moved = A all-reduce(x), to_apply=sum\n write = A work()"
    )
    source = tiny.module(LOOP, SUM + body.replace("tuple(write, y,", "tuple(write, moved,"))
    order = tiny.names(tiny.optimize(source, RACE | {"moved": 1}).module, "body")
    assert order.index("read") < order.index("write")


RACING_CALLEE = f"""
callee {{
  pair = (A, A) parameter(0)
  x = A get-tuple-element(pair), index=0
  y = A get-tuple-element(pair), index=1
  read = A work(x)
  write = A work(y){{}}
  sent = A gather(write)
  ROOT result = (A, A, A) tuple(write, read, sent)
}}""".replace("{}", "WRITES")  # noqa: F541
CALLERS = {
    "call": 'call(given), to_apply=callee, frontend_attributes={inlineable="false"}',
    "conditional": "conditional(z, given), branch_computations={callee}",
}


def calling(caller, given, writes="", header=""):
    entry = f"""
      a = A parameter(0)
      b = A parameter(1)
      z = s32[] parameter(2)
      given = (A, A) tuple({given})
      ROOT caller = (A, A, A) {CALLERS[caller]}"""
    return tiny.module(entry, RACING_CALLEE.replace("WRITES", writes), ", is_scheduled=true" + header)


@pytest.mark.parametrize("caller", CALLERS)
def test_donation_reaches_into_a_callee(caller):
    donating = calling(caller, "a, b", header=", input_output_alias={ {0}: (0, {}, may-alias) }")
    assert (tiny.best_us(donating, RACE), tiny.best_us(calling(caller, "a, b"), RACE)) == (21, 11)


@pytest.mark.parametrize("caller", CALLERS)
def test_an_array_that_is_passed_twice_is_one_array_in_the_callee(caller):
    twice, apart = (calling(caller, given, f", {ALIASED}") for given in ("a, a", "a, b"))
    assert (tiny.best_us(twice, RACE), tiny.best_us(apart, RACE)) == (21, 11)


def addition(name, beta):
    config = f'backend_config={{"gemm_backend_config":{{"beta":{beta}}}}}'
    return f'{name} = A custom-call(y, y, x), custom_call_target="__cublas$lt$matmul", {config}'


@pytest.mark.parametrize(("beta", "best_us"), [("1", 21), ("0.5", 21), ("1e-05", 21), ("0", 11), ("0.0", 11)])
def test_a_gemm_that_was_the_last_to_read_its_addend_stays_so(beta, best_us):
    source = race(addition("write", beta))
    assert tiny.best_us(source, RACE) == best_us
    assert ["the GEMM rounding rule" in each for each in tiny.faults(source, "write read")] == [True] * (best_us == 21)


def test_a_gemm_that_was_not_the_last_to_read_its_addend_does_not_become_so():
    source = tiny.module(f"""
        x = A parameter(0)
        y = A parameter(1)
        {addition("read", 1)}
        other = A work(x)
        write = A work(x)
        sent = A gather(write)
        ROOT out = (A, A, A) tuple(read, other, sent)""")
    assert tiny.faults(source, "write other read") == [
        "read must be the last to touch its addend exactly if it was: the GEMM rounding rule"
    ]
    assert tiny.faults(source, "write read other") == []
    assert tiny.names(tiny.optimize(source, RACE | {"other": 1}).module)[0] == "read"


EFFECT = "custom_call_has_side_effect=true"


@pytest.mark.parametrize(
    ("effect", "others"),
    [
        (f"A work(u), {EFFECT}", ""),
        ("A rng(u, u), distribution=rng_uniform", ""),
        (WRITERS["call"][0].removeprefix("write = ").replace("(x)", "(u)"), CALLEE.replace(ALIASED, EFFECT)),
    ],
    ids=["custom call", "rng", "in a callee"],
)
def test_side_effects_keep_their_order(effect, others):
    def module(first):
        return tiny.module(
            f"""
            x = A parameter(0)
            u = A parameter(1)
            read = A work(x){first}
            write = {effect}
            sent = A gather(write)
            ROOT out = (A, A) tuple(read, sent)""",
            others,
        )

    costs = RACE | {"inner": 1}
    assert (tiny.best_us(module(f", {EFFECT}"), costs), tiny.best_us(module(""), costs)) == (21, 11)
    assert tiny.faults(module(f", {EFFECT}"), "write read") == ["read must precede write: the order of side effects"]


def test_a_control_edge_holds():
    source = race("write = A work(y), after=read")
    assert tiny.best_us(source, RACE) == 21
    assert tiny.faults(source, "write read") == ["read must precede write: a control edge"]
