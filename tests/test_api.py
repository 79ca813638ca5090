import threading

import pytest

import autoreorder
from autoreorder.sizes import format_size, parse_size
from cost_models import load_cluster
from tests import tiny
from tests.hlo.samples import dump

ENTRY = "\n x = A parameter(0)\n sent = A gather(x)\n busy = A work(x)\n ROOT use = A work(sent, busy)"
COSTS = {"sent": 10, "busy": 10, "use": 1}


def test_the_public_names():
    assert set(autoreorder.__all__) == {
        *("load", "save", "optimize", "analyze", "check", "ReorderPass"),
        *("Module", "Result", "Analysis", "Figures", "AutoreorderError", "InputError", "NoLegalOrderError"),
    }
    assert all(getattr(autoreorder, name) for name in autoreorder.__all__)
    assert autoreorder.__getattr__("jax").__all__ == ["install", "mock_devices", "uninstall"]


def test_load_optimize_save_and_check(tmp_path, capfd):
    (tmp_path / "in.hlo").write_text(tiny.text(ENTRY))
    source = autoreorder.load(tmp_path / "in.hlo")
    result = tiny.with_profile(autoreorder.optimize, source, COSTS)
    assert (result.input, result.output) == (
        autoreorder.Figures(21, 10, 2024, live_bytes=2000),
        autoreorder.Figures(11, 0, 2536, live_bytes=2000),
    )
    assert (result.lower_bound_us, result.gap, result.memory_limit_bytes, result.interrupted) == (11, 0, 2536, False)
    autoreorder.save(result.module, tmp_path / "out.hlo.gz")
    assert autoreorder.check(source, autoreorder.load(tmp_path / "out.hlo.gz")) == []
    assert tiny.format_module(source) == tiny.text(ENTRY)
    assert capfd.readouterr() == ("", "")


def test_analyze():
    analysis = tiny.analyze(tiny.module(ENTRY), COSTS)
    assert (analysis.step_us, analysis.lower_bound_us, analysis.gap) == (21, 11, pytest.approx(10 / 11))


def test_the_default_cluster_is_dgx_h100_by_name_or_as_an_object():
    source = tiny.module(ENTRY)
    assert autoreorder.analyze(source) == autoreorder.analyze(source, cluster=load_cluster("dgx-h100"))


def test_a_search_that_is_stopped_at_once_gives_a_legal_order():
    (stop := threading.Event()).set()
    result = tiny.optimize(tiny.module(ENTRY), COSTS, stop=stop)
    assert result.interrupted
    assert result.output.step_us <= result.input.step_us


@pytest.mark.parametrize(
    "option",
    [
        {"cluster": "nowhere"},
        {"profile": "nowhere"},
        {"memory_limit": -1},
        {"memory_limit": float("nan")},
        {"minimize": "money"},
        {"effort": "extreme"},
        {"solver": "oracle"},
        {"time_limit": -1},
        {"max_in_flight": 1.5},
        {"force_sync": "gossip"},
        {"rewrite": True},
        {"trip_count": 80},
        {"trip_count": [("while.1",)]},
        {"keep_collective_order": "false"},
    ],
    ids=str,
)
def test_a_bad_option_is_an_input_error(option):
    with pytest.raises(autoreorder.InputError):
        autoreorder.optimize(tiny.module(ENTRY), **option)


def test_load_takes_text_and_refuses_what_is_neither_text_nor_a_file():
    assert autoreorder.load(source=tiny.text(ENTRY)).name
    with pytest.raises(autoreorder.InputError, match="cannot be read: File name too long"):
        autoreorder.load("x" * 5000)


def test_a_path_in_place_of_a_module_says_what_to_do():
    with pytest.raises(TypeError, match=r"expected a module from autoreorder\.load"):
        autoreorder.optimize("step.hlo")


@pytest.mark.parametrize("name", ["jax0.11.2_gpu_fsdp", "jax0.6.2_gpu_fsdp"])
def test_text_and_proto_of_one_module_give_the_same_result(name, tmp_path):
    text, proto = (autoreorder.load(dump(f"{name}.{form}")) for form in ("txt", "hlo.pb"))
    results = [autoreorder.optimize(each, effort="low") for each in (text, proto)]
    assert (results[0].input, results[0].output) == (results[1].input, results[1].output)
    autoreorder.save(results[1].module, tmp_path / "out.pb")
    written = autoreorder.load(tmp_path / "out.pb")
    assert tiny.names(written) == tiny.names(results[0].module)
    assert autoreorder.check(proto, written) == []


@pytest.mark.parametrize(
    ("text", "size"),
    [("40GB", 40 * 10**9), ("37.5 GiB", 75 * 2**29), ("4e10", 40 * 10**9), ("2k", 2000), ("1_000 bytes", 1000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_sizes_are_shown_in_powers_of_1000():
    assert [format_size(size) for size in (999, 1500, 40 * 10**9)] == ["999 B", "1.50 kB", "40.00 GB"]


def test_slips_in_the_arguments_are_named():
    with pytest.raises(TypeError, match="a cluster is a preset's name, a path or a Cluster, not dict"):
        autoreorder.analyze(tiny.module("\n ROOT x = A parameter(0)"), cluster={"gpu": "H100"})
