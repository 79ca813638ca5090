"""What a job gets with no options, through the real compiler."""

import re

import pytest

import autoreorder
import autoreorder.jax
from tests.compiler.support import TARGET, needs_gpu_compiler

pytestmark = needs_gpu_compiler
GB = 10**9


@pytest.fixture
def steps(jax):
    from tests.compiler import steps

    return steps


@pytest.fixture
def compile_(steps):
    """Returns the executable and its record."""

    def compile_(devices=None, flags=None, **options):
        with autoreorder.jax.install(effort="low", **options) as installed:
            compiled = steps.scanned(devices or steps.gpus()).compile(flags or steps.QUICK)
        return compiled, installed.records[-1]

    return compile_


def described(folder, *replacements):
    text = TARGET.read_text()
    for old, new in replacements:
        text = text.replace(old, new)
    (folder / "gpu_target_config.pbtxt").write_text(text)
    return folder


def test_a_step_is_made_to_fit_a_smaller_gpu_and_xla_leaves_the_result_alone(jax, steps, compile_, tmp_path, caplog):
    small = steps.gpus(gpu_target_config=described(tmp_path, ("85017493504", str(14 * GB))))
    plain = steps.scanned(small).compile(steps.NO_GPU | {"xla_disable_hlo_passes": "rematerialization"})
    compiled, record = compile_(small, steps.NO_GPU | {"xla_dump_to": str(tmp_path / "dump")})
    assert steps.total_bytes(compiled) <= 0.95 * 14 * GB < steps.total_bytes(plain)
    assert autoreorder.check(autoreorder.load(plain), autoreorder.load(compiled), rewrite="all") == []
    assert record["allocated_bytes"] == compiled.memory_analysis().temp_size_in_bytes <= record["limit_bytes"]
    assert record["fits"] is True
    assert (record["target"]["device_bytes"], record["target"]["sources"]["device_bytes"]) == (14 * GB, "read")
    assert re.search(r"jit_step: reordered; step [-+].*%.*offload.*fits: .* of 13.30 GB.*pins .*assumed: ", caplog.text)
    thunks = max((tmp_path / "dump").glob("*thunk_sequence*")).read_text()
    graphs = "".join(body for _, body in re.findall(r"^( *)\d+: kCommandBuffer.*\n((?:\1 +.*\n)*)", thunks, re.M))
    assert "kDynamicSliceFusion" in thunks
    assert jax.__version_info__ >= (0, 12) or "kDynamicSliceFusion" not in graphs


def test_if_nothing_fits_the_job_gets_what_xla_alone_makes(steps, compile_, tmp_path, caplog):
    tiny = steps.gpus(gpu_target_config=described(tmp_path, ("85017493504", str(4 * GB))))
    stock = steps.scanned(tiny).compile(steps.QUICK)
    compiled, record = compile_(tiny)
    assert steps.total_bytes(compiled) == steps.total_bytes(stock)
    assert (record["outcome"], record["fits"]) == ("kept", False)
    assert "does not fit" in caplog.text
    assert "bf16[" in record["warnings"][-1]  # the arrays in the way
    with pytest.raises(autoreorder.AutoreorderError, match="With `strict`"):
        compile_(tiny, strict=True)


def test_xla_has_the_last_word_on_a_rule_that_we_do_not_know(steps, compile_, monkeypatch):
    from autoreorder.job import program

    def add_to_xlas_figure(extra):
        def allocated(executable):
            return executable.get_compiled_memory_stats().temp_size_in_bytes + extra

        monkeypatch.setattr(program, "allocated_bytes", allocated)

    limit = compile_(rewrite="none")[1]["allocated_bytes"] + GB
    add_to_xlas_figure(3 * GB)
    compiled, record = compile_(memory_limit=limit, strict=True)
    assert record["allocated_bytes"] == compiled.memory_analysis().temp_size_in_bytes + 3 * GB <= limit
    assert record["output"]["host_bytes"] > 0
    add_to_xlas_figure(limit)
    with pytest.raises(autoreorder.AutoreorderError, match=f"limit of {limit:,} bytes is not met: XLA allocated"):
        compile_(memory_limit=limit, strict=True)


def test_an_order_that_takes_more_than_xlas_own_after_all_is_not_used(steps, compile_, monkeypatch):
    from autoreorder.job import program

    two = steps.gpus(count=2)
    stock = steps.scanned(two).compile(steps.QUICK).memory_analysis().temp_size_in_bytes
    assert compile_(two)[1]["outcome"] == "reordered"
    real = program.Program.allocated_bytes.fget
    monkeypatch.setattr(
        program.Program, "allocated_bytes", property(lambda p: real(p) + 9 * GB * bool(p.answer.module))
    )
    record = compile_(two, strict=True)[1]
    assert (record["outcome"], record["allocated_bytes"], record["limit_bytes"]) == ("kept", stock, stock)
    assert record["warnings"] == []


