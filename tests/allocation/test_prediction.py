"""XLA's allocation, on modules small enough to pack on paper. `K` stands for an array of 1,024 bytes."""

import re
from pathlib import Path

import numpy as np
import pytest

import autoreorder
from autoreorder import InputError, NoLegalOrderError
from autoreorder.allocation.allocator import footprint_of
from autoreorder.allocation.device_memory import host_state_bytes
from autoreorder.search.baseline import prepare
from tests import oracle, tiny
from tests.compiler.support import final_dump, hook_bytes
from tests.random_modules import random_module
from tests.report.explain.samples import REAL_DUMP

K = 1024
TABLE = 256  # a tuple's pointers, padded
SUM = "sum {\n l = f32[] parameter(0)\n r = f32[] parameter(1)\n ROOT s = f32[] add(l, r)\n}\n"


def module(*lines, others="", header=""):
    def spelled(text):
        return re.sub(r"\bK\b", "f32[256]{0}", text)

    entry = "\n".join(["", "x = K parameter(0)", *lines])
    return tiny.module(spelled(entry), spelled(others), ", is_scheduled=true" + header)


def allocated(*lines, facts=(), **parts):
    return footprint_of(module(*lines, **parts), tiny.target(**dict(facts))).temporary_bytes


def in_hook(*lines, jax_version="0.11.2", **parts):
    return footprint_of(module(*lines, **parts), tiny.target(for_pass=True, jax_version=jax_version))


END = "ROOT out = f32[] work(b)"


def test_a_dead_arrays_place_is_used_again():
    assert allocated("a = K work(x)", "c = K work(a)", "d = K work(c)", "b = K work(d)", END) == 2 * K


def test_all_offsets_are_padded_but_not_the_end():
    assert allocated("a = u8[1000] work(x)", "b = u8[300] work(a)", END) == 1024 + 300


@pytest.mark.parametrize(
    ("inside", "arrays"),
    [("negate(p)", 1), ("reverse(p), dimensions={0}", 2), ("copy(p)", 2)],
)
def test_only_an_elementwise_fusion_overwrites_a_dying_operand(inside, arrays):
    fused = f"fused {{\n p = K parameter(0)\n ROOT r = K {inside}\n}}"
    assert allocated("a = K work(x)", "b = K fusion(a), kind=kLoop, calls=fused", END, others=fused) == arrays * K


def test_nothing_is_overwritten_through_a_view_or_while_it_is_needed():
    assert allocated("a = K work(x)", "b = K negate(a)", END) == K
    assert allocated("a = K work(x)", "view = K bitcast(a)", "b = K negate(view)", END) == 2 * K
    assert allocated("a = K work(x)", "b = K negate(a)", "ROOT out = f32[] work(a, b)") == 2 * K


@pytest.mark.parametrize("root", ["ROOT r = K {}", "r = K {}\n ROOT v = K bitcast(r)"])
@pytest.mark.parametrize(("declared", "arrays"), [("", 2), (", output_to_operand_aliasing={{}: (0, {})}", 1)])
def test_an_all_reduce_in_a_fusion_is_in_place_only_if_that_is_declared(root, declared, arrays):
    fused = f"{SUM}fused {{\n p = K parameter(0)\n {root.format('all-reduce(p), to_apply=sum')}\n}}"
    assert (
        allocated("a = K work(x)", f"b = K fusion(a), kind=kCustom, calls=fused{declared}", END, others=fused)
        == arrays * K
    )


def test_a_result_holds_one_temporary_at_a_time_however_small():
    """It has room for both `a` and `b`, but they are alive together."""
    lines = "a = f32[64] work(x)", "b = f32[64] work(a)", "c = f32[] work(b)", "ROOT out = K work(c)"
    assert allocated(*lines, facts={"jax_version": "0.12.1"}) == 256 + 4


def test_a_donated_argument_holds_temporaries_between_its_last_reader_and_its_result():
    lines = "a = f32[] work(x)", "b = K work(a)", "c = f32[] work(b)", "ROOT out = K work(c)"
    donated = ", input_output_alias={ {}: (0, {}, may-alias) }"
    assert allocated(*lines, header=donated) == 4
    assert allocated(*lines[:-2], "c = f32[] work(b, x)", lines[-1], header=donated) == K + 4


FILLING = "a = f32[] work(x)", "b = K work(a)", "c = u8[0] work(b)", "ROOT out = K work(c)"


