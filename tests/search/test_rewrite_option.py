"""`rewrite=` from end to end, on modules with arrays of 50 MB, which the host link moves in a millisecond."""

import json
import pickle
from dataclasses import replace

import pytest

import autoreorder
from autoreorder import search
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.options import Options
from autoreorder.report.describe import describe
from autoreorder.search.ordering import Ordering
from autoreorder.search.plans.matching import choose_plan
from autoreorder.search.plans.plan import read_plans
from cost_models import load_cluster
from tests import tiny
from tests.random_modules import random_module

MB = 1_000_000
BIG = "f32[12500,1000]{1,0}"
CLUSTER = load_cluster("dgx-h100").with_values({"host_gb_per_s": 50, "host_efficiency": 1, "host_shared_efficiency": 1})
COSTS = {"kept": 100, "early": 100, "rise": 2000, "spike": 100, "drop": 100, "fall": 2000, "late": 100}
FUSED = "grow {\n x = A parameter(0)\n s = u16[1,1]{1,0} slice(x), slice={[0:1],[0:1]}\n t = u16[] bitcast(s)\n"
FUSED += f" c = f32[] convert(t)\n ROOT b = {BIG} broadcast(c), dimensions={{}}\n}}"


def idle_body(maker="work(p)", read="kept", between="", big=BIG):
    """`kept` lies idle while `spike` is alive. There are two milliseconds on either side to move it."""
    return f"""
        kept = {big} {maker}, metadata={{op_name="layer/gelu" source_file="model.py" source_line=7}}
        early = A work(kept)
        {between}
        rise = A work(early)
        spike = {big} work(rise)
        drop = A work(spike)
        fall = A work(drop)
        late = A work(fall, {read})"""


def idle(*parts, others="", **named):
    return tiny.module("\n p = A parameter(0)" + idle_body(*parts, **named), others)


def smallest(module, costs=COSTS, **options):
    return tiny.optimize(module, costs, **{"minimize": "memory", "rewrite": "all", "cluster": CLUSTER} | options)


def megabytes(result):
    return round(result.output.temporary_bytes / MB)


@tiny.EACH_SOLVER
def test_an_idle_array_waits_in_host_memory_at_no_cost_in_time(solver):
    result = smallest(idle(), solver=solver)
    assert (megabytes(result), result.output.step_us, result.output.host_bytes) == (50, 4500, 50 * MB)
    (moved,) = result.rewrites
    assert (moved.kind, moved.instruction, moved.size_bytes) == ("offload", "kept", 50 * MB)
    assert (moved.source, moved.operation) == ("model.py:7", "layer/gelu")
    assert moved.cost_us == pytest.approx(2000, rel=0.02)
    assert pickle.loads(pickle.dumps(result)).rewrites == result.rewrites
    assert result.rounds[0].gap < 0.0001 or solver == "local-search"


def test_nothing_is_rewritten_unless_it_is_asked_for():
    result = smallest(idle(), rewrite="none")
    assert (megabytes(result), result.rewrites) == (100, ())


def test_a_step_that_fits_and_cannot_be_faster_is_left_alone():
    assert smallest(idle(), minimize="time", memory_limit="input").rewrites == ()


def test_a_link_that_all_gpus_share_may_be_too_slow():
    crowded = CLUSTER.with_values({"host_shared_efficiency": 0.25})
    assert smallest(idle(), cluster=crowded).rewrites == ()


def test_rewrites_have_to_beat_a_full_search_for_the_order_of_a_small_step(monkeypatch):
    """`kept` could be made after `spike` has died, which the short searches are made to miss."""
    for short in ("faster", "leaner"):
        monkeypatch.setattr(Ordering, short, lambda self, start, *_: start)
    result = smallest(tiny.module("\n p = A parameter(0)" + idle_body().replace("work(kept)", "work(p)")))
    assert (megabytes(result), result.rewrites) == (50, ())


def test_each_direction_of_the_link_has_its_own_rate():
    """The store takes 5 ms, of which `early` and `rise` hide 2.1."""
    result = smallest(
        idle(), cluster=CLUSTER.with_values({"to_host_gb_per_s": 10}), minimize="time", memory_limit="51MB"
    )
    assert result.output.step_us == pytest.approx(4500 + 2900, rel=0.01)


