"""The memory promise: limits in XLA's bytes, the device's arithmetic, workspaces and rematerialization."""

import lzma
import re

import pytest

import autoreorder
from autoreorder import NoLegalOrderError, ReorderPass, search
from autoreorder.allocation.allocator import footprint_of
from autoreorder.allocation.rematerialization import rematerialization_limit
from autoreorder.goal import Goal
from autoreorder.report.describe import describe
from autoreorder.search.baseline import prepare
from autoreorder.search.budget import Budget
from tests import tiny
from tests.compiler.support import final_dump, hook_bytes

GB = 10**9
H100 = 85_017_493_504


def chain(first_gb, second_gb):
    """Each temporary could be dead before the next is made. A 10 GB argument and a 1 GB result stand beside them."""
    return tiny.module(f"""
        x = u8[{10 * GB}] parameter(0)
        first = u8[{first_gb * GB}] work(x)
        second = u8[{second_gb * GB}] work(x)
        a = u8[0] work(first)
        b = u8[0] work(second)
        ROOT out = u8[{GB}] work(a, b)""")


def test_a_step_that_does_not_fit_is_told_so_and_the_device_as_a_limit_mends_it():
    found = autoreorder.analyze(chain(40, 40))
    assert (found.device.argument_bytes, found.device.result_bytes) == (10 * GB, GB)
    assert any("does not fit: it needs 91.00 GB, more than the device's memory of 85.02" in w for w in found.warnings)
    result = autoreorder.optimize(chain(40, 40), memory_limit="device", effort="low")
    assert result.memory_limit_bytes == H100 - H100 // 20 - 11 * GB
    assert result.output.temporary_bytes == 40 * GB
    assert not any("fit" in warning for warning in result.warnings)


def test_a_step_that_needs_the_reserve_may_not_fit():
    assert any("may not fit" in warning for warning in autoreorder.analyze(chain(36, 36)).warnings)


