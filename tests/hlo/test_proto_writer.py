"""What rewrites add and change reaches XLA alike through text and through a proto."""

import pytest

from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.shapes import parse_shape, tuple_of
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.rewrites.editing import Editor

xla = pytest.importorskip("jaxlib._hlo")

GIVEN = """HloModule m, is_scheduled=true

cut { whole = f32[4,8]{1,0} parameter(0)  ROOT part = f32[1,8]{1,0} slice(whole), slice={[2:3], [0:8]} }

ENTRY main {
  x = f32[4,8]{1,0} parameter(0)
  row = f32[1,8]{1,0} fusion(x), kind=kLoop, calls=cut, metadata={scheduling_name="row"}
  ROOT all = f32[2,8]{1,0} all-gather(row), dimensions={0}, channel_id=1, replica_groups={{0,1}}
}
"""
ROW, HOST, NUMBER = map(parse_shape, ("f32[1,8]{1,0}", "f32[4,8]{1,0:S(5)}", "s32[]"))


def as_proto(text):
    return parse_proto(xla.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def changed(module):
    editor = Editor(module)
    main, cut, load = editor["main"], editor["cut"], editor.new_computation("load")
    (source,) = load.add_parameters([HOST])
    starts = [load.add("start", "constant", NUMBER, literal=n) for n in (-3, 0)]
    config = '{"dynamic_slice_config":{"byte_offset":"32"}}'
    load.add("slice", "dynamic-slice", ROW, [source, *starts], dynamic_slice_sizes="{1,8}", backend_config=config)
    host = main.add("host", "custom-call", HOST, place=1, custom_call_target='"AllocateBuffer"')
    main.add("loaded", "fusion", ROW, [host], place=2, callee=load, kind="kLoop")
    start = main.add("out", "copy-start", tuple_of(HOST, main["x"].shape, parse_shape("u32[]")), ["x"], place=3)
    main.order_after("all", [main.add("parked", "copy-done", HOST, [start], place=4)])
    cut.update(cut["part"].edited(attributes={"slice": "{[0:1], [0:8]}"}))
    main.update(main["all"].edited(attributes=main["all"].attributes | {"channel_id": "7"}))
    return editor.finish()


def test_text_and_proto_give_xla_the_same_module():
    from_text = xla.hlo_module_from_text(format_module(changed(parse_module(GIVEN)))).to_string()
    from_proto = xla.HloModule.from_serialized_hlo_module_proto(format_proto(changed(as_proto(GIVEN)))).to_string()
    assert from_proto == from_text
    for wanted in ("constant(-3)", "slice={[0:1], [0:8]}", "channel_id=7", "S(5)", "control-predecessors={%parked}"):
        assert wanted in from_proto


def test_a_copy_is_scheduled_under_its_own_name():
    editor = Editor(as_proto(GIVEN))
    main = editor["main"]
    main.insert(main["row"].edited(name="again"), 2)
    main.set_operand("all", 0, "again")
    main.remove("row")
    written = parse_proto(format_proto(editor.finish()))
    assert written.entry.by_name["again"].attribute("metadata") == '{scheduling_name="again"}'


def test_a_change_that_cannot_be_written_is_an_error():
    editor = Editor(as_proto(GIVEN))
    main = editor["main"]
    main.update(main["all"].edited(attributes=main["all"].attributes | {"replica_groups": "{{1,0}}"}))
    with pytest.raises(NotImplementedError, match="all: a changed replica_groups"):
        format_proto(editor.finish())