def test_in_the_pass_a_step_is_made_to_fit_although_xla_will_rematerialize():
    """XLA counts host memory too, so no offload can stop that. This step has no barriers to lift first."""
    options = Options(cluster=CLUSTER, rewrite="all", memory_limit="51MB", for_pass=True)
    result = describe(search.run(idle(), options.goal, replace(options.target, device_memory_size=60 * MB)))
    assert (megabytes(result), result.output.host_bytes) == (50, 50 * MB)
    assert any("will still rematerialize" in warning for warning in result.warnings)


def test_host_memory_is_limited():
    assert smallest(idle(), host_memory_limit="49MB").rewrites == ()
    assert megabytes(smallest(idle(), host_memory_limit="51MB")) == 50


@pytest.mark.parametrize(
    ("maker", "others"),
    [("fusion(p), kind=kLoop, calls=grow", FUSED), ("gemm(p, p)", "")],
    ids=["fusion", "GEMM"],
)
def test_a_clone_costs_its_time_and_needs_the_slowdown_for_it(maker, others):
    module = idle(maker, others=others)
    assert smallest(module, rewrite="recompute", max_slowdown="2%").rewrites == ()
    result = smallest(module, rewrite="recompute", max_slowdown="3%")
    assert (megabytes(result), result.output.step_us) == (50, 4600)
    assert [(each.kind, each.cost_us, each.added) for each in result.rewrites] == [("recompute", 100, ("kept.remat",))]


def test_a_clone_keeps_only_the_results_that_are_read_and_their_operands():
    """XLA would drop the others after the pass, and then allocate otherwise than we predict."""
    second = f"y = A parameter(1)\n n = A negate(y)\n ROOT r = (A, {BIG}) tuple(n, b)\n}}"
    made = f"""
        p = A parameter(0)
        q = A parameter(1)
        pair = (A, {BIG}) fusion(p, q), kind=kLoop, calls=grow
        small = A get-tuple-element(pair), index=0"""
    body = idle_body("get-tuple-element(pair), index=1").replace("work(kept)", "work(small, kept)")
    module = tiny.module(made + body, FUSED.replace("ROOT ", "").removesuffix("}") + second)
    result = smallest(module, COSTS | {"pair": 100}, rewrite="recompute", max_slowdown="3%")
    fusions = [each for each in result.module.entry.instructions if each.opcode == "fusion"]
    assert [(each.shape.size_bytes, each.operands) for each in fusions] == [(50_001_000, ("p", "q")), (50 * MB, ("p",))]
    assert (megabytes(result), result.output.step_us) == (50, 4600)


def test_an_array_that_was_received_can_wait_in_host_memory():
    received = f"""
        begun = token[] after-all()
        recv = ({BIG}, u32[], token[]) recv(begun), channel_id=1
        got = ({BIG}, token[]) recv-done(recv), channel_id=1"""
    result = smallest(tiny.module(received + idle_body("get-tuple-element(got), index=0")))
    assert (megabytes(result), [each.instruction for each in result.rewrites]) == (50, ["got"])


def test_a_weight_is_gathered_again():
    gather = "all-gather(w), channel_id=1, replica_groups={{0,1}}, dimensions={0}, use_global_device_ids=true"
    module = tiny.module("\n w = f32[6250,1000]{1,0} parameter(0)" + idle_body(gather))
    result = smallest(module, rewrite="recompute", max_slowdown="3%")
    assert (megabytes(result), [each.instruction for each in result.rewrites]) == (50, ["kept"])
    assert smallest(module, rewrite="recompute", max_slowdown="3%", keep_collective_order=True).rewrites == ()


@pytest.mark.parametrize(
    ("maker", "reason"),
    [
        ("work(p)", "gives the same bits twice"),
        ("rng-bit-generator(p), algorithm=rng_philox", "rng-bit-generator is not known to be repeatable"),
        ('gemm(p, p), backend_config={"gemm_backend_config":{"damax_output":true}}', "atomics"),
        ('gemm(p, p), backend_config={"gemm_backend_config":{"beta":1}}', "rounding"),
    ],
)
def test_what_may_give_other_bits_is_left_alone_with_the_reason(maker, reason):
    result = smallest(idle(maker), rewrite="recompute", max_slowdown="50%")
    assert result.rewrites == ()
    assert any(each.instruction == "kept" and reason in each.reason for each in result.refusals)


