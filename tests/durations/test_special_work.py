"""Work whose time does not follow from its bytes: scatters, XLA's own all-reduce, the host's CPUs, declared kernels."""

import pickle

import pytest

from autoreorder.durations.table import WorkKind
from cost_models import CostModelError, attention_us, format_cluster, gemm_us, load_cluster
from tests.durations.samples import GPU, module_of, priced

COMBINERS = """
sum { a = TYPE[] parameter(0)\n b = TYPE[] parameter(1)\n ROOT c = TYPE[] add(a, b) }
last { a = TYPE[] parameter(0)\n ROOT b = TYPE[] parameter(1) }
"""


def scatter(dtype="bf16", combiner="sum", rows=4096, extra=""):
    body = f"""table = TYPE[32000,64] parameter(0)\n at = s32[{rows},1] parameter(1)
    rows = TYPE[{rows},64] parameter(2)
    gradient = TYPE[32000,64] scatter(table, at, rows), to_apply={combiner}{extra}"""
    return priced(module_of(body.replace("TYPE", dtype), COMBINERS.replace("TYPE", dtype)))[0]


def test_a_scatter_warns_only_if_its_floating_point_updates_may_collide():
    (warning,) = scatter().warnings
    assert "a scatter that combines floating-point numbers" in warning
    assert "the longest is gradient" in warning
    for harmless in (scatter("s32"), scatter(combiner="last"), scatter(rows=8), scatter(extra=", unique_indices=true")):
        assert harmless.warnings == ()


@pytest.mark.parametrize(("size_bytes", "passes", "read_bytes"), [(200_000, 1, 1_400_000), (800_000, 2, 1_400_000)])
def test_xlas_own_all_reduce_pays_barriers_and_no_nccl_launch(size_bytes, passes, read_bytes):
    array = f"s8[{size_bytes}]"
    fused = f"fused {{ p = {array} parameter(0)\n r = {array} all-reduce(p), replica_groups={{{{0,1,2,3,4,5,6,7}}}} }}"
    config = 'backend_config={"fusion_backend_config":{"kind":"__triton_collective"}}'
    body = f"""p = {array} parameter(0)\n s = (({array}), {array}) fusion-start(p), kind=kCustom, calls=fused, {config}
    d = {array} fusion-done(s)"""
    cluster = GPU.with_values({"nvlink_gb_per_s": 100, "nvlink_efficiency": 1})
    own_copy_us = size_bytes / 210_000
    expected = passes * 1.5 + read_bytes / 100_000 + own_copy_us
    assert priced(module_of(body, fused), cluster)[1] == {"s": pytest.approx(expected, abs=1e-3)}


@pytest.mark.parametrize(("space", "copies_us"), [("", 2 * 100), (":S(5)", 0)])
def test_work_on_the_host_pays_for_its_copies_and_the_cpus(space, copies_us):
    array = f"f32[250000]{{0{space}}}"
    body = f"""p = {array} parameter(0)
    s = (({array}), {array}, u32[]) custom-call-start(p), custom_call_target="HostExecute", called_computations={{cpu}}
    d = {array} custom-call-done(s)"""
    cluster = GPU.with_values({"host_gb_per_s": 10, "host_efficiency": 1, "host_sync_us": 20, "cpu_gb_per_s": 2})
    table, durations = priced(
        module_of(body, "cpu { x = f32[250000] parameter(0)\n y = f32[250000] sine(x) }"), cluster
    )
    assert durations == {"s": 20 + 2 * 5 + copies_us + 1000}
    assert "HostExecute runs on the host" in table.warnings[0]


def opaque(result, *operands, kinds):
    parameters = "\n".join(f"p{at} = {shape} parameter({at})" for at, shape in enumerate(operands))
    names = ", ".join(f"p{at}" for at in range(len(operands)))
    call = f'k = {result} custom-call({names}), custom_call_target="mine", metadata={{op_name="jit(f)/moe/gmm"}}'
    return priced(module_of(f"{parameters}\n{call}"), GPU.with_values({"custom_call_kinds": kinds}))


@pytest.mark.parametrize("layout", ["2,4096,{},128", "2,{},4096,128"])
def test_declared_attention_follows_its_shapes(layout):
    query, key = (f"bf16[{layout.format(heads)}]" for heads in (32, 8))
    table, durations = opaque(query, query, key, key, kinds={"mi*": "Causal attention backward"})
    expected = attention_us(GPU, 2, 32, 4096, 4096, 128, causal=True, backward=True)
    assert (durations, table.warnings) == ({"k": pytest.approx(expected, abs=1e-3)}, ())
    assert table.flops == {WorkKind.ATTENTION: 8 * 2 * 32 * 4096 * 2048 * 128}


@pytest.mark.parametrize(
    "shapes",
    [
        ("bf16[8192,4096]", "bf16[8192,2048]", "bf16[2048,4096]"),
        ("bf16[8192,4096]", "bf16[2048,8192]", "bf16[4096,2048]"),
        ("bf16[8192,4096]", "s32[8,1]", "bf16[8192,2048]", "bf16[2,2048,4096]"),  # grouped, with its sizes first
    ],
)
def test_a_declared_gemm_may_be_named_by_its_operation(shapes):
    table, durations = opaque(*shapes, kinds={"*/gmm": "gemm"})
    assert durations["k"] == pytest.approx(gemm_us(GPU, 8192, 4096, 2048), rel=0.05)  # a second expert adds bytes
    assert pickle.loads(pickle.dumps(table)).flops == {WorkKind.GEMM: 2 * 8192 * 4096 * 2048}


def test_a_declaration_that_does_not_fit_says_so(tmp_path):
    assert "declared as gemm, but has other shapes" in opaque("f32[8]", "f32[8]", kinds={"mine": "gemm"})[0].warnings[0]
    with pytest.raises(CostModelError, match="causal-attention"):
        GPU.with_values({"custom_call_kinds": {"mine": "flash"}})
    declared = load_cluster().with_values({"custom_call_kinds": {"mine": "gemm"}})
    (tmp_path / "c.toml").write_text(format_cluster(declared))
    assert load_cluster(tmp_path / "c.toml") == declared
