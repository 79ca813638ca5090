"""Each rewrite is proved, and each fault planted in one is caught."""

import pytest

import autoreorder
from autoreorder.compiler import search
from autoreorder.compiler.situation import Situation
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.text_reader import parse_module
from autoreorder.options import Options
from autoreorder.rewrites.candidates import OFFLOAD
from tests import tiny
from tests.lowering.test_hazards import SUM, addition
from tests.rewrites import test_same_bits as same_bits
from tests.rewrites import test_splitting as splitting
from tests.rewrites.programs import hook_bytes
from tests.rewrites.scans import scans

WITH_SUMS = {"rewrite": "split-sums"}
HOST = "u16[20,25]{1,0:S(5)}"


@pytest.mark.parametrize(("name", "kind"), same_bits.REWRITTEN)
def test_what_gives_the_same_bits_on_the_cpu_is_proved(name, kind):
    source = same_bits.given(name)
    found = autoreorder.check(source, same_bits.rewritten(source, kind), **WITH_SUMS)
    # Every array is offloaded there, a GEMM's addend too. A search leaves those alone, and a CPU cannot show why.
    assert [each.endswith("the GEMM rounding rule") for each in found] == [True] * (kind == OFFLOAD)


@pytest.mark.parametrize("fault", same_bits.FAULTS)
def test_what_changes_the_bits_on_the_cpu_is_caught(fault):
    name, kind, _ = same_bits.FAULTS[fault]
    source = same_bits.given(name)
    assert autoreorder.check(source, same_bits.plant(fault, same_bits.rewritten(source, kind)), **WITH_SUMS)


def faults(before, after, *changes, others="", **options):
    for old, new in changes:
        assert old in after
        after = after.replace(old, new)
    return autoreorder.check(tiny.module(before, others), tiny.module(after, others), **options)


KEPT = """
  x = A parameter(0)
  made = A negate(x)
  early = A work(made)
  ROOT late = A work(made, early)"""
OFFLOADED = f"""
  x = A parameter(0)
  made = A negate(x)
  store = ({HOST}, A, u32[]) copy-start(made)
  early = A work(made)
  stored = {HOST} copy-done(store)
  load = (A, {HOST}, u32[]) copy-start(stored)
  loaded = A copy-done(load)
  ROOT late = A work(loaded, early)"""
IN_PLACE = ("early = A work(made)", "early = A work(made), output_to_operand_aliasing={{}: (0, {})}")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (("loaded", "fetched"), None),
        (("copy-start(made)", "copy-start(x)"), "the operands of late were changed"),
        (("work(loaded,", "work(stored,"), "late would run as a kernel on host memory: only a copy may touch it"),
        (("load = (A,", "load = (u16[20,25]{0,1},"), "load is new"),
        (
            (f"stored = {HOST}", "stored = A"),
            "load takes an array to be in host memory that is on the device, or the reverse",
        ),
    ],
    ids=["none", "another array", "never loaded", "another layout", "another memory space"],
)
def test_an_offload(change, fault):
    assert faults(KEPT, OFFLOADED, change) == [fault] * bool(fault)


def test_an_array_is_not_overwritten_while_it_is_stored():
    before = KEPT.replace("early = A work(made)", "spare = A copy(made)\n" + IN_PLACE[1]).replace(
        "(made, e", "(spare, e"
    )
    assert faults(before, OFFLOADED, IN_PLACE) == ["stored must precede early: a buffer hazard"]


@pytest.mark.parametrize(
    ("dropped", "fault"),
    [
        (
            "late = A work(x), output_to_operand_aliasing={{}: (0, {})}\n ROOT out = A work(late)",
            "late overwrites an argument that is not donated",
        ),
        ("ROOT late = A bitcast(x)", "result 0 of main needs a copy, to have a buffer of its own"),
    ],
)
def test_a_copy_that_protects_an_argument_must_stay(dropped, fault):
    after = f"\n x = A parameter(0)\n {dropped}"
    assert faults(after.replace("(x)", "(own)").replace("(0)\n", "(0)\n own = A copy(x)\n"), after) == [fault]


def test_a_copy_that_keeps_a_kernel_off_its_own_operand_must_stay():
    body = "body {\n old = A parameter(0)\n new = A work(old)\n ROOT next = A copy(new)\n}\n"
    body += "more {\n state = A parameter(0)\n ROOT go = pred[] constant(true)\n}"
    entry = "\n x = A parameter(0)\n own = A copy(x)\n ROOT loop = A while(own), condition=more, body=body, trips=2"
    assert autoreorder.check(tiny.module(entry, body), tiny.module(entry, body.replace("copy(", "bitcast("))) == [
        "new writes its result over an operand that it still reads: a buffer hazard"
    ]


