import json

import pytest

from autoreorder.hlo.reader import read_module
from cost_models import attention_us, collective_cost, gemm_us, host_copy_us
from tests.durations.samples import DUMPS, GPU, module_of, priced

BIG, ROW = "f32[100,250000]", "f32[1,250000]"  # 100 MB and 1 MB
PARAMETERS = f"big = {BIG} parameter(0)\n row = {ROW} parameter(1)\n i = s32[] parameter(2)\n"
SLICE = f"{ROW} dynamic-slice(big, i, i), dynamic_slice_sizes={{1,250000}}"


def near(us):
    return pytest.approx(us, rel=1e-3, abs=2e-3)


def us_of(line, parameters=PARAMETERS, callees="", cluster=GPU):
    return priced(module_of(f"{parameters} x = {line}", callees), cluster)[1].get("x", 0)


def parameters_of(*shapes):
    return "".join(
        f"{name} = {shape} parameter({number})\n"
        for number, (name, shape) in enumerate(zip("abc", shapes, strict=False))
    )


@pytest.mark.parametrize(
    ("shape", "body", "megabytes"),
    [
        (BIG, f"r = {BIG} add(big, big)", 200),
        (ROW, f"r = {SLICE}", 2),
        (BIG, f"r = {BIG} dynamic-update-slice(big, row, i, i)", 2),
        (BIG, f"r = {BIG} scatter(big, i, row)", 3),
        (ROW, f"r = {ROW} gather(big, i)", 2),
    ],
)
def test_bytes_are_the_same_fused_or_not(shape, body, megabytes):
    assert us_of(body.removeprefix("r = ")) == near(megabytes)
    unused_row = 1 if "add" in body else 0  # a fusion with no slices reads all that it is given
    fused = us_of(f"{shape} fusion(big, row, i), kind=kLoop, calls=f", callees=f"f {{ {PARAMETERS} {body} }}")
    assert fused == near(megabytes + unused_row)


@pytest.mark.parametrize(
    ("body", "megabytes"),
    [
        (f"n = {BIG} negate(big)\n r = {ROW} slice(n), slice={{[0:1], [0:250000]}}", 2),
        (f"s = {SLICE}\n t = {SLICE}\n r = {ROW} add(s, t)", 3),
        (f"s = {SLICE}\n u = {ROW} add(s, row)\n r = {BIG} dynamic-update-slice(big, u, i, i)", 3),
        (f"n = {BIG} negate(big)\n r = {BIG} dynamic-update-slice(n, row, i, i)", 201),  # not in place
    ],
)
def test_a_fusion_touches_only_what_its_result_needs(body, megabytes):
    assert us_of(f"{ROW} fusion(big, row, i), kind=kLoop, calls=f", callees=f"f {{ {PARAMETERS} {body} }}") == near(
        megabytes
    )


def test_arithmetic_and_strided_reads_slow_a_fusion():
    square = parameters_of("f32[1000,1000]")
    fusion = "f32[1000,1000] fusion(a), kind=kInput, calls=f"
    turns = "t = f32[1000,1000] transpose(a), dimensions={1,0}\n u = f32[1000,1000] transpose(t), dimensions={1,0}"
    assert us_of(fusion, square, f"f {{ {square} {turns} }}") == near(8 + 16)
    slow = GPU.with_values({"fp32_tflops": 0.002})  # an instruction a nanosecond
    assert us_of(fusion, square, f"f {{ {square} t = f32[1000,1000] tanh(a) }}", slow) == near((20 + 8) * 1000)


def test_a_gemm_costs_the_same_in_every_spelling():
    operands = parameters_of("bf16[4,512,1024]", "bf16[4,1024,2048]")
    dot = "bf16[4,512,2048] dot(a, b), lhs_batch_dims={0}, lhs_contracting_dims={2}"
    expected = near(gemm_us(GPU, 512, 2048, 1024, batch=4))
    assert us_of(dot, operands) == expected
    assert (
        us_of("bf16[4,512,2048] fusion(a, b), kind=kCustom, calls=f", operands, f"f {{ {operands} d = {dot} }}")
        == expected
    )
    for tuned in (1, 1 << 25):
        numbers = {"lhs_batch_dimensions": ["0"], "lhs_contracting_dimensions": ["2"]}
        config = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": numbers, "selected_algorithm": tuned}})
        call = f'(bf16[4,512,2048], s8[{tuned}]) custom-call(a, b), custom_call_target="__cublas$lt$matmul"'
        assert us_of(f"{call}, backend_config={config}", operands) == expected


