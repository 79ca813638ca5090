"""The fastest step that fits: what it may cost, which rewrites it keeps, and what is said when there is none."""

import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

import autoreorder
from autoreorder import NoLegalOrderError, ReorderPass, search, verify
from autoreorder.goal import Goal
from autoreorder.options import Options, Use
from autoreorder.report.describe import describe
from autoreorder.report.verdicts import result_verdict
from autoreorder.rewrites.candidates import OFFLOAD
from autoreorder.search.take_back import needless, resized
from cost_models import load_cluster
from tests import tiny
from tests.compiler.support import hook_bytes
from tests.search.test_rewrite_option import CLUSTER, COSTS, MB, idle

SLOW = CLUSTER.with_values({"host_gb_per_s": 10})


def layers(megabytes):
    """Each layer keeps an array for the way back, and `spike` of 50 MB stands between. Each kernel takes 1 ms."""
    lines, count = ["h0 = A parameter(0)"], len(megabytes)
    for at, size in enumerate(megabytes):
        lines += [f"kept{at} = f32[{250 * size},1000]{{1,0}} work(h{at})", f"h{at + 1} = A work(kept{at})"]
    lines += [f"spike = f32[12500,1000]{{1,0}} work(h{count})", f"g{count} = A work(spike)"]
    lines += [f"g{at} = A work(g{at + 1}, kept{at})" for at in reversed(range(count))]
    return tiny.module("\n" + "\n".join(lines)), {line.split()[0]: 1000 for line in lines[1:]}


def fit(megabytes, limit=None, **options):
    limits = {"memory_limit": limit} if limit else {}
    return tiny.optimize(*layers(megabytes), **{"rewrite": "all", "cluster": SLOW, "effort": "low"} | limits | options)


def sizes(seed):
    return [random.Random(seed * 4 + at).choice((10, 20, 30, 40)) for at in range(4)]


def test_only_what_the_limit_needs_is_offloaded():
    """Of 80 MB, 9 must go. The first array crosses the link in 1 ms each way, which the other layers hide."""
    result = fit([10, 10, 10], 71 * MB)
    assert ([each.instruction for each in result.rewrites], result.output.step_us) == (["kept0"], result.input.step_us)
    assert "choice of rewrites" in result_verdict(result)