def test_the_device_as_a_limit_leaves_out_what_jaxs_pool_does_not_hold():
    result = in_pass(chain(30, 30), memory_limit="device", rematerializes=False, pool_bytes=H100 - H100 // 4)
    assert result.memory_limit_bytes == H100 - H100 // 4 - 11 * GB
    assert result.output.temporary_bytes == 30 * GB


def test_the_device_as_a_limit_is_not_advised_to_one_who_has_set_it():
    warnings = in_pass(chain(75, 2), memory_limit="device", rematerializes=False).warnings
    assert any("does not fit" in warning for warning in warnings)
    assert not any("try --memory-limit" in warning for warning in warnings)


def test_a_limit_out_of_reach_gives_the_arithmetic_and_the_arrays_in_the_way():
    with pytest.raises(NoLegalOrderError) as raised:
        autoreorder.optimize(chain(75, 2), memory_limit="device", effort="low")
    assert re.search(
        r"less 10.00 GB of arguments.*reserve of 4.25 GB.*provably impossible.*first \(u8", str(raised.value)
    )
    assert raised.value.lowest_bytes == raised.value.lower_bound_bytes == 75 * GB


def test_a_limit_under_the_live_bytes_is_met_where_the_result_holds_a_temporary():
    result = autoreorder.optimize(chain(1, 1), memory_limit=0, effort="low", jax_version="0.12.1")
    assert (result.output.temporary_bytes, result.output.live_bytes) == (0, GB)


def test_a_looser_limit_never_fails_where_a_tighter_one_is_met():
    module = autoreorder.load(final_dump("pipeline"))
    own = autoreorder.analyze(module).temporary_bytes
    with pytest.raises(NoLegalOrderError) as raised:
        describe(search.run(module, Goal(effort="low", memory_limit=own // 2), tiny.target()))
    lowest = raised.value.lowest_bytes
    assert lowest < own
    for limit in (lowest, (lowest + own) // 2, own - 1):
        assert autoreorder.optimize(module, effort="low", memory_limit=limit).output.temporary_bytes <= limit


def test_in_the_pass_a_limit_out_of_reach_gives_the_smallest_order_found(caplog):
    given = hook_bytes("data_parallel")
    smallest = ReorderPass(effort="low", memory_limit="1kB")(given)
    before, after = (autoreorder.analyze(autoreorder.load(each)).temporary_bytes for each in (given, smallest))
    assert after < before
    assert f"is used, with {after:,} bytes" in caplog.text


def in_pass(module, memory_limit="input", **facts):
    target = tiny.target(for_pass=True, **{"jax_version": "0.11.2"} | facts)
    return describe(search.run(module, Goal(effort="low", memory_limit=memory_limit), target), uses_nearest=True)


def test_the_limit_of_rematerialization():
    """80% of the GPU, less the argument and the result, times the slop factor."""
    assert rematerialization_limit(chain(1, 1), tiny.target(slop_factor=50)) == (H100 * 80 // 100 - 11 * GB) // 2


def test_an_order_that_keeps_rematerialization_from_starting_is_preferred():
    assert in_pass(chain(30, 30), memory_limit=None).output.temporary_bytes == 30 * GB


def test_where_rematerialization_will_start_the_order_stays_and_the_reason_is_given():
    with pytest.raises(NoLegalOrderError, match=r"will rematerialize.*counts 90.00 GB.*limit of 54.16 GB.*slop_factor"):
        in_pass(chain(60, 30))
    assert in_pass(chain(60, 30), rematerializes=False).output.temporary_bytes == 60 * GB


def test_a_plan_from_a_rematerialized_dump_names_the_remedy(tmp_path):
    module = tiny.module("\n x = A parameter(0)\n a.remat2 = A work(x)\n ROOT out = A work(a.remat2)")
    (warning,) = autoreorder.optimize(module).save_plan(tmp_path / "plan.json")
    assert "--xla_disable_hlo_passes=rematerialization" in warning


@pytest.mark.parametrize(("version", "is_doubted"), [("0.11.2", False), ("0.12.1", False), ("0.13.0", True)])
def test_a_release_that_was_not_checked_is_named(version, is_doubted):
    warnings = in_pass(chain(1, 1), jax_version=version).warnings
    assert any(f"not been checked against JAX {version}" in each for each in warnings) == is_doubted


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_dump_folder_with_xlas_own_figure_is_compared(tmp_path, factor):
    stem = tmp_path / "module_0001.jit_step.sm_9.0_gpu_after_optimizations"
    ours = autoreorder.analyze(autoreorder.load(final_dump("pipeline"))).temporary_bytes
    stem.with_name(f"{stem.name}.txt").write_bytes(lzma.decompress(final_dump("pipeline").read_bytes()))
    stem.with_name(f"{stem.name}-buffer-assignment.txt").write_text(
        "allocation 0: size 4096, page 0, maybe-live-out:\n"
        "allocation 1: size 5000000000, color 5, page 0, preallocated-temp:\n"
        f"allocation 2: size {int(ours * factor)}, page 0, preallocated-temp:\n"
    )
    warnings = autoreorder.analyze(autoreorder.load(tmp_path)).warnings
    assert any(f"XLA allocated {ours * factor / GB:.2f} GB" in each for each in warnings) == (factor != 1)


def with_workspace(target, size, is_fused):
    result, call = f"(f32[8]{{0}}, s8[{size}]{{0}})", f'custom_call_target="{target}"'
    inside = f"ROOT r = {result} custom-call(p), {call}"
    work = "fusion(x), kind=kCustom, calls=fused" if is_fused else f"custom-call(x), {call}"
    if target == "__cudnn$fusion":  # only the fusion's config names the library
        inside = f"""n = f32[8]{{0}} negate(p)
            w = s8[{size}]{{0}} custom-call(), custom_call_target="__nop"
            ROOT r = {result} tuple(n, w)"""
        work += ', backend_config={"fusion_backend_config":{"kind":"__cudnn$fusion"}}'
    entry = (
        f"\n x = f32[8]{{0}} parameter(0)\n c = {result} {work}\n ROOT g = f32[8]{{0}} get-tuple-element(c), index=0"
    )
    return tiny.module(entry, f"fused {{\n p = f32[8]{{0}} parameter(0)\n {inside}\n}}" if is_fused else "")


@pytest.mark.parametrize(
    ("target", "is_fused"), [("__cublas$lt$matmul", False), ("__cublas$lt$matmul", True), ("__cudnn$fusion", True)]
)
def test_hosts_decide_alike_whatever_workspace_they_autotuned_and_each_reports_its_own(target, is_fused):
    job = tiny.target(for_pass=True)
    small, large = (prepare(with_workspace(target, n << 20, is_fused), job) for n in (4, 32))
    assert Budget.of(small, Goal()).limits == Budget.of(large, Goal()).limits
    assert small.lowered.step[-1].key == large.lowered.step[-1].key
    assert [each.figures.temporary_bytes for each in (small, large)] == [(4 << 20) + 256, (32 << 20) + 256]


def test_a_large_workspace_of_attention_counts_in_full():
    module = with_workspace("__cudnn$fmhaSoftmaxBackward", 4 * GB, is_fused=False)
    assert footprint_of(module, tiny.target(for_pass=True), agreed_workspaces=True).temporary_bytes == 4 * GB + 256


def test_nccls_user_buffers_keep_the_arrays_of_a_collective_out_of_the_results_memory():
    module = tiny.module(f"""
        x = u8[{GB}] parameter(0)
        whole = u8[{2 * GB}] all-gather(x), channel_id=1, replica_groups={{{{0,1}}}}, dimensions={{0}}
        small = u8[0] work(whole)
        ROOT out = u8[{2 * GB}] work(small)""")
    targets = (tiny.target(for_pass=True, jax_version="0.12.1", user_buffers=on) for on in (False, True))
    found = (footprint_of(module, target).temporary_bytes for target in targets)
    assert [size // GB for size in found] == [0, 2]
