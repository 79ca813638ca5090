import re
import sys
from types import ModuleType

import pytest

import autoreorder.jax
from autoreorder import AutoreorderError
from autoreorder.compiler import search
from autoreorder.hlo.streams import MULTI_STREAMING_FLAG
from autoreorder.job import hook as jax_hook
from autoreorder.job.compile_facts import Facts, read_facts
from autoreorder.job.dispatch import Answer
from tests.compiler.support import TARGET, finish, hook_bytes, needs_gpu_compiler, needs_hook, start_python
from tests.manual import REPOSITORY, example

RANDOM_ORDERS = 8
RELEASED_PLAN = REPOSITORY / "tests/released/plan.json"


def program(jax):
    return jax.jit(lambda x: (jax.numpy.sort(x) @ x, jax.numpy.sort(-x)))


def test_an_old_jax_is_refused_with_the_reason(jax, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(AutoreorderError, match=r"0\.11\.2 or newer.*lose buffer donation"):
        autoreorder.jax.install()


@needs_hook
def test_an_old_gpu_plugin_is_refused_with_the_reason(jax, monkeypatch, tmp_path):
    jax.devices()
    (tmp_path / "version.py").write_text('__version__ = "0.10.2"')
    plugin = ModuleType("jax_plugins.xla_cuda12")
    plugin.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, plugin.__name__, plugin)
    monkeypatch.setattr("jax._src.xla_bridge.register_plugin_callbacks", lambda callback: callback(c_api=None))
    with pytest.raises(AutoreorderError, match=r"xla_cuda12 is 0\.10\.2.*lose buffer donation"):
        autoreorder.jax.install()
    del sys.modules["jax_plugins.xla_cuda12.version"]
    assert jax_hook.active() is None


def test_a_missing_jax_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(AutoreorderError, match="JAX cannot be imported"):
        autoreorder.jax.install()


@needs_hook
def test_the_pass_runs_while_it_is_installed_even_on_what_was_compiled_before(jax, caplog):
    x, step = jax.numpy.eye(8), program(jax)

    def lines_logged():
        caplog.clear()
        step(x)
        return sum(
            re.match("jit__lambda(: reordered|: replayed| keeps)", message) is not None for message in caplog.messages
        )

    assert lines_logged() == 0
    with autoreorder.jax.install(minimize="memory", effort="low"):
        assert lines_logged() == 1
        autoreorder.jax.install(minimize="memory", effort="low")
        assert lines_logged() == 1
    jax.clear_caches()
    assert lines_logged() == 1  # the later installation stands
    autoreorder.jax.uninstall()
    assert lines_logged() == 0


@needs_hook
def test_an_error_of_one_host_fails_the_compile(jax, tmp_path):
    x = jax.numpy.eye(8)
    (tmp_path / "file").touch()
    autoreorder.jax.install(minimize="memory", dump_to=tmp_path / "file")
    with pytest.raises(AutoreorderError, match="cannot be created"):
        program(jax)(x)


@needs_hook
def test_ctrl_c_in_a_search_stays_a_keyboard_interrupt(jax):
    def interrupt(_share):
        raise KeyboardInterrupt

    x = jax.numpy.eye(8)
    autoreorder.jax.install(minimize="memory", progress=interrupt)
    with pytest.raises(KeyboardInterrupt):
        program(jax)(x)


@needs_hook
def test_on_the_cpu_it_says_once_why_nothing_is_reordered_and_still_saves_and_names_an_unused_plan(
    jax, caplog, tmp_path
):
    x = jax.numpy.eye(8)
    with autoreorder.jax.install(dump_to=tmp_path, plan=RELEASED_PLAN) as installed:
        program(jax)(x), jax.jit(jax.numpy.sin)(x)
    assert [(each["module"], each["outcome"]) for each in installed.records] == [
        ("jit__lambda", "kept"),
        ("jit_sin", "kept"),
    ]
    assert autoreorder.load(tmp_path).name == "jit__lambda"
    why, unused = caplog.messages
    assert why.startswith("programs for the CPU are not reordered")
    assert unused == "no module was given the order of the plan, which was made for jit_step"


@needs_hook
def test_a_name_that_xla_spells_otherwise_is_still_known_for_its_compile(jax):
    def étape(x):
        return x + 1

    x = jax.numpy.eye(8)
    with autoreorder.jax.install() as installed:
        jax.jit(étape)(x)
    assert ["CPU" in each["reason"] for each in installed.records] == [True]


@needs_hook
def test_the_off_switch(jax, monkeypatch):
    monkeypatch.setenv("AUTOREORDER_DISABLE", "1")
    with autoreorder.jax.install(minimize="memory") as installed:
        program(jax)(jax.numpy.eye(8))
    assert installed.records == []


@needs_hook
def test_the_hook_takes_further_arguments_and_assumes_two_streams_in_a_compile_that_it_cannot_see(jax, monkeypatch):
    seen = []
    autoreorder.jax.install()
    hook = jax_hook.active()
    monkeypatch.setattr(search, "solve", lambda *given: seen.append(given[2].target) or (Answer("kept", ""), None))
    assert hook(hook_bytes("pipeline"), "an argument", of="a later JAX") is None
    assert [target.multi_streaming for target in seen] == [True]


