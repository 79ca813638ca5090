import logging
import socket
import sys

import pytest

import autoreorder.jax
from autoreorder import AutoreorderError
from tests.compiler.support import finish, needs_gpu_compiler, needs_hook, start_python
from tests.manual import example

RANDOM_ORDERS = 8


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    module.config.update("jax_platforms", "cpu")
    logger = logging.getLogger("autoreorder")
    level, handlers = logger.level, logger.handlers[:]
    yield module
    autoreorder.jax.uninstall()
    logger.setLevel(level)
    logger.handlers[:] = handlers


def program(jax):
    return jax.jit(lambda x: (jax.numpy.sort(x) @ x, jax.numpy.sort(-x)))


def test_an_old_jax_is_refused_with_the_reason(jax, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(AutoreorderError, match=r"0\.11\.2 or newer.*lose buffer donation"):
        autoreorder.jax.install()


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
        return sum(message.startswith("jit__lambda") for message in caplog.messages)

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
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot be created"):
        program(jax)(x)


@needs_hook
def test_a_failure_to_register_is_an_error(jax, monkeypatch):
    monkeypatch.delattr("jax._src.lib._xla.register_xla_transform")
    with pytest.raises(AutoreorderError, match="could not register"):
        autoreorder.jax.install()


@needs_hook
@pytest.mark.parametrize("page", ["README.md", "jax.md"])
def test_the_first_example_of_the_docs(jax, page):
    from jax._src import cache_key

    exec(example(page, "install(cluster"), {})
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
ordered = autoreorder.optimize(final).module.entry.instructions
print(json.dumps([opcodes.is_start(each) for each in ordered if opcodes.is_start(each) or opcodes.is_done(each)]))
"""
    are_starts, _ = finish(start_python("-c", example("rules.md", "compute_on") + script))
    assert are_starts == [True, True, False, False]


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
        print(json.dumps([*counts, entries()]))
    """
    assert finish(start_python("-c", script, tmp_path))[0] == [1, 2, 2, 3, 3]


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
    assert ours["step_us"] <= 0.9 * xla["step_us"]
    assert xla["step_us"] - plan["step_us"] >= 0.9 * (xla["step_us"] - ours["step_us"])
    assert max(ours["temporary"], plan["temporary"]) <= 1.02 * xla["temporary"]
    assert ours["aliased"] == plan["aliased"] == xla["aliased"] > 0
    assert log.count("autoreorder: jit_step: reordered") == log.count("autoreorder: jit_step: replayed") == 1


@needs_hook
def test_processes_that_disagree_stop_with_a_clear_message():
    """Both install first, as users do. They agree on the module as it is, and not once it is reordered on one."""
    script = """if True:
        import json, sys, jax, autoreorder.jax
        from autoreorder.compiler import jax_hook
        from tests.compiler.support import hook_bytes
        address, process = sys.argv[1], int(sys.argv[2])
        jax.config.update("jax_cpu_collectives_implementation", None)
        autoreorder.jax.install(check_hosts=True, effort="low", keep_collective_order=True)
        jax.distributed.initialize(
            address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        agreed = bool(jax_hook._active(hook_bytes("pipeline")))
        autoreorder.jax.install(check_hosts=True, effort="low", keep_collective_order=process == 0)
        try:
            jax_hook._active(hook_bytes("pipeline"))
        except autoreorder.AutoreorderError as error:
            print(json.dumps([agreed, str(error)]))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start_python("-c", script, address, process) for process in (0, 1)]
    for number, (agreed, message) in enumerate(finish(process)[0] for process in processes):
        assert agreed
        assert f"processes {number} and {1 - number} would issue its collectives in different orders" in message


@needs_hook
def test_the_timing_script_on_the_cpu(jax, capsys):
    from benchmarks.time_on_gpu import main

    sizes = ["--size=layers=1", "--size=width=128", "--size=batch=1", "--size=sequence=8"]
    assert main(["data_parallel", "--platform=cpu", "--steps=1", *sizes]) == 0
    assert "the results are bit-identical" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["fsdp_tp", "data_parallel", "moe", "pipeline", "offload"])
def test_each_workload_is_a_training_step(jax, name):
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name](jax.devices()[:1], layers=1, **({"stages": 1} if name == "pipeline" else {}))
    weights, momentum, loss = workload.step.eval_shape(*workload.arguments)
    assert jax.tree.map(lambda a: a.shape, (weights, momentum)) == jax.tree.map(
        lambda a: a.shape, workload.arguments[:2]
    )
    assert loss.shape == ()