REPEATED = "again repeats work that has side effects, or may give other bits a second time"
SCATTER = (
    "scatter(own, x, x), update_window_dims={}, inserted_window_dims={}, scatter_dims_to_operand_dims={}, "
    "index_vector_dim=0, to_apply=sum"
)
FUSED = "\n".join(
    f"{name} {{\n p.{name} = A parameter(0)\n {lines}\n}}"
    for name, lines in {
        "plain": "ROOT r.plain = A negate(p.plain)",
        "other": "ROOT r.other = A sine(p.other)",
        "atomic": f"own = A negate(p.atomic)\n ROOT r.atomic = A {SCATTER.replace('x', 'p.atomic', 2)}",
    }.items()
)


@pytest.mark.parametrize(
    ("work", "clone", "fault"),
    [
        ("fusion(x), kind=kLoop, calls=plain", None, None),
        ("gemm(x, x)", None, None),
        ("all-gather(x), channel_id=1, dimensions={0}", "all-gather(x), channel_id=2, dimensions={0}", None),
        ("fusion(x), kind=kLoop, calls=plain", "fusion(x), kind=kLoop, calls=other", "again is new"),
        ("fusion(x), kind=kLoop, calls=plain", "fusion(early), kind=kLoop, calls=plain", "again is new"),
        ("fusion(x), kind=kLoop, calls=atomic", None, REPEATED),
        ("rng(x, x), distribution=rng_uniform", None, REPEATED),
        ("work(x)", None, REPEATED),
        ("all-reduce(x), to_apply=sum", None, REPEATED),
        (addition("", 1).partition("= A ")[2].replace("y", "x"), None, "the GEMM rounding rule"),
    ],
    ids=[
        "fusion",
        "GEMM",
        "all-gather",
        "other work",
        "other operand",
        "atomics",
        "random",
        "unknown",
        "sum",
        "rounding",
    ],
)
def test_a_recomputation(work, clone, fault):
    before = KEPT.replace("negate(x)", work)
    after = before.replace("ROOT late = A work(made,", f"again = A {clone or work}\n ROOT late = A work(again,")
    found = faults(before, after, others=f"{SUM}\n{FUSED}")
    assert any(each.endswith(fault) for each in found) if fault else found == []


def test_a_clone_does_not_read_an_operand_that_was_overwritten():
    before = KEPT.replace("work(made)", "work(x, made), output_to_operand_aliasing={{}: (0, {})}")
    after = before.replace("ROOT late = A work(made,", "again = A negate(x)\n ROOT late = A work(again,")
    assert faults(before, after) == ["again must precede early: a buffer hazard"]


@pytest.mark.parametrize("form", splitting.FORMS)
def test_a_split_collective(form):
    source = splitting.module_of(splitting.FORMS[form])
    split = splitting.split(source)
    assert autoreorder.check(source, split, **WITH_SUMS) == []
    unasked = autoreorder.check(source, split)
    assert {each.partition(" ")[2] for each in unasked} == (
        set() if form == "permute" else {"is part of a sum that was split, so NCCL may add in another order"}
    )
    (fault,) = autoreorder.check(source, split, keep_collective_order=True, **WITH_SUMS)
    assert fault.endswith("was split or repeated: the kept order of collectives")
    head, found, tail = tiny.format_module(split).rpartition("{{0,1}}")
    assert found
    assert autoreorder.check(source, parse_module(f"{head}{{{{1,0}}}}{tail}"), **WITH_SUMS)


@pytest.mark.parametrize(("key", "is_fault"), [("xla.pdl_launch", 0), ("xla.no_invariant_operands", 0), ("other", 1)])
def test_what_xla_notes_of_a_kernels_neighbours_after_the_pass_may_differ(key, is_fault):
    assert len(faults(KEPT, KEPT, ("negate(x)", f'negate(x), frontend_attributes={{{key}="true"}}'))) == is_fault


def test_a_collective_counts_even_if_nothing_reads_it():
    assert faults(KEPT.replace("  ROOT", "  sent = A gather(x)\n  ROOT"), KEPT) == ["sent is missing"]


@pytest.fixture(scope="module")
def stacks():
    source = same_bits.given("minor axis")
    return source, tiny.format_module(same_bits.rewritten(source, "stacks"))