def test_the_addend_of_a_gemm_keeps_its_last_reader():
    adding = 'custom-call(fall, p, kept), custom_call_target="__cublas$lt$matmul", '
    adding += 'backend_config={"gemm_backend_config":{"beta":1}}'
    module = parse_module(tiny.text("\n p = A parameter(0)" + idle_body().replace("work(fall, kept)", adding)))
    assert smallest(module).rewrites == ()


def test_an_addend_that_is_read_again_goes_to_the_host_once_its_gemm_has_run():
    adding = 'early = A custom-call(p, p, kept), custom_call_target="__cublas$lt$matmul", '
    adding += 'backend_config={"gemm_backend_config":{"beta":1}}'
    body = idle_body().replace("early = A work(kept)", adding)
    module = parse_module(tiny.text("\n p = A parameter(0)" + body))
    result = smallest(module, rewrite="offload", max_slowdown="50%")
    order = tiny.names(result.module)
    assert megabytes(result) == 50
    assert order.index("early") < order.index("kept.store-done")
    stored_first = tiny.permuted(result.module, "kept.store-done early")
    assert "rounding rule" in autoreorder.check(module, stored_first)[0]


def test_nothing_is_computed_again_from_an_operand_that_was_overwritten():
    overwrite = "q = A work(p, early), output_to_operand_aliasing={{}: (0, {})}"
    body = idle_body("gemm(p, p)", between=overwrite).replace("work(early)", "work(q)")
    module = tiny.module("\n given = A parameter(0)\n p = A work(given)" + body)
    assert smallest(module, rewrite="recompute", max_slowdown="50%").rewrites == ()


@pytest.mark.parametrize("barrier", [f"({BIG}, A) opt-barrier(both)", None], ids=["in the hook", "in a final dump"])
def test_barriers_are_looked_through(barrier):
    held = "held" if barrier else "both"
    passed = f"both = ({BIG}, A) tuple(kept, fall)\n" + (f"held = {barrier}\n" if barrier else "")
    passed += f"saved = {BIG} get-tuple-element({held}), index=0\n other = A get-tuple-element({held}), index=1\n"
    body = idle_body().replace("late = A work(fall, kept)", passed + "late = A work(other, saved)")
    assert megabytes(smallest(tiny.module("\n p = A parameter(0)" + body))) == 50


def looped():
    body = "body {\n state = (A) parameter(0)\n p = A get-tuple-element(state), index=0"
    body += idle_body() + "\n ROOT next = (A) tuple(late)\n}\n"
    body += "condition {\n seen = (A) parameter(0)\n ROOT more = pred[] work(seen)\n}"
    entry = "\n given = A parameter(0)\n own = A copy(given)\n first = (A) tuple(own)"
    return tiny.module(entry + "\n ROOT loop = (A) while(first), condition=condition, body=body, trips=3", body)


def test_an_array_in_a_loop_body_moves_in_each_trip():
    result = smallest(looped())
    assert (megabytes(result), result.output.step_us) == (50, result.input.step_us)
    assert [(each.computation, round(each.cost_us, -3)) for each in result.rewrites] == [("body", 6000)]


def test_a_limit_out_of_reach_says_what_rewrites_would_reach():
    with pytest.raises(NoLegalOrderError, match=r"With --rewrite all it fits: 50\.0+ MB, at \+0\.0%"):
        smallest(idle(), rewrite="none", minimize="time", memory_limit="60MB")
    with pytest.raises(NoLegalOrderError, match=r"With --rewrite all, a quick search reaches 50\.0+ MB"):
        smallest(idle(), rewrite="none", minimize="time", memory_limit="40MB")


def test_the_frontier_has_rewritten_points():
    slow = CLUSTER.with_values({"host_gb_per_s": 10})
    points = smallest(idle(), cluster=slow, minimize="time", frontier=True).frontier
    assert [round(each.temporary_bytes / MB) for each in points] == [50, 100]
    assert [round(each.step_us, -2) for each in points] == [4500 + 2900 + 3000, 4500]


def test_more_pinned_memory_than_jax_allows_is_warned_of():
    huge = idle(big="f32[20000,1000000]{1,0}")  # 80 GB, or 74.5 GiB
    result = smallest(huge, COSTS | {"rise": 2e6, "fall": 2e6})
    assert any("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=75 " in each for each in result.warnings)
    assert not any("HOST_MEMORY" in each for each in smallest(idle()).warnings)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"rewrite": "ofload"}, "'ofload' is none of none, all, offload"),
        ({"rewrite": "none,split"}, "none contradicts split"),
        ({"host_memory_limit": "much"}, "host-memory-limit must be none or a size"),
    ],
)
def test_bad_options_are_refused(option, cause):
    with pytest.raises(InputError, match=cause):
        Options(**option)