@pytest.mark.parametrize("seed", range(2))
def test_a_looser_limit_is_not_slower_and_no_fit_beats_a_bound(seed):
    megabytes = sizes(seed)
    results = [fit(megabytes, (51 + sum(megabytes) * part // 4) * MB) for part in (1, 2, 3)]
    times = [each.output.step_us for each in results]
    assert times == sorted(times, reverse=True)
    assert all(each.lower_bound_us <= each.output.step_us for each in results)
    assert results[-1].lower_bound_us <= results[-1].input.step_us


def test_a_narrow_miss_does_not_fall_back_on_a_far_smaller_and_slower_step():
    """The first fit misses by 1%. A limit of 4.52 MB is met for 19% more time, so this one must cost less."""
    module = autoreorder.load(Path(__file__).parent / "modules" / "few_arrays.hlo.xz")
    cluster = load_cluster("dgx-h100").with_values({"host_gb_per_s": 64, "host_duplex_efficiency": 1})
    result = autoreorder.optimize(module, cluster=cluster, rewrite="all", memory_limit=5_608_625, jax_version="0.11.2")
    assert result.output.step_us < 1.19 * result.input.step_us


@pytest.mark.parametrize("seed", range(2))
def test_a_limit_is_met_at_no_more_cost_wherever_the_least_memory_meets_it(seed):
    smallest = fit(sizes(seed), minimize="memory", max_slowdown="30%").output
    assert smallest.host_bytes
    assert fit(sizes(seed), smallest.temporary_bytes).output.step_us <= smallest.step_us


def test_a_rewrite_is_taken_back_where_there_is_room_for_its_array():
    known = fit([10, 20], minimize="memory", max_slowdown="inf")
    smallest = search.run(known.source, known.goal, known.target, known.explanations[0].profile).best
    assert sorted(each.size_bytes for each in smallest.rewritten.rewrites) == [10 * MB, 20 * MB]
    assert not needless(smallest, 51 * MB)
    fewer = resized(smallest, needless(smallest, 61 * MB))
    assert ([each.instruction for each in fewer.rewritten.rewrites], round(fewer.peak / MB)) == (["kept1"], 60)


def test_the_slowdown_bounds_what_a_fit_may_cost():
    """Of the 5 ms that each copy takes, 2.1 and 2 are hidden: 5.9 ms are added to 4.5."""
    options = {"rewrite": "all", "cluster": SLOW, "memory_limit": "51MB", "effort": "low"}
    assert tiny.optimize(idle(), COSTS, max_slowdown="140%", **options).output.step_us == pytest.approx(10400, rel=0.01)
    with pytest.raises(NoLegalOrderError, match=r"is 13\d\.\d% slower than the input, and max-slowdown allows 100\.0%"):
        tiny.optimize(idle(), COSTS, max_slowdown="100%", **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (
            {"memory_limit": "40MB"},
            r"provably impossible.*\(f32\[12500,1000\], 50.*(needs it|it alone is over the limit).*in tiles",
        ),
        (
            {"memory_limit": "60MB", "host_memory_limit": "1MB"},
            r"kept \(.*from model.py:7\), as the host's 1.00 MB have no room.*--host-memory-limit",
        ),
        ({"memory_limit": "60MB", "rewrite": "recompute"}, r"model.py:7\), as nothing says.*same bits.*--remat auto"),
    ],
)
def test_a_limit_out_of_reach_names_the_arrays_why_they_stay_and_the_remedy(options, said):
    with pytest.raises(NoLegalOrderError, match=said):
        tiny.optimize(idle(), COSTS, **{"rewrite": "all", "cluster": CLUSTER, "effort": "low"} | options)


def test_where_nothing_fits_no_time_is_spent_in_vain():
    outcome = search.run(idle(), Goal(memory_limit=40 * MB, rewrite=(OFFLOAD,), effort="low"), tiny.target())
    assert outcome.missed.time > outcome.baseline.start.time == outcome.best.time
    assert outcome.missed.allocation.most_bytes < 51 * MB


def test_only_the_rewrite_that_the_verifier_refuses_is_dropped_and_a_warning_says_so(monkeypatch):
    def judge(before, after, rules=None, find_faults=verify.find_faults):
        is_moved = any(each.name.startswith("kept1.") for each in after.entry.instructions)
        return ["a planted doubt"] if is_moved else find_faults(before, after, rules)

    monkeypatch.setattr(verify, "find_faults", judge)
    result = fit([10, 10, 10], minimize="memory", max_slowdown="100%")
    assert sorted(each.instruction for each in result.rewrites) == ["kept0", "kept2"]
    (warning,) = [each for each in result.warnings if "verifier" in each]
    assert "kept1 is left as it is" in warning
    assert "a planted doubt" in warning


@pytest.mark.parametrize(("device_mb", "offloaded_mb"), [(200, 0), (80, 50)])
def test_in_a_job_a_step_is_rewritten_only_if_it_does_not_fit(device_mb, offloaded_mb):
    target = tiny.target(for_pass=True, rematerializes=False, device_bytes=device_mb * MB)
    result = describe(search.run(idle(), Options.of(Use.PASS, {"effort": "low"}).job_goal, target))
    assert result.output.host_bytes == offloaded_mb * MB
    assert result.device.fits(result.output.temporary_bytes)


def test_the_pass_the_library_and_a_replay_agree(tmp_path):
    data = hook_bytes("pipeline")
    limit = autoreorder.analyze(autoreorder.load(data)).temporary_bytes * 9 // 10
    options = {"rewrite": "all", "memory_limit": limit, "effort": "low"}
    result = autoreorder.optimize(autoreorder.load(data), **options)
    result.save_plan(tmp_path / "plan.json")
    for reorder in (ReorderPass(**options), ReorderPass(plan=tmp_path / "plan.json", strict=True)):
        assert reorder(data)
        assert reorder.records[-1]["output"]["step_us"] == pytest.approx(result.output.step_us, rel=0.005)


def test_a_pickled_result_is_read_without_a_compiler_and_still_explains_itself():
    result = fit([10, 10, 10], 71 * MB)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).output.host_bytes, 'numba' in sys.modules)"
    read = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(result), capture_output=True, check=True)
    assert read.stdout.split() == [b"10000000", b"False"]
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()
