import math

import pytest

from autoreorder import ReorderPass
from autoreorder.hlo import opcodes
from autoreorder.job import outline
from autoreorder.job.outline import outline_of
from tests.compiler.support import hook_bytes

ONE_KERNEL = "ROOT k = f32[1000] sine(x)"
CHAIN = "a = f32[1000] sine(x)\n  b = f32[1000] bitcast(a)\n  ROOT c = f32[1000] cosine(b)"
FORK = "a = f32[1000] sine(x)\n  b = f32[1000] cosine(x)\n  ROOT c = f32[1000] add(a, b)"
GATHER = "s = (f32[1000], f32[2000]) all-gather-start(x), dimensions={0}, replica_groups={{0,1}}"
LONE_GATHER = f"{GATHER}\n  ROOT d = f32[2000] all-gather-done(s)"
GATHER_BESIDE_KERNEL = (
    f"{GATHER}\n  d = f32[2000] all-gather-done(s)\n  k = f32[1000] sine(x)\n"
    "  ROOT t = (f32[2000], f32[1000]) tuple(d, k)"
)


def proto(body):
    text = f"HloModule m, is_scheduled=true\nENTRY e {{\n  x = f32[1000] parameter(0)\n  {body}\n}}"
    return pytest.importorskip("jaxlib._hlo").hlo_module_from_text(text).as_serialized_hlo_module_proto()


def test_a_large_module_is_not_read():
    elements = 8 * 2048 * 4096 + 12 * 8192 * 4096
    assert outline_of(hook_bytes("pipeline")) == outline.Outline(
        "jit_step", 32, True, True, False, math.inf, 4 * elements
    )


def test_a_workspace_does_not_decide_whether_a_module_is_searched():
    body = 'a = f32[1000] sine(x)\n  ROOT g = (f32[8], s8[{}]) custom-call(a), custom_call_target="__cublas$gemm"'
    assert outline_of(proto(body.format(4 << 20))) == outline_of(proto(body.format(32 << 20)))


def test_its_views_are_those_of_the_rest():
    assert outline._VIEWS == opcodes.VIEWS


@pytest.mark.parametrize(
    ("body", "options", "is_searched"),
    [
        (GATHER_BESIDE_KERNEL, {}, True),
        (LONE_GATHER, {}, False),
        (FORK, {}, False),
        (FORK, {"minimize": "memory"}, True),
        (CHAIN, {"minimize": "memory"}, False),
        (FORK, {"memory_limit": "1MB"}, False),
        (CHAIN, {"memory_limit": "1kB"}, True),  # so that it says that the limit is not met
        (ONE_KERNEL, {"memory_limit": "1kB"}, False),
    ],
)
def test_only_a_module_with_something_to_gain_is_searched(body, options, is_searched):
    reorder = ReorderPass(effort="low", **options)
    reorder(proto(body))
    assert (reorder.records[0]["reason"] != "it has nothing to reorder") == is_searched