def test_an_index_and_its_offset_must_agree(stacks):
    source, text = stacks
    pieces = text.split('"byte_offset":"')
    assert len(pieces) > 5
    for at in range(1, len(pieces)):
        offset, _, rest = pieces[at].partition('"')
        moved = [*pieces[:at], f'{96 - int(offset) % 192}"{rest}', *pieces[at + 1 :]]
        is_window = "f32[3,1,8]{2,1,0} parameter(0)" in pieces[at - 1].rpartition("{\n")[2]
        assert bool(autoreorder.check(source, parse_module('"byte_offset":"'.join(moved)))) != is_window, at


def test_a_transfer_with_no_offset_would_be_a_kernel(stacks):
    source, text = stacks
    found = autoreorder.check(source, parse_module(text.replace("dynamic_slice_config", "other_config")))
    assert any("would run as a kernel on host memory" in each for each in found)


def test_a_loop_that_stops_early_leaves_a_slice_unwritten(stacks):
    source, text = stacks
    assert autoreorder.check(source, parse_module(text.replace('"n":"2"', '"n":"1"')))


@pytest.mark.parametrize(
    "change", [('"init":"1"', '"init":"0"'), ('"step":"1"', '"step":"2"'), ('"tuple_index":"0"', '"tuple_index":"1"')]
)
def test_what_xla_knows_of_a_loops_counter_may_not_change(stacks, change):
    source, text = stacks
    assert "up was changed" in autoreorder.check(source, parse_module(text.replace(*change)))


@pytest.mark.parametrize(("carried", "is_proved"), [("copy(one)", True), ("add(one, one)", False)])
def test_scans_inside_a_loop_with_no_end_in_sight_count_from_a_number_that_it_keeps(carried, is_proved):
    state = "(SLICE, s32[], pred[])"

    def nested(next_one):
        return scans(
            ("ENTRY main {\n  x = SLICE parameter(0)", f"outer {{\n o = {state} parameter(0)\n"
             " x = SLICE get-tuple-element(o), index=0  go = pred[] get-tuple-element(o), index=2"),
            ("one = s32[] constant(1)", "one = s32[] get-tuple-element(o), index=1"),
            ("ROOT out = SLICE copy(result)", f"""out = SLICE copy(result)  next.one = s32[] {next_one}
               ROOT o.next = {state} tuple(out, next.one, go) }}
             outer.test {{ ot = {state} parameter(0)  ROOT ot.go = pred[] get-tuple-element(ot), index=2 }}
             ENTRY main {{
               given = SLICE parameter(0)  asked = pred[] parameter(1)  unit = s32[] constant(1)
               own = SLICE copy(given)  own.unit = s32[] copy(unit)  own.asked = pred[] copy(asked)
               o.first = {state} tuple(own, own.unit, own.asked)
               ROOT all = {state} while(o.first), condition=outer.test, body=outer"""),
        )  # fmt: skip

    text = tiny.format_module(same_bits.rewritten(nested("copy(one)"), "stacks"))
    assert "S(5)" in text
    moved = parse_module(text.replace("next.one = s32[] copy(one)", f"next.one = s32[] {carried}"))
    assert (autoreorder.check(nested(carried), moved) == []) == is_proved


def test_the_pass_verifies_the_bytes_that_it_hands_back(monkeypatch):
    def with_another_offset(module):
        return format_proto(same_bits.plant("wrong slice", module))

    def run():
        options = Options(rewrite="offload", minimize="memory", max_slowdown="inf", effort="low", for_pass=True)
        return search.solve(
            hook_bytes("rolled"), "rolled", Situation(options.goal, options.target, None), [], False, False, None
        )[0]

    assert run().outcome == "reordered"
    monkeypatch.setattr(search, "format_proto", with_another_offset)
    answer = run()
    assert (answer.outcome, answer.module) == ("kept", None)
    assert "the rewritten module fails the legality check" in answer.reason


@pytest.mark.parametrize(
    ("second", "is_proved"), [("sine(p)", True), ("reduce(p, p), dimensions={}, to_apply=sum", False)]
)
def test_xla_drops_the_unread_results_of_a_fusion_which_may_change_how_a_sum_rounds(second, is_proved):
    def fusion(name, root):
        return f"\n{name} {{\n p = A parameter(0)\n a = A negate(p)\n b = A {second}\n ROOT r = {root}\n}}"

    others = (
        SUM + fusion("both", "(A, A) tuple(a, b)") + fusion("first", "A bitcast(a)") + fusion("last", "A bitcast(b)")
    )
    before = "\n x = A parameter(0)\n ROOT out = (A, A) fusion(x), kind=kLoop, calls=both"
    after = """
      x = A parameter(0)
      one = A fusion(x), kind=kLoop, calls=first
      two = A fusion(x), kind=kLoop, calls=last
      ROOT out = (A, A) tuple(one, two)"""
    assert (faults(before, after, others=others) == []) == is_proved