@pytest.mark.parametrize(
    ("facts", "in_result", "in_donated"),
    [
        ({"jax_version": "0.11.2"}, True, True),
        ({"jax_version": "0.12.1"}, True, True),
        ({"jax_version": "0.12.2"}, False, True),
        ({}, False, True),
        ({"jax_version": "0.12.2", "temp_buffer_mode": "TEMPS_MAY_SHARE_OUTPUTS"}, True, True),
        ({"jax_version": "0.12.2", "temp_buffer_mode": "ISOLATE_TEMPS_FROM_ALL_OUTPUTS"}, False, False),
    ],
)
def test_the_release_and_its_flag_decide_what_takes_temporaries_in(facts, in_result, in_donated):
    for header, is_taken in (("", in_result), (", input_output_alias={ {}: (0, {}, may-alias) }", in_donated)):
        assert allocated(*FILLING, facts=facts, header=header) == (4 if is_taken else K + 4)


@pytest.mark.parametrize("stated", [4, K + 4])
def test_a_dumps_buffer_assignment_tells_the_rules(tmp_path, stated):
    stem = tmp_path / "module_0001.step.sm_9.0a_gpu_after_optimizations"
    autoreorder.save(module(*FILLING), f"{stem}.txt")
    Path(f"{stem}-buffer-assignment.txt").write_text(f"allocation 0: size {stated}, preallocated-temp:\n")
    assert autoreorder.analyze(autoreorder.load(tmp_path)).temporary_bytes == stated


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("config.pbtxt", "debug_options {\n xla_gpu_autotune_level: 0\n}", 4),
        ("debug_options", "xla_gpu_autotune_level: 0", K + 4),
        ("debug_options", "xla_gpu_experimental_temp_buffer_mode: TEMPS_MAY_SHARE_OUTPUTS", 4),
    ],
)
def test_a_dumps_flags_tell_the_rules(tmp_path, name, flags, expected):
    autoreorder.save(module(*FILLING), tmp_path / "module_0001.step.gpu_after_optimizations.txt")
    (tmp_path / f"module_0001.step.{name}").write_text(flags)
    assert autoreorder.analyze(autoreorder.load(tmp_path)).temporary_bytes == expected


def test_assumed_rules_are_named_where_they_matter():
    large = tiny.parse_module(tiny.format_module(module(*FILLING)).replace("[256]", "[250000]"))
    told = (" ".join(autoreorder.analyze(large, jax_version=each).warnings) for each in (None, "0.12.2"))
    assert ["up to about 1.00 MB less; --jax-version" in each for each in told] == [True, False]


def test_donated_state_in_host_memory_counts_once():
    lines = "\n x = f32[8]{0:S(5)} parameter(0)\n ROOT out = f32[8]{0:S(5)} work(x)"
    headers = ", is_scheduled=true", ", is_scheduled=true, input_output_alias={ {}: (0, {}, may-alias) }"
    assert [host_state_bytes(tiny.module(lines, header=header)) for header in headers] == [64, 32]


@pytest.mark.parametrize(("reads", "arrays"), [("big", 1), ("big, old", 2)])
def test_a_carried_array_is_free_while_it_is_empty(reads, arrays):
    loop = f"""more {{\n tested = K parameter(0)\n ROOT go = pred[] constant(true)\n}}
    body {{\n old = K parameter(0)\n big = K work()\n small = u8[0] work({reads})\n ROOT new = K work(small)\n}}"""
    loop = loop.replace("big = K work()", "read = u8[0] work(old)\n big = K work(read)")
    assert allocated("a = K work(x)", "b = K while(a), condition=more, body=body", END, others=loop) == arrays * K


def test_host_memory_is_counted_apart():
    found = autoreorder.analyze(module("a = f32[512]{0:S(5)} work(x)", "b = K work(a)", END))
    assert (found.temporary_bytes, found.host_bytes) == (K, 2 * K)


def test_the_collectives_memory_lends_its_gaps_but_borrows_none():
    pooled = "f32[256]{0:S(1)}"
    assert allocated(f"a = {pooled} work(x)", "c = u8[0] work(a)", "b = K work(c)", END) == K
    assert allocated(f"a = {pooled} work(x)", "c = u8[0] work(a)", "b = f32[512] work(c)", END) == 3 * K


GATHER = "channel_id=1, replica_groups={{0,1}}, dimensions={0}"
START, DONE = f"start = ((K), K) all-to-all-start(x), {GATHER}", "a = K all-to-all-done(start)"


