"""Modules on which an order could hang, give a wrong value, or be called the best when it is not."""

from pathlib import Path

import pytest

import autoreorder
from autoreorder import search
from autoreorder.hlo.streams import MULTI_STREAMING_FLAG
from autoreorder.options import Options
from autoreorder.report.describe import describe
from autoreorder.search.plans.plan import make_plan
from tests import tiny
from tests.compiler.support import final_dump, hook_bytes

CASES = Path(__file__).parent / "cases"
DEADLOCK = "may be in flight on different streams, and share more than one rank: such collectives can deadlock"
SCALE_UP = (
    'backend_config={"collective_backend_config":'
    '{"communication_domain":"COLLECTIVE_COMMUNICATION_DOMAIN_SCALE_UP_FABRIC"}}'
)


def case(name, *changes):
    text = (CASES / name).read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return autoreorder.load(text)


def best(module, profile=None, **options):
    return autoreorder.optimize(
        module, profile=profile and CASES / profile, overlap="free", memory_limit=None, **options
    )


@tiny.EACH_SOLVER
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ([], {}),
        ([(SCALE_UP, 'frontend_attributes={_xla_stream_annotation="1"}')], {}),
        ([(f", {SCALE_UP}", "")], {"multi_streaming": True}),
    ],
    ids=["domains", "annotation", "multi-streaming"],
)
def test_collectives_that_share_ranks_are_never_in_flight_on_two_streams(changes, options, solver):
    """`big` hides one of the two. The other takes 100, of which `p` or `q` hides 1. On one stream both would hide."""
    source = case("two_domains_in_flight.hlo", *changes)
    result = best(source, "two_domains_in_flight.pbtxt", solver=solver, **options)
    assert result.output.step_us == 1 + 100 + 200
    assert result.lower_bound_us == 301 or solver == "local-search"
    both = tiny.permuted(source, "p q near.s far.s big near far")
    assert autoreorder.check(source, both, **options) == [f"near.s and far.s {DEADLOCK}"]


@tiny.EACH_SOLVER
def test_collectives_that_share_one_rank_run_side_by_side(solver):
    """Rows and columns of a mesh, each 100 long, behind a kernel of 100."""
    source = case("two_domains_in_flight.hlo", ("[1,16]<=[16]", "[8,2]<=[2,8]T(1,0)"))
    costs = {"p": 1, "q": 1, "near.s": 100, "far.s": 100, "big": 100}
    assert tiny.best_us(source, costs, solver=solver) == 102


def test_an_input_that_could_deadlock_is_mended_with_a_warning():
    source = tiny.permuted(case("two_domains_in_flight.hlo"), "p q near.s far.s big near far")
    result = best(source, "two_domains_in_flight.pbtxt")
    assert (result.input.step_us, result.output.step_us) == (202, 301)
    assert result.lower_bound_us <= 202, "`check` accepts the input itself"
    assert any("far.s is in flight with a collective on another stream" in each for each in result.warnings)


def test_a_clash_that_control_edges_force_is_kept_and_spreads_to_no_other():
    source = tiny.module("""
      x = A parameter(0)
      a = (A, A) begin(x)
      b = (A, A) begin(x), after=a
      busy = A work(x)
      a.done = A finish(a), after=b
      b.done = A finish(b)
      c = (A, A) begin(x)
      c.done = A finish(c)
      ROOT out = (A, A, A, A) tuple(a.done, b.done, c.done, busy)""")
    assert tiny.best_us(source, {"a": 10, "b": 10, "c": 10, "busy": 30}, multi_streaming=True) == 40


def test_a_dump_folder_tells_of_multi_streaming(tmp_path):
    text = (CASES / "two_domains_in_flight.hlo").read_text().replace(f", {SCALE_UP}", "")
    (tmp_path / "module_0001.m.sm_9.0_gpu_after_optimizations.txt").write_text(text)
    for value, step_us in (("false", 202), ("true", 301)):
        (tmp_path / "module_0001.m.debug_options").write_text(f"{MULTI_STREAMING_FLAG}: {value}\n")
        assert best(autoreorder.load(tmp_path), "two_domains_in_flight.pbtxt").output.step_us == step_us


NAMED = [('"mosaic_gpu_v2"', '"my_ring"')]


@pytest.mark.parametrize(
    ("name", "changes", "kernel", "others"),
    [
        ("kernel_with_peers.hlo", [], "ring", "d"),
        ("kernel_with_peers.hlo", NAMED, "ring", "d"),
        ("collective_reduce.hlo", [], "r", "w d"),
    ],
    ids=["Mosaic", "named by the user", "collective-reduce"],
)
def test_a_kernel_that_meets_its_peers_is_a_collective(name, changes, kernel, others):
    source, named = case(name, *changes), {"collective_call": ["my_ring"]}
    assert tiny.names(best(source, keep_collective_order=True, **named).module)[0] == kernel
    assert tiny.faults(source, f"s {others} {kernel}", **named) == []
    assert tiny.faults(source, f"s {others} {kernel}", keep_collective_order=True, **named) == [
        f"{kernel} must precede s: the kept order of collectives"
    ]
    assert tiny.faults(source, f"s {kernel} {others}", **named) == [
        f"{kernel} shares time with another collective, and one of them is synchronous"
    ]


