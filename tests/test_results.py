"""The library gives all that the command shows."""

import inspect
import json
import pickle
import re
from dataclasses import replace

import pytest

import autoreorder
from autoreorder.options import Options, Use, keywords
from tests import tiny
from tests.report.explain import samples
from tests.report.explain.samples import printed_json


def solved(sample, **options):
    return tiny.optimize(tiny.module(sample.entry, sample.others), sample.costs, **options)


def test_a_result_survives_pickling_whole(tmp_path):
    result = solved(samples.LOOP, frontier=True)
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.input, copy.output, copy.frontier) == (result.input, result.output, result.frontier)
    assert (copy.waits, copy.peak, copy.robustness) == (result.waits, result.peak, result.robustness)
    for each, name in ((result, "result"), (copy, "copy")):
        each.save_report(tmp_path / f"{name}.html")
        each.save_plan(tmp_path / f"{name}.json")
        autoreorder.save(each.module, tmp_path / f"{name}.hlo")
    for suffix in ("html", "json", "hlo"):
        assert (tmp_path / f"copy.{suffix}").read_bytes() == (tmp_path / f"result.{suffix}").read_bytes()


def test_an_analysis_has_the_waits_and_the_json_of_the_command(tmp_path, capsys):
    module, _, profile, *_ = arguments = samples.POOR_ORDER.save(tmp_path)
    analysis = autoreorder.analyze(autoreorder.load(module), profile=profile, overlap="free")
    analysis = pickle.loads(pickle.dumps(analysis))
    assert [wait.name for wait in analysis.waits] == ["move"]
    assert sorted(buffer.name for buffer in analysis.peak.buffers) == ["move", "side"]
    assert json.loads(analysis.to_json()) == printed_json(capsys, "analyze", *arguments)


def test_a_limit_out_of_reach_carries_the_lowest_peak_and_the_floor():
    """Two arrays of 1,000 bytes are alive at once, and one of them fits in the result's buffer."""
    with pytest.raises(autoreorder.NoLegalOrderError) as caught:
        solved(samples.CHAIN, memory_limit=900, jax_version="0.12.1")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.lower_bound_bytes == error.lowest_bytes == 1000


def test_each_door_takes_the_same_options():
    for door, use in ((autoreorder.optimize, Use.OPTIMIZE), (autoreorder.ReorderPass, Use.PASS)):
        assert keywords(use).keys() <= inspect.signature(door).parameters.keys()
    offline_only = {"jax_version", "time_limit", "ignore_groups", "tokens_per_step", "model_flops"}
    assert keywords(Use.OPTIMIZE).keys() - keywords(Use.PASS).keys() == offline_only
    with pytest.raises(TypeError, match="'time_limit'"):
        autoreorder.ReorderPass(time_limit=1)


def test_the_digest_follows_contents_and_not_spellings(tmp_path):
    (path := tmp_path / "cluster.toml").write_text('extends = "dgx-h100"\nnic_gbit_per_gpu = 400\n')
    fast = Options(cluster=path, memory_limit="40GB", force_sync="all_gather, all-reduce")
    assert fast.digest() == Options(cluster=path, memory_limit=4e10, force_sync=["all-reduce", "all-gather"]).digest()
    path.write_text('extends = "dgx-h100"\nnic_gbit_per_gpu = 25\n')
    assert replace(fast, cluster=path).digest() != fast.digest()


def test_the_package_has_a_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", autoreorder.__version__)


def test_in_a_job_what_is_not_stated_is_left_open():
    def goal(**given):
        found = Options.of(Use.PASS, given).job_goal
        return found.memory_limit, bool(found.rewrite), found.rewrites_only_to_fit, found.host_memory_limit

    assert goal() == ("fit", True, True, "pool")
    assert goal(memory_limit="input", rewrite="none", host_memory_limit=None) == ("input", False, False, None)
    assert goal(remat="auto") == ("device", True, False, "pool")
    assert goal(remat="auto", memory_limit=9, rewrite="none") == (9, False, False, "pool")


def test_a_release_of_jax_and_a_reserve_as_users_type_them():
    assert [Options(jax_version=each).jax_version for each in ("0.11", " v0.12.2", None)] == ["0.11.0", "0.12.2", ""]
    assert Options(reserve="2GB").target.reserve_bytes == 2 * 10**9
    with pytest.raises(autoreorder.InputError, match="jax-version must be a release"):
        Options(jax_version="newest")