def test_after_the_hook_a_pair_that_hides_nothing_is_synchronous():
    """Then it has no tables, and its result may be overwritten."""
    assert in_hook(START, DONE, "b = K negate(a)", END).temporary_bytes == K
    assert in_hook(START, "c = u8[0] work(x)", DONE, "b = K negate(a)", END).temporary_bytes == 2 * K + 2 * TABLE


def test_rematerialization_counts_barriers_and_no_overwriting():
    assert in_hook("a = K work(x)", "b = K negate(a)", END)[:3] == (K, 0, 2 * K)
    lines = "a = K work(x)", "c = K work(x)", "held = K opt-barrier(a)", "b = f32[] work(c)"
    assert in_hook(*lines, END)[:3] == (K + 4, 0, 2 * K)


@pytest.mark.parametrize(("jax_version", "arrays"), [("0.11.2", 1), ("0.12.1", 2)])
def test_whether_rematerialization_sees_an_all_reduce_in_place_depends_on_the_release(jax_version, arrays):
    start = "start = ((K), K) all-reduce-start(a), to_apply=sum, output_to_operand_aliasing={{1}: (0, {})}"
    lines = "a = K work(x)", start, "c = u8[0] work(x)", "b = K all-reduce-done(start)", END
    assert in_hook(*lines, others=SUM, jax_version=jax_version).counted_bytes == arrays * K + 16 + 8


def test_a_real_dump_to_the_byte():
    """The figure is the one that XLA gave when it compiled this module."""
    assert (
        footprint_of(autoreorder.load(REAL_DUMP), tiny.target(jax_version="0.11.2")).temporary_bytes == 16_447_127_840
    )


@pytest.mark.parametrize("name", ["data_parallel", "pipeline"])
def test_the_hook_foresees_the_final_module(name):
    foreseen = footprint_of(autoreorder.load(hook_bytes(name)), tiny.target(for_pass=True, jax_version="0.11.2"))
    final = footprint_of(autoreorder.load(final_dump(name)), tiny.target(jax_version="0.11.2"))
    assert foreseen.temporary_bytes == final.temporary_bytes


def test_no_order_is_allocated_less_than_the_floors_that_prove_a_limit_impossible():
    checked = 0
    for seed in range(25):
        try:
            baseline = prepare(tiny.parse_module(random_module(seed, 4)[0]), tiny.target())
        except (InputError, NoLegalOrderError):
            continue
        allocator, callees = baseline.plain.allocator, baseline.schedule.orders[:-1]
        for order, (_, live) in list(oracle.legal_prices(baseline.schedule.schedules[-1].problem).items())[:20]:
            found = allocator.footprint([*callees, np.array(order)]).temporary_bytes
            assert found >= max(live - allocator.reusable_bytes, allocator.values.floor_bytes), seed
            checked += 1
    assert checked > 100


def test_host_copies_around_loops_break_ties_as_in_xla():
    """The Flax Llama at `remat=dots batch=12` after `--rewrite all`, without metadata. The figure is JAX 0.11.2's."""
    dump = autoreorder.load(final_dump("offloaded_stacks"))
    assert footprint_of(dump, tiny.target(jax_version="0.11.2")).temporary_bytes == 72_227_937_424


@pytest.mark.parametrize(
    ("name", "jax_version", "allocated"),
    [
        ("sibling_loops.hlo.xz", "0.11.2", 41_697_368),  # equal workspaces go by the age of their loops' bodies
        ("slice_copies.hook.pb.xz", "0.12.2", 36_155_192),  # equal slices go by the ids of their copies
        ("branches.hook.pb.xz", "0.12.2", 1_783_856),  # two tuples are simplified away after the pass
    ],
)
def test_ties_and_tables_of_rewritten_programs(name, jax_version, allocated):
    """The figures are XLA's."""
    target = tiny.target(for_pass="hook" in name, jax_version=jax_version)
    assert footprint_of(autoreorder.load(Path(__file__).parent / "modules" / name), target).temporary_bytes == allocated


@pytest.mark.parametrize(("jax_version", "tables"), [("0.11.2", 2), ("0.12.2", 1)])
def test_a_tuple_that_is_put_back_together_is_the_same_table_since_jax_0_12(jax_version, tables):
    parts = [f"e{i} = K get-tuple-element(a), index={i}" for i in range(2)]
    lines = "a = (K, K) work(x)", *parts, "b = (K, K) tuple(e0, e1)", "ROOT out = u8[0] work(b)"
    assert in_hook(*lines, jax_version=jax_version).temporary_bytes == 2 * K + tables * TABLE
