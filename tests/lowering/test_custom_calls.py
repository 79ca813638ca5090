"""A custom call that is not known to be pure keeps its order, and gains no overlap with a collective."""

import pytest

from tests import tiny

COSTS = {"move": 10, "side": 10, "other": 10, "join": 1}
NOT_PURE = "a custom call that is not known to be pure"
GATHERING = '"te_gemm_v2_ffi", backend_config={config = {collective_op = 1 : i64, lhs_transposed = false}}'


def step(target):
    return tiny.module(f"""
        p = A parameter(0)
        move = A gather(p)
        side = A custom-call(p), custom_call_target={target}
        ROOT join = A work(move, side)""")


@pytest.mark.parametrize(
    "target",
    [
        '"__cublas$lt$matmul$f8"',
        '"__cudnn$fmhaSoftmax"',
        '"__gpu$xla.gpu.triton"',
        '"cusolver_getrf_ffi"',
        '"cu_threefry2x32_ffi"',
        '"te_fused_attn_forward_ffi"',
        '"te_norm_backward_ffi"',
        '"te_grouped_gemm_ffi", backend_config={use_async_d2h_group_sizes = false}',
        GATHERING.replace("op = 1", "op = 0"),
    ],
)
def test_a_known_kernel_hides_a_collective(target):
    assert tiny.best_us(step(target), COSTS) == 11


@pytest.mark.parametrize(
    "target",
    [
        '"mine"',
        '"custom_ring"',
        GATHERING,
        '"te_ep_dispatch_ffi"',
        '"te_grouped_gemm_d2h_group_sizes_ffi"',
        '"te_grouped_gemm_ffi", backend_config={use_async_d2h_group_sizes = true}',
    ],
)
def test_any_other_does_not(target):
    assert tiny.best_us(step(target), COSTS) == 21


def test_the_user_may_declare_a_call_pure_and_is_told_how():
    assert any("collective: mine. --pure-call" in each for each in tiny.optimize(step('"mine"'), COSTS).warnings)
    declared = tiny.optimize(step('"mine"'), COSTS, pure_call="mi*")
    assert (declared.output.step_us, declared.warnings) == (11, ())
    assert tiny.optimize(step(GATHERING), COSTS, pure_call="te_*").output.step_us == 21


PAIRED = """
    p = A parameter(0)
    move = (A, A) begin(p)
    side = A custom-call(p), custom_call_target="mine"
    moved = A finish(move)
    other = A custom-call(p), custom_call_target="yours"
    ROOT join = A work(moved, side, other)"""


def test_the_overlap_that_xla_chose_stays_and_does_not_grow():
    assert tiny.best_us(tiny.module(PAIRED), COSTS | {"move": 20}) == 31


@pytest.mark.parametrize(
    ("order", "faults"),
    [
        ("side move moved other", []),
        ("side other move moved", []),
        ("move side other moved", [f"move is in flight during other: {NOT_PURE}"]),
        ("other move side moved", [f"side must precede other: {NOT_PURE}"]),
    ],
)
def test_the_verifier_knows_both_rules(order, faults):
    assert tiny.faults(tiny.module(PAIRED), order) == faults
    assert tiny.faults(tiny.module(PAIRED), order, pure_call=["mine", "yours"]) == []


def test_a_loop_is_as_opaque_as_its_body():
    loop = """more {\n tested = A parameter(0)\n ROOT go = pred[] constant(true)\n}
    body {\n old = A parameter(0)\n ROOT side = A custom-call(old), custom_call_target="mine"\n}"""
    entry = """
        p = A parameter(0)
        init = A work(p)
        move = (A, A) begin(p)
        moved = A finish(move)
        loop = A while(init), condition=more, body=body, trips=1
        ROOT join = A work(moved, loop)"""
    source = tiny.module(entry, loop)
    assert tiny.best_us(source, COSTS | {"init": 0}) == 21
    assert tiny.faults(source, "init move loop moved") == [f"move is in flight during loop: {NOT_PURE}"]
