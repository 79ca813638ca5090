"""`check` on modules that differ in more than their order."""

import pytest

import autoreorder
from tests import tiny

ORIGINAL = tiny.text(
    """
    x = A parameter(0)
    y = A parameter(1)
    fused = A fusion(x, y), kind=kLoop, calls=inside, metadata={op_name="f"}
    sent = A gather(y), after=fused
    busy = A work(x, y), backend_config={"a":1,"b":2}
    ROOT out = (A, A, A) tuple(fused, sent, busy)""",
    "inside {\n p = A parameter(0)\n q = A parameter(1)\n ROOT r = A add(p, q)\n}",
    ", is_scheduled=true, input_output_alias={ {2}: (0, {}, may-alias) }",
)


def faults(old, new, text=ORIGINAL):
    assert old in text
    return autoreorder.check(tiny.parse_module(ORIGINAL), tiny.parse_module(text.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("custom-call(x, y)", "custom-call(y, x)", "the operands of busy were changed"),
        ('target="triton_kernel_call"', 'target="other"', "busy was changed"),
        ('"b":2', '"b":3', "busy was changed"),
        ("add(p, q)", "multiply(p, q)", "fused was changed"),
        ("{{0,1}}", "{{1,0}}", "sent was changed"),
        ("tuple(fused, sent, busy)", "tuple(sent, fused, busy)", "the result of main was changed"),
        (", control-predecessors={fused}", "", "sent lost its control edge from fused"),
        ("{2}: (0,", "{2}: (1,", "input_output_alias was changed"),
        ("num_partitions=2", "num_partitions=4", "num_partitions was changed"),
        (", is_scheduled=true", "", "is_scheduled=true is missing, so XLA would not keep the order"),
        ("ROOT out", f"extra = {tiny.ARRAY} negate(y)\n ROOT out", "extra is new"),
    ],
)
def test_a_change_is_named(old, new, fault):
    assert fault in faults(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('op_name="f"', 'op_name="g"'),
        ('{"a":1,"b":2}', '{"b":2,"a":1}'),
        ('"b":2}', '"b":2}, control-predecessors={sent}'),
        ("inside", "renamed"),
        ("busy", "renamed"),
    ],
    ids=["metadata", "order of keys", "a new control edge", "a fusion's computation's name", "an instruction's name"],
)
def test_what_computes_the_same_is_accepted(old, new):
    assert faults(old, new) == []


def test_a_split_must_do_what_the_collective_did():
    split = tiny.format_module(tiny.optimize(tiny.parse_module(ORIGINAL), {"sent": 10, "busy": 10}).module)
    assert faults("{{0,1}}", "{{1,0}}", split) == ["sent was changed"]
    assert faults("async-start(%y)", "async-start(%x)", split) == ["the operands of sent were changed"]