@pytest.mark.parametrize(("precision", "dtype"), [("", "tf32"), (", operand_precision={highest,highest}", "f32")])
def test_f32_uses_tensor_cores_unless_told_not_to(precision, dtype):
    dot = f"f32[4096,4096] dot(a, a), lhs_contracting_dims={{1}}{precision}"
    expected = gemm_us(GPU, 4096, 4096, 4096, dtype=dtype, size_bytes=2 * 4 * 4096**2)
    assert us_of(dot, parameters_of("f32[4096,4096]")) == near(expected)


@pytest.mark.parametrize(
    "line",
    [
        "bf16[8,64,64,512] convolution(a, b)",
        '(bf16[8,64,64,512], u8[9]) custom-call(a, b), custom_call_target="__cudnn$convForward"',
        '(bf16[8,64,64,256], u8[9]) custom-call(c, b), custom_call_target="__cudnn$convBackwardInput"',
        '(bf16[3,3,256,512], u8[9]) custom-call(a, c), custom_call_target="__cudnn$convBackwardFilter"',
    ],
)
def test_a_convolution_and_its_gradients_are_one_gemm(line):
    arrays = parameters_of("bf16[8,64,64,256]", "bf16[3,3,256,512]", "bf16[8,64,64,512]")
    size_bytes = 2 * (8 * 64 * 64 * (256 + 512) + 9 * 256 * 512)
    expected = gemm_us(GPU, 8 * 64 * 64, 512, 9 * 256, size_bytes=size_bytes)
    assert us_of(f"{line}, dim_labels=b01f_01io->b01f", arrays) == near(expected)


CUDNN = {"intermediate_tensor_shape": {"dimensions": ["2", "16", "4096", "4096"]}, "mask_type": "CAUSAL"}


@pytest.mark.parametrize(
    ("target", "config", "options"),
    [
        ("__cudnn$fmhaSoftmax", json.dumps({"cudnn_fmha_backend_config": CUDNN}), {"causal": True}),
        ("__cudnn$fmhaSoftmaxBackward", json.dumps(CUDNN | {"mask_type": "NO_MASK"}), {"backward": True}),
        ("te_fused_attn_forward_ffi", "{mask_type = 0 : i64, window_size_left = 512 : i64}", {"window": 512}),
        ("te_fused_attn_backward_ffi", "{mask_type = 3 : i64}", {"causal": True, "backward": True}),
    ],
)
def test_attention(target, config, options):
    line = f'bf16[2,4096,16,128] custom-call(a, a, a), custom_call_target="{target}", backend_config={config}'
    assert us_of(line, parameters_of("bf16[2,4096,16,128]")) == near(
        attention_us(GPU, 2, 16, 4096, 4096, 128, **options)
    )


def test_an_fft_passes_over_memory_once_for_each_axis():
    line = "c64[100,100,100] fft(a), fft_type=FFT, fft_length={100,100,100}"
    assert us_of(line, parameters_of("c64[100,100,100]")) == near(3 * 16)


def test_what_is_unknown_is_estimated_and_warned_of_once():
    call = f'{ROW} custom-call(row), custom_call_target="mine"'
    module = module_of(f"{PARAMETERS} x = {call}\n y = {call}\n z = {BIG} frobnicate(big)")
    pricer, durations = priced(module)
    assert durations == {"x": 2, "y": 2, "z": 200}
    assert [warning.split(",")[0] for warning in pricer.warnings] == [
        "m.hlo: opcode frobnicate is unknown",
        "m.hlo: custom call mine is unknown",
    ]
    pricer, durations = priced(module, GPU.with_values({"custom_call_us": {"m*": 7, "*": 9}}))
    assert (durations["x"], len(pricer.warnings)) == (7, 1)


def test_markers_are_free_and_solvers_are_rough():
    assert us_of(f'{BIG} custom-call(), custom_call_target="AllocateBuffer"') == 0
    call = 'x = f32[1000,1000] custom-call(a), custom_call_target="cusolver_getrf_ffi"'
    pricer, durations = priced(module_of(parameters_of("f32[1000,1000]") + call))
    assert durations == {"x": near(8 + 1000)}
    assert "is a solver, whose estimate is rough" in pricer.warnings[0]