@needs_hook
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, {}),
        ({MULTI_STREAMING_FLAG: True}, {"multi_streaming": True}),
        ({MULTI_STREAMING_FLAG: "True"}, {"multi_streaming": True}),
        ({MULTI_STREAMING_FLAG: "False"}, {}),
        ({"xla_gpu_memory_limit_slop_factor": "500"}, {"slop_factor": 500}),
        ({"xla_gpu_enable_nccl_user_buffers": True}, {"user_buffers": True}),
        ({"xla_gpu_experimental_enable_nccl_symmetric_buffers": "true"}, {"user_buffers": True}),
        (
            {"xla_gpu_experimental_temp_buffer_mode": "TEMPS_MAY_SHARE_OUTPUTS"},
            {"temp_buffer_mode": "TEMPS_MAY_SHARE_OUTPUTS"},
        ),
        ({"xla_gpu_pgle_profile_file_or_directory_path": "profiles"}, {"profile_path": "profiles"}),
        ({"xla_disable_hlo_passes": "dce,rematerialization"}, {"rematerializes": False}),
    ],
)
def test_the_options_of_a_compile_are_read(jax, own, expected):
    from jax._src.compiler import get_compile_options

    facts = read_facts("gpu", "", get_compile_options(1, 1, env_options_overrides=own))
    mode = "ISOLATE_TEMPS_FROM_NON_DONATED_OUTPUTS" if jax.__version_info__ >= (0, 12, 2) else ""
    assert facts == Facts(
        "gpu", "", **{"multi_streaming": False, "slop_factor": 95, "temp_buffer_mode": mode} | expected
    )


@needs_hook
def test_xla_flags_are_read_as_xla_read_them_and_a_compile_overrides_them(tmp_path):
    script = f"""if True:
        import json, os
        from jax._src.compiler import get_compile_options
        from autoreorder.job.compile_facts import read_facts
        def facts(**own):
            return list(vars(read_facts("", "", get_compile_options(1, 1, env_options_overrides=own))).values())[2:5]
        found = [facts(), facts({MULTI_STREAMING_FLAG}=False)]
        os.environ["XLA_FLAGS"] = ""  # too late for XLA
        print(json.dumps([*found, facts()]))
    """
    flags = f"--{MULTI_STREAMING_FLAG} --xla_gpu_memory_limit_slop_factor=80 --xla_disable_hlo_passes=rematerialization"
    (tmp_path / "flags").write_text(flags)
    found, _ = finish(start_python("-c", script, XLA_FLAGS=str(tmp_path / "flags")))
    assert found == [[True, 80, False], [False, 80, False], [True, 80, False]]


@needs_hook
def test_a_failure_to_register_is_an_error(jax, monkeypatch):
    monkeypatch.delattr("jax._src.lib._xla.register_xla_transform")
    with pytest.raises(AutoreorderError, match="could not register"):
        autoreorder.jax.install()


@needs_hook
def test_the_example_of_the_docs(jax):
    from jax._src import cache_key

    exec(example("run.md", "autoreorder.jax.install("), {})
    assert "autoreorder" in cache_key.custom_hook()


@needs_gpu_compiler
def test_the_stream_example_of_the_docs_overlaps_the_call_and_the_collective():
    script = """
import json, autoreorder, autoreorder.jax
from autoreorder.hlo import opcodes
from autoreorder.hlo.text_reader import parse_module
from benchmarks.xla_gpu import absent_gpus, compile_workload
from benchmarks.workloads import Workload
mesh, spec = jax.sharding.Mesh(absent_gpus(1), ["fsdp"]), jax.P("fsdp")
array = jax.ShapeDtypeStruct((8192, 1024), "float32", sharding=jax.NamedSharding(mesh, spec))
sharded = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec))
with autoreorder.jax.install():
    final = parse_module(compile_workload(Workload(sharded, (array, array))).as_text())
print(json.dumps([each.opcode for each in final.entry.instructions if each.opcode not in opcodes.VIEWS]))
"""
    kinds, _ = finish(start_python("-c", example("rules.md", "compute_on") + script))
    assert [kind.replace("async-", "call-") for kind in kinds] == ["call-start", "all-gather", "call-done"]


@needs_gpu_compiler
def test_each_compile_is_searched_under_its_own_flags_and_pool(jax, monkeypatch):
    from tests.compiler import gpu_job

    seen = []
    monkeypatch.setattr(search, "solve", lambda *given: seen.append(given[2].target) or (Answer("kept", ""), None))
    autoreorder.jax.install()
    for flags, fraction in (({}, ""), ({MULTI_STREAMING_FLAG: True}, "0.5")):
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", fraction)
        gpu_job.lowered(TARGET).compile(gpu_job.FLAGS | flags)
    shares = [round(each.pool_bytes / each.device_bytes, 3) for each in seen]
    assert (shares, [each.multi_streaming for each in seen]) == ([0.95, 0.5], [False, True])
    assert (seen[0].jax_version, seen[0].rematerializes) == (jax.__version__, False)