def test_a_custom_call_that_is_declared_pure_is_a_kernel():
    assert tiny.faults(case("kernel_with_peers.hlo", *NAMED), "s ring d", pure_call="my_*") == []


def test_a_send_to_the_host_is_not_on_the_network():
    source = tiny.module("""
      x = A parameter(0)
      ready = token[] after-all()
      send = (A, u32[], token[]) send(x, ready), channel_id=2, is_host_transfer=true
      send.done = token[] send-done(send), channel_id=2, is_host_transfer=true
      ROOT sent = A gather(x)""")
    assert tiny.best_us(source, {"send": 10, "sent": 10}) == 10


def test_an_all_reduce_does_not_overwrite_what_is_read_later():
    source = case("all_reduce_read_later.hlo")
    text = tiny.format_module(best(source).module)
    assert "async-start(%a), calls=" in text
    in_place = text.replace("async-start(%a)", "async-start(%a), output_to_operand_aliasing={{1}: (0, {})}")
    assert autoreorder.check(source, autoreorder.load(in_place)) == ["late.remat must precede r: a buffer hazard"]


def test_a_group_of_collectives_overwrites_what_its_members_do():
    source = case("group_in_place.hlo")
    assert autoreorder.check(source, case("group_in_place_illegal.hlo")) == ["read must precede s: a buffer hazard"]
    assert tiny.names(tiny.optimize(source, {"read": 10, "s": 10}).module) == ["buf", "read", "s", "d"]


def as_proto(module):
    from jaxlib import _hlo

    return autoreorder.load(_hlo.hlo_module_from_text(tiny.format_module(module)).as_serialized_hlo_module_proto())


@pytest.mark.parametrize("form", [lambda module: module, as_proto], ids=["text", "proto"])
@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        ([], [("(f32[2,4]{1,0})", "(f32[2,4]{0,1})")], "entry_computation_layout was changed"),
        ([], [("rng_uniform", "rng_normal")], "u was changed"),
        (
            [("  ROOT u", "  t = (f32[]) tuple(e), control-predecessors={x}\n  ROOT u")],
            [("  ROOT u", "  t = (f32[]) tuple(e)\n  ROOT u")],
            "t lost its control edge from x",
        ),
    ],
    ids=["layout", "distribution", "edge into a tuple"],
)
def test_a_change_is_seen_in_protos_as_in_text(before, after, fault, form):
    source = form(case("layout_a.hlo", *before))
    assert autoreorder.check(source, form(case("layout_a.hlo", *before))) == []
    assert autoreorder.check(source, form(case("layout_a.hlo", *after))) == [fault]


def test_a_proto_against_text_names_the_forms_as_the_likely_cause():
    proto, text = autoreorder.load(hook_bytes("pipeline")), autoreorder.load(final_dump("pipeline"))
    assert autoreorder.check(proto, text)[0].startswith("one module is a proto and the other is text")


def test_a_gemm_whose_own_user_reads_the_addend_holds_nothing_back():
    source = case("rounding_bound.hlo")
    assert autoreorder.check(source, case("rounding_bound_better.hlo")) == []
    result = best(source, "rounding_bound.pbtxt")
    assert result.output.step_us == result.lower_bound_us == 5 + 1000 + 50 + 10


def test_the_bound_allows_for_any_reader_to_be_the_last():
    source = case("rounding_bound.hlo", ("multiply(gemm, z)", "multiply(y, z)"), ("tuple(short,", "tuple(gemm,"))
    assert tiny.faults(source, "h start long done gemm short") == []
    assert best(source, "rounding_bound.pbtxt").lower_bound_us <= 5 + 1000 + 50 + 10


def test_a_plan_is_replayed_on_the_streams_of_the_compile_that_it_meets():
    source = tiny.module("""
      x = A parameter(0)
      a = (A, A) begin(x)
      a.done = A finish(a)
      b = (A, A) begin(a.done)
      b.done = A finish(b)
      y = A negate(x)
      c = (A, A) begin(y)
      c.done = A finish(c)
      busy = A work(y)
      ROOT out = (A, A, A) tuple(b.done, c.done, busy)""")
    queued = tiny.permuted(source, "y a c busy a.done c.done b b.done")
    assert autoreorder.check(source, queued, multi_streaming=True) == [f"a and c {DEADLOCK}"]
    for multi_streaming in (False, True):
        options = Options(multi_streaming=multi_streaming, memory_limit=None, for_pass=True)
        order = tiny.names(describe(search.run(source, options.goal, options.target, plan=make_plan(queued))).module)
        assert (order.index("a.done") < order.index("c")) == multi_streaming