def test_all_leaves_out_what_may_change_bits():
    assert Options(rewrite="all").rewrite == ("offload", "recompute", "split", "pipeline", "unfill")
    assert Options(rewrite=["All", "split_sums"]).rewrite == (
        "offload",
        "recompute",
        "split",
        "split-sums",
        "pipeline",
        "unfill",
    )


def replayed(module, path):
    options = Options(cluster=CLUSTER)
    return describe(search.run(module, options.goal, options.target, plan=choose_plan(module, read_plans(path))))


def test_a_replay_that_needs_more_than_its_plan_did_is_repacked_at_no_cost_in_time(tmp_path):
    """The plan is made to hold `kept.remat` across `spike`, as if this compile had packed it so."""
    source, path = idle("gemm(p, p)"), tmp_path / "plan.json"
    smallest(source, rewrite="recompute", max_slowdown="3%").save_plan(path)
    plan = json.loads(path.read_text())
    ((key, steps),) = plan["rewritten_sequences"].items()
    *before, spike, drop, fall, clone, late = steps.split()
    plan["rewritten_sequences"][key] = " ".join([*before, clone, spike, drop, fall, late])
    path.write_text(json.dumps(plan))
    assert megabytes(replayed(source, path)) == 50


@pytest.mark.parametrize("make", [idle, looped, lambda: idle("gemm(p, p)")], ids=["offload", "loop", "clone"])
def test_a_plan_replays_its_rewrites_under_other_names(make, tmp_path):
    source = make()
    kinds = "recompute" if "cublas" in format_module(source) else "all"
    result = smallest(source, rewrite=kinds, max_slowdown="3%")
    result.save_plan(tmp_path / "plan.json")
    again = replayed(parse_module(format_module(source).replace("kept", "other")), tmp_path / "plan.json")
    assert megabytes(again) == 50
    assert format_module(again.module) == format_module(result.module).replace("kept", "other")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"instruction": "0123456789"}, "an instruction that this module lacks"),
        ({"readers": [[[3], 0]]}, "kept has no such reader"),
        ({"readers": [[[], 7]]}, "kept has no such reader"),
        ({"kind": "recompute"}, "gives the same bits twice"),
        ({"readers": []}, "the plan is damaged: `stages`"),
    ],
)
def test_a_plan_with_a_wrong_rewrite_is_refused(change, cause, tmp_path):
    smallest(idle()).save_plan(path := tmp_path / "plan.json")
    plan = json.loads(path.read_text())
    plan["stages"][0]["copies"][0] |= change
    path.write_text(json.dumps(plan))
    with pytest.raises(InputError, match=f"plan.json: .*{cause}"):
        replayed(idle(), path)


@pytest.mark.parametrize("seed", range(12))
def test_random_modules_stay_equal_and_within_their_time(seed):
    """They have updates in place, side effects, groups and hints. `tiny.optimize` has each result verified afresh."""
    text, costs = random_module(seed, size=14)
    module = parse_module(text)
    costs = {name: 20 * us for name, us in costs.items()}
    plain = smallest(module, costs, rewrite="none", solver="local-search", max_slowdown="50%")
    result = smallest(module, costs, solver="local-search", max_slowdown="50%")
    assert result.output.step_us <= max(1.5 * result.input.step_us, plain.output.step_us)
    assert result.output.temporary_bytes <= plain.output.temporary_bytes or result.rewrites
    assert autoreorder.check(module, result.module) == []


def test_a_transfer_does_not_count_on_kernels_that_overlap_slows():
    """Beside a collective, `rise` takes 1.2 ms, which would hide the store. By itself it takes 0.6 ms."""
    body = idle_body(between="sent = (A, A) begin(early)").replace("spike =", "come = A finish(sent)\n spike =")
    module = tiny.module("\n p = A parameter(0)" + body.replace("work(rise)", "work(rise, come)"))
    costs = COSTS | {"rise": 600, "sent": 600}
    assert smallest(module, costs, overlap=(1.99, 1.99), rewrite="offload").rewrites == ()
    assert megabytes(smallest(module, costs | {"rise": 1000}, overlap=(1.99, 1.99), rewrite="offload")) == 50