def test_what_else_lives_in_the_pool_is_read_and_the_link_is_measured_once_for_an_offload(steps, compile_, monkeypatch):
    measured = steps.pretend_present(monkeypatch.setattr, 40 * GB, in_use=27 << 30, link=14.0)
    roomy = compile_(reserve="1GB")[1]
    assert (roomy["output"]["host_bytes"], measured) == (0, [])
    assert (roomy["target"]["reserve_bytes"], roomy["target"]["sources"]["reserve_bytes"]) == (GB, "stated")
    for _ in ("first", "restart"):
        compiled, record = compile_()
        assert steps.total_bytes(compiled) + (27 << 30) <= 40 * GB
        assert (record["target"]["host_gb_per_s"], record["target"]["sources"]["host_gb_per_s"]) == (14, "measured")
        assert record["target"]["host_bytes"] == int(0.8 * (64 << 30))  # the backend had started without us
    assert re.search(
        "making it fit costs [0-9]+% of the step: .* host link of 14 GB/s.*--remat auto", record["warnings"][0]
    )
    assert (len(measured), record["outcome"]) == (1, "replayed")


def test_a_small_program_is_passed_over_unless_xlas_figure_shows_that_it_does_not_fit(jax, steps):
    def step(x):
        kept = jax.numpy.sin(x @ x.T)
        return jax.numpy.sort(jax.numpy.sort(x.T @ x) @ x.T).sum() + kept @ kept

    sharding = jax.NamedSharding(jax.sharding.Mesh(steps.gpus(), ["d"]), jax.P())
    lowered = jax.jit(step).lower(jax.ShapeDtypeStruct((8192, 8192), "float32", sharding=sharding))
    found = []
    for reserve in ("0", "80GB"):
        with autoreorder.jax.install(effort="low", reserve=reserve) as installed:
            lowered.compile(steps.QUICK)
        found.append((installed.records[0]["input"] is not None, installed.records[0]["fits"]))
    assert found == [(False, True), (True, False)]


def test_a_gpu_that_we_have_no_figures_for_keeps_its_order_and_is_not_called_an_h100(steps, compile_, tmp_path, caplog):
    strange = steps.gpus(count=2, gpu_target_config=described(tmp_path, ("H100 80GB HBM3", "Z9")))
    record = compile_(strange)[1]
    assert (record["outcome"], record["fits"], record["target"]["gpu"]) == ("kept", True, "NVIDIA Z9")
    assert "no figures for this GPU" in caplog.text
    assert "h100" not in f"{caplog.text} {record}".lower()


def test_the_profile_of_automatic_pgle_is_ours_too(steps, compile_):
    two = steps.gpus("dgx-h200", count=2)
    compiled, estimated = compile_(two)
    kernel = re.search(r"^ +%?(\S+) = \S+ fusion\(", compiled.as_text().partition("\nENTRY")[2], re.M)[1]
    profile = f'costs {{ name: "{kernel}" cost_us: 5000000 }}'.encode()
    profiled = compile_(two, steps.QUICK | {"fdo_profile": profile}, strict=True)[1]
    assert estimated["target"]["cluster"] == "dgx-h200"
    assert profiled["input"]["step_us"] > 5e6 > estimated["input"]["step_us"]


def test_state_on_the_host_stays_there_on_absent_gpus():
    from tests.compiler.support import finish, start_python

    script = """if True:
        from jax.sharding import NamedSharding
        import jax, autoreorder.jax
        here = NamedSharding(jax.sharding.Mesh(autoreorder.jax.mock_devices("dgx-b200", 1)[:1], ["d"]), jax.P())
        there = NamedSharding(here.mesh, jax.P(), memory_kind="pinned_host")
        step = jax.jit(lambda x: jax.device_put(x, here) + 1, out_shardings=here.with_memory_kind("pinned_host"))
        memory = step.lower(jax.ShapeDtypeStruct((1000,), "int8", sharding=there)).compile().memory_analysis()
        print([memory.host_argument_size_in_bytes, memory.host_output_size_in_bytes, memory.argument_size_in_bytes])
    """
    assert finish(start_python("-c", script, XLA_FLAGS="--xla_gpu_autotune_level=0"))[0] == [1000, 1000, 0]


def test_a_compile_that_fails_after_the_pass_leaves_its_dump(steps, compile_, monkeypatch, tmp_path):
    from autoreorder.job import compilation

    monkeypatch.setattr(compilation.Compilation, "_agreed_step", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compile_(steps.gpus(count=2), dump_to=tmp_path)
    assert len(list(tmp_path.glob("reordered/*.hook.pb"))) == 1
