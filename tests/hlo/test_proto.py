import json
from dataclasses import replace

import pytest

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_schema import MESSAGES
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.reader import read_module
from autoreorder.hlo.replica_groups import device_count
from autoreorder.hlo.syntax import parse_attributes
from autoreorder.hlo.text_reader import CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE, parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.rewrites.async_pairs import split, with_sync
from autoreorder.rewrites.inlining import inline_calls
from tests.hlo.samples import PROTO_DUMPS, SMALL, dump, outline, unpacked

NOT_COMPARED = {*CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE, "sharding", "operand_layout_constraints", "metadata"}

CALLS = """HloModule calls, is_scheduled=true

fused { f = f32[8]{0} parameter(0)  ROOT g = f32[8]{0} sine(f) }

sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }

layer {
  p = f32[8]{0} parameter(0)
  work = f32[8]{0} fusion(p), kind=kLoop, calls=fused
  ROOT total = f32[8]{0} all-reduce(work), replica_groups={{0,1}}, to_apply=sum, metadata={op_name="psum"},
    frontend_attributes={_scheduling_group_id="1",kept="yes"}, backend_config={"collective_backend_config":{"is_sync":true}}
}

ENTRY main {
  x = f32[8]{0} parameter(0)
  first = f32[8]{0} call(x), to_apply=layer
  ROOT second = f32[8]{0} call(first), to_apply=layer
}
"""  # noqa: E501


@pytest.fixture
def xla():
    return pytest.importorskip("jaxlib._hlo")


def printed(xla, data):
    """By XLA, which first verifies the schedule."""
    return xla.HloModule.from_serialized_hlo_module_proto(data).to_string()


def meaning(instruction):
    attributes = {key: value for key, value in instruction.attributes.items() if key not in NOT_COMPARED}
    if instruction.backend_config:
        attributes["backend_config"] = json.dumps(instruction.backend_config, sort_keys=True)
    op_name = parse_attributes(instruction.attribute("metadata")[1:-1]).get("op_name")
    return instruction.opcode, instruction.shape, instruction.called, attributes, op_name


def meanings(module):
    """In order, and without the get-tuple-element instructions that compact text leaves out."""
    return {
        name: [(each.name, meaning(each)) for each in computation.instructions if each.opcode != "get-tuple-element"]
        for name, computation in module.computations.items()
    }


@pytest.mark.parametrize("path", PROTO_DUMPS, ids=lambda path: path.name)
def test_text_and_proto_of_one_dump_agree(path):
    proto, text = read_module(path), read_module(str(path).replace(".hlo.pb", ".txt"))
    ours, theirs = meanings(proto), meanings(text)
    assert {name: dict(each) for name, each in ours.items()} == {name: dict(each) for name, each in theirs.items()}
    assert (proto.is_scheduled, proto.donated) == (text.is_scheduled, text.donated)
    assert device_count(proto) == device_count(text)
    if text.is_scheduled:
        assert all(ours[each.name] == theirs[each.name] for each in opcodes.sequences(text))
    if text.tables:
        assert proto.tables == text.tables


def test_a_new_order_changes_only_the_schedule(xla):
    data = xla.hlo_module_from_text(SMALL).as_serialized_hlo_module_proto()
    module = parse_proto(data)
    order = ["x", "start", "other", "done", "both"]
    entry = replace(module.entry, instructions=tuple(module.entry.by_name[name] for name in order))
    written = format_proto(replace(module, computations=module.computations | {"main": entry}))
    assert list(parse_module(printed(xla, written)).entry.by_name) == order
    before, after = (MESSAGES["Module"].FromString(each) for each in (data, written))
    assert before != after
    after.schedule.CopyFrom(before.schedule)
    assert before == after


def test_an_hlo_proto_stays_one_and_loses_its_buffer_assignment():
    data = unpacked(dump("jax0.6.2_gpu_fsdp.hlo.pb"))
    assert MESSAGES["HloProto"].FromString(data).buffer_assignment
    written = MESSAGES["HloProto"].FromString(format_proto(parse_proto(data)))
    assert not written.buffer_assignment
    assert outline(parse_proto(written.hlo_module)) == outline(parse_proto(data))


def test_rewrites_give_the_same_module_in_text_and_proto(xla):
    def rewritten(module):
        return split(inline_calls(module), lambda _, each: each.opcode == "all-reduce", lambda _, each: True)

    text = format_module(rewritten(parse_module(CALLS)))
    proto = format_proto(rewritten(parse_proto(xla.hlo_module_from_text(CALLS).as_serialized_hlo_module_proto())))
    assert meanings(parse_proto(proto)) == meanings(parse_module(text))
    assert [each.opcode for each in parse_proto(proto).entry.instructions] == [
        "parameter",
        *["fusion", "async-start", "async-done"] * 2,
    ]
    assert printed(xla, proto).partition("ENTRY")[2] == xla.hlo_module_from_text(text).to_string().partition("ENTRY")[2]


@pytest.mark.parametrize("name", ["jax0.6.2_gpu_fsdp", "jax0.11.2_gpu_fsdp"])
def test_xla_accepts_a_rewritten_dump(xla, name):
    module = read_module(dump(f"{name}.hlo.pb"))
    module = split(module, lambda _, each: each.opcode in opcodes.COLLECTIVES)
    cleared = {
        name: replace(each, instructions=tuple(with_sync(i, False) for i in each.instructions))
        for name, each in module.computations.items()
    }
    written = parse_proto(format_proto(replace(module, computations=cleared)))
    assert outline(written) == outline(module)
    assert '"is_sync":true' not in printed(xla, written.origin.data)


def test_an_unscheduled_proto_gets_a_schedule(xla):
    module = read_module(dump("jax0.4.13_cpu_control.hlo.pb"))
    scheduled = parse_proto(format_proto(replace(module, attributes={"is_scheduled": "true"})))
    assert (module.is_scheduled, scheduled.is_scheduled) == (False, True)
    assert "is_scheduled=true" in printed(xla, scheduled.origin.data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m.schedule.sequences[0].value.instruction_ids.pop(), "does not list each instruction once"),
        (
            lambda m: m.computations[-1].instructions[-1].operand_ids.append(9999),
            "operand instruction 9999 is undefined",
        ),
        (lambda m: setattr(m.computations[-1].instructions[-1], "opcode", "constant"), "takes no operand"),
        (lambda m: m.computations.pop(0), "calls a computation that is undefined"),
        (lambda m: m.computations.pop(), "no entry computation"),
        (lambda m: m.computations[0].instructions[0].ClearField("shape"), "unknown element type"),
    ],
)
def test_a_damaged_proto_is_refused(damage, cause):
    message = MESSAGES["Module"].FromString(read_module(dump("jax0.6.2_gpu_fft.hlo.pb")).origin.data)
    damage(message)
    with pytest.raises(InputError, match=f"m.pb: .*{cause}"):
        parse_proto(message.SerializeToString(), "m.pb")