GROUPS = "replica_groups=[2,8]<=[8,2]T(1,0)"
EVERY_SECOND = [range(0, 16, 2), range(1, 16, 2)]
PAIRS = "frontend_attributes={_xla_send_recv_source_target_pairs={{0,8}}}"


@pytest.mark.parametrize(
    ("line", "op", "megabytes", "groups"),
    [
        (f"f32[8,250000] all-gather(row), {GROUPS}", "all-gather", 8, EVERY_SECOND),
        (f"({BIG}, {ROW}) all-reduce(big, row), {GROUPS}", "all-reduce", 101, EVERY_SECOND),
        (f"f32[100,31250] reduce-scatter(big), {GROUPS}", "reduce-scatter", 100, EVERY_SECOND),
        (f"{BIG} ragged-all-to-all(row, big, i, i, i, i), {GROUPS}", "ragged-all-to-all", 1, EVERY_SECOND),
        (f"{ROW} collective-permute(row), source_target_pairs={{{{0,1}}}}", "collective-permute", 1, [(0, 1)]),
        (f"({ROW}, u32[], token[]) send(row, i), {PAIRS}", "send", 1, [(0, 8)]),
        (f"({ROW}, u32[], token[]) recv(i), {PAIRS}", "recv", 1, [(0, 8)]),
    ],
)
def test_collectives(line, op, megabytes, groups):
    assert us_of(line) == near(collective_cost(GPU, op, megabytes * 1e6, groups).time_us)


def test_every_spelling_of_a_start_explains_itself_alike():
    gather, shape = f"all-gather(row), {GROUPS}", "f32[8,250000]"
    module = module_of(
        f"""{PARAMETERS} bare = {shape} {gather}
        old = ({ROW}, {shape}) all-gather-start(row), {GROUPS}
        old_done = {shape} all-gather-done(old)
        new = (({ROW}), {shape}) async-start(row), calls=f
        new_done = {shape} async-done(new)""",
        f"f {{ row = {ROW} parameter(0)\n g = {shape} {gather} }}",
    )
    pricer, durations = priced(module)
    assert durations == dict.fromkeys(["bare", "old", "new"], durations["bare"])
    (transfer,) = {pricer.transfer(module.entry, module.entry.by_name[name]) for name in durations}
    assert (transfer.kind, transfer.size_bytes, transfer.group) == ("all-gather", 8e6, "2 groups of 8, across 2 nodes")
    assert (pricer.device_count, pricer.transfer(module.entry, module.entry.root)) == (16, None)


def test_a_host_offload_moves_only_its_slice():
    on_host = PARAMETERS.replace(BIG, BIG + "{1,0:S(5)}")
    module = module_of(
        f"""{on_host} fetch = (({BIG}, s32[], s32[]), {ROW}) dynamic-slice-start(big, i, i)
        fetched = {ROW} dynamic-slice-done(fetch)
        save = ({ROW}{{1,0:S(5)}}, {ROW}, u32[]) copy-start(row)
        saved = {ROW}{{1,0:S(5)}} copy-done(save)
        local = ({ROW}, {ROW}, u32[]) copy-start(row)
        copied = {ROW} copy-done(local)"""
    )
    pricer, durations = priced(module)
    fetch, save = (near(host_copy_us(GPU, 1e6, to_host=each)) for each in (False, True))
    assert durations == {"fetch": fetch, "save": save, "local": near(2 / 0.47)}
    kinds = [pricer.transfer(module.entry, module.entry.by_name[name]).kind for name in ("fetch", "save")]
    assert kinds == ["copy from host", "copy to host"]


@pytest.mark.parametrize("proto", sorted(DUMPS.glob("*.hlo.pb.xz")), ids=lambda path: path.name)
def test_real_dumps_are_understood_and_cost_the_same_as_text_and_proto(proto):
    pricer, durations = priced(read_module(proto))
    assert durations == priced(read_module(str(proto).replace(".hlo.pb", ".txt")))[1]
    assert not [
        warning
        for warning in pricer.warnings
        if "unfamiliar" in warning or ("opcode" in warning and "unknown" in warning)
    ]