@needs_hook
def test_a_cpu_job_with_rewrites_gives_the_plain_result(jax):
    def loss(weights, x):
        for w in weights:
            x = jax.numpy.tanh(x @ w)
        return (x**2).sum()

    arguments = [jax.numpy.eye(256) / 2] * 6, jax.numpy.ones((2048, 256))
    plain = jax.jit(jax.grad(loss))(*arguments)
    with autoreorder.jax.install(rewrite="all", memory_limit="7MB", effort="low") as installed:
        ours = jax.jit(jax.grad(loss))(*arguments)
    assert installed.records[0]["output"]["host_bytes"] == 0
    assert all((a == b).all() for a, b in zip(plain, ours, strict=True))


@needs_hook
def test_a_host_that_refuses_an_entry_of_jaxs_cache_does_not_wait_for_the_others_autotuning(jax, monkeypatch):
    from jax._src import compiler

    from autoreorder.job import jax_cache

    seen, compile_ = [], compiler.backend_compile_and_load

    def spy(backend, module, executable_devices, options, host_callbacks):
        seen.append(dict(options.env_option_overrides).get("xla_gpu_shard_autotuning"))
        return compile_(backend, module, executable_devices, options, host_callbacks)

    lowered = jax.jit(jax.numpy.sin).lower(1.0)
    stored = lowered.compile().runtime_executable()
    monkeypatch.setattr(compiler, "backend_compile_and_load", spy)
    monkeypatch.setattr(compiler, "_get_cache_key", lambda *_, **__: "key")
    monkeypatch.setattr(compiler, "_cache_read", lambda *_: (stored, 1))
    monkeypatch.setattr(jax_cache, "accept", lambda *_: "it no longer fits")
    with autoreorder.jax.install():
        assert float(jax.jit(jax.numpy.sin)(0.0)) == 0
    assert seen == [False]


@needs_hook
def test_the_persistent_cache_does_not_go_around_the_pass(tmp_path):
    script = """if True:
        import json, sys, jax, numpy, autoreorder.jax
        from pathlib import Path
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        def entries():
            jax.jit(jax.numpy.sort)(numpy.ones(8))
            return len(list(Path(sys.argv[1]).iterdir()))
        counts = [entries()]
        for effort in ("low", "low", "high"):
            with autoreorder.jax.install(effort=effort):
                counts.append(entries())
        with autoreorder.jax.install(effort="low", dump_to=sys.argv[2], strict=True) as installed:
            counts.append(entries())
        with autoreorder.jax.install(effort="low", only="sort"):
            jax._src.cache_key.custom_hook = lambda: ""  # a job's own
            counts.append(entries())
        print(json.dumps([[*counts, entries()], installed.records[0]["outcome"]]))
    """
    found, log = finish(start_python("-c", script, tmp_path / "cache", tmp_path / "dump"))
    assert found == [[1, 2, 2, 3, 3, 4, 4], "replayed"]
    assert "a program from JAX's compilation cache is not saved" in log


@needs_hook
def test_results_on_the_cpu_are_bit_identical_under_every_legal_order_and_only_those():
    found, _ = finish(start_python("-m", "tests.compiler.cpu_orders", RANDOM_ORDERS))
    for each in found.values():
        assert (each["ours_wrong"], each["random_wrong"]) == (0, 0)
        assert each["distinct_orders"] > RANDOM_ORDERS // 2
    assert found["in_place"]["wrong_without_hazards"] > 0
    assert found["scanned"]["wrong_without_hazards"] > 0


@needs_gpu_compiler
def test_through_the_gpu_compiler(tmp_path):
    found, log = finish(start_python("-m", "tests.compiler.gpu_compiles", tmp_path, "fsdp_tp", "low", "layers=1"))
    xla, ours, plan = found["xla"], found["ours"], found["plan"]
    assert ours["step_us"] <= 0.93 * xla["step_us"]
    assert xla["step_us"] - plan["step_us"] >= 0.9 * (xla["step_us"] - ours["step_us"])
    assert max(ours["temporary"], plan["temporary"]) <= 1.001 * xla["temporary"]
    assert ours["aliased"] == plan["aliased"] == xla["aliased"] > 0
    assert log.count("autoreorder: jit_step: reordered") == log.count("autoreorder: jit_step: replayed") == 1


@pytest.mark.parametrize("name", ["fsdp_tp", "data_parallel", "moe", "pipeline", "offload"])
def test_each_workload_is_a_training_step(jax, name):
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name](jax.devices()[:1], layers=1, **({"stages": 1} if name == "pipeline" else {}))
    weights, momentum, loss = workload.step.eval_shape(*workload.arguments)
    assert jax.tree.map(lambda a: a.shape, (weights, momentum)) == jax.tree.map(
        lambda a: a.shape, workload.arguments[:2]
    )
    assert loss.shape == ()
