import re
from dataclasses import replace

import pytest

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes, text_reader
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.hlo.writer import output_warnings
from tests.hlo.samples import SMALL, TEXT_DUMPS, dump, entry_module, outline, unpacked

X = "x = f32[] parameter(0)"


def reordered(module, *names):
    entry = replace(module.entry, instructions=tuple(module.entry.by_name[name] for name in names))
    return replace(module, computations=module.computations | {entry.name: entry})


@pytest.mark.parametrize("path", TEXT_DUMPS, ids=lambda path: path.name)
def test_a_dump_is_written_back_byte_for_byte(path):
    text = unpacked(path).decode()
    assert format_module(parse_module(text)) == text


def test_fields():
    module = parse_module(SMALL)
    start, other = module.entry.by_name["start"], module.entry.by_name["other"]
    assert (module.name, module.entry_name, module.is_scheduled) == ("small", "main", True)
    assert (start.operands, start.called, start.line) == (("x",), ("sum",), 11)
    assert start.attribute("replica_groups") == "{{0,1},{2,3}}"
    assert list(other.attributes) == ["metadata"]


def test_a_new_order_permutes_the_lines():
    lines = SMALL.split("\n")
    lines[11], lines[12] = lines[12], lines[11]
    assert format_module(reordered(parse_module(SMALL), "x", "start", "other", "done", "both")) == "\n".join(lines)


def test_an_unmarked_root_stays_the_root_when_it_moves():
    module = parse_module(entry_module(X, "a = f32[] sine(x)", "b = f32[] cosine(x)"))
    assert parse_module(format_module(reordered(module, "x", "b", "a"))).entry.root_name == "b"


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("%", ""),
        lambda text: text.replace("(%x)", "(f32[8]{0} %x)"),
        lambda text: text.replace("tuple(%done, ", "tuple(%done, /*index=1*/"),
        lambda text: text.replace(", channel_id", ",\n    channel_id"),
        lambda text: text.replace("parameter(0)\n", "parameter(0)  // the input\n"),
        lambda text: text.replace("negate(%x)", "negate(%x), from_the_future={a=[1,2]}"),
        lambda text: f"Dumping HloModule small to a file\n{text}Wrote HloModule small in 2 ms\n",
    ],
    ids=["no percent", "operand shapes", "index comment", "wrapped line", "comment", "unknown attribute", "log lines"],
)
def test_spellings_mean_the_same(respell):
    assert outline(parse_module(respell(SMALL))) == outline(parse_module(SMALL))


@pytest.mark.parametrize("config", ['{"known_trip_count":{"n":"8"}}', r'"{\"known_trip_count\":{\"n\":\"8\"}}"'])
def test_backend_config_bare_or_quoted(config):
    module = parse_module(entry_module(X, f"a = f32[] sine(x), backend_config={config}"))
    assert opcodes.trip_count(module, module.entry.root) == 8


def test_octal_escapes_are_utf8():
    module = parse_module(entry_module(X, r'a = f32[] custom-call(x), custom_call_target="caf\303\251"'))
    assert module.entry.root.attribute("custom_call_target") == "café"


def test_compact_operands_become_instructions_and_dangling_edges_a_warning():
    module = parse_module(
        entry_module(
            "t = (f32[], (s32[], f32[2])) parameter(0)",
            "a = f32[2] sine(%t#1#1), control-predecessors={%get-tuple-element.7}",
        )
    )
    assert list(module.entry.by_name) == ["t", "t#1", "t#1#1", "a"]
    assert module.entry.by_name["t#1#1"].shape.text == "f32[2]"
    assert module.entry.root.control_predecessors == ()
    assert "--xla_dump_compact_gte=false" in module.warnings[0]


def test_elided_constants_are_warned_of_only_for_output():
    module = parse_module(entry_module("c = f32[99] constant({...})"))
    assert "not for running" in output_warnings(module)[0]
    assert module.warnings == ()


def test_a_loop_with_no_trip_count_and_conditionals_in_a_dump_from_2023():
    module = parse_module(unpacked(dump("jax0.4.13_cpu_control.txt")).decode())
    (loop,) = (each for each in module.entry.instructions if each.opcode == "while")
    assert opcodes.trip_count(module, loop) is None
    assert module.callees(loop)[0].root.shape.text == "pred[]"
    assert sorted(len(each.called) for each in module.entry.instructions if each.opcode == "conditional") == [2, 3]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([X, "a = f32[] sine(y)"], "m.hlo:4: a: y is undefined in e"),
        ([X, "x = f32[] sine(x)"], "m.hlo:4: x is defined twice, first on line 3"),
        (["a = f32[] sine(b)", "b = f32[] sine(a)"], "m.hlo:3: a: a cycle: a needs b needs a"),
        (["a = f32[] sine(x)", X], "m.hlo:3: a: x is used before its definition"),
        ([X, "s = (f32[], f32[]) all-gather-start(x)"], "m.hlo:4: s: a start with no done"),
        ([X, "d = f32[] all-gather-done(x)"], "m.hlo:4: d: a done whose operand x is not its own start"),
        ([X, "a = f32[] call(x), to_apply=f"], "m.hlo:4: a: computation f is undefined"),
        ([X, "a = f32[] call(x), to_apply=e"], "computation e is called before its definition, or in a cycle"),
        ([X, "a = f32[] get-tuple-element(x), index=0"], "m.hlo:4: a: x has no element 0"),
        (["x = f32[] parameter(1)"], "numbered from 0 with no gap"),
        (["x = f32[-1] parameter(0)"], "m.hlo:3: x: the dimensions of f32[-1] are not whole numbers"),
        (["x = f32[99999999,99999999] parameter(0)"], "larger than the limit"),
        ([f"x = f32[{','.join('1' * 300)}] parameter(0)"], "more dimensions than the limit of 256"),
        ([f"x = {'(' * 40}f32[]{')' * 40} parameter(0)"], "m.hlo:3: brackets nest deeper than the limit of 32"),
        ([X, "a = sine(x)"], "m.hlo:4: a: its shape is left to be inferred"),
        ([X, "a = f32[] add(x, f32[] sine(x))"], "m.hlo:4: a: an operand is itself an instruction"),
        ([X, "what is this"], "m.hlo:4: expected an instruction of e"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(lines, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_module(entry_module(*lines), "m.hlo")


def test_every_truncation_is_refused():
    for length in range(len(SMALL) - 2):
        with pytest.raises(InputError):
            parse_module(SMALL[:length])


def test_two_modules_are_refused():
    with pytest.raises(InputError, match=":16: a second module"):
        parse_module(SMALL + SMALL)


def test_the_instruction_limit(monkeypatch):
    monkeypatch.setattr(text_reader, "MAX_INSTRUCTIONS", 7)
    with pytest.raises(InputError, match=":14: more instructions than the limit of 7"):
        parse_module(SMALL)


def test_the_call_depth_limit():
    chain = "".join(f"\nf{i + 1} {{ {X}\n y = f32[] call(x), to_apply=f{i} }}" for i in range(101))
    with pytest.raises(InputError, match="calls nest deeper than the limit of 100"):
        parse_module(entry_module(X, before=f"\nf0 {{ {X} }}{chain}"))


def test_a_long_chain_needs_no_recursion():
    chain = [f"x{i + 1} = f32[] sine(x{i})" for i in range(5000)]
    assert len(parse_module(entry_module("x0 = f32[] parameter(0)", *chain)).entry.instructions) == 5001
    with pytest.raises(InputError, match="a cycle"):
        parse_module(entry_module("x0 = f32[] sine(x5000)", *chain))


@pytest.mark.parametrize(
    "line",
    [
        'y = f32[] custom-call(x), custom_call_target="k", literal=u8[3]{0} {7, 8, 9}, a=1',
        'y = f32[] custom-call(x), literal=s32[] -5, custom_call_target="k"',
        'y = b(f32[]) custom-call(b(f32[]) x), custom_call_target="k"',
        'ROOT /* a */ y /* b */ = /* c */ f32[] /* d */ custom-call(x), custom_call_target="k"',
    ],
)
def test_rare_spellings(line):
    text = entry_module(X, line).replace("ENTRY", "ENTRY /* the step */")
    root = parse_module(text).entry.root
    assert (root.operands, root.shape.size_bytes, root.attribute("custom_call_target")) == (("x",), 4, "k")
    assert format_module(parse_module(text)) == text


def test_an_entry_gets_its_keyword_once_it_is_scheduled():
    module = parse_module(entry_module(X).replace("ENTRY ", ""))
    scheduled = replace(module, attributes={"is_scheduled": "true"}, header=None)
    assert parse_module(format_module(scheduled)).entry_name == "e"


def test_an_async_pair_may_be_joined_through_a_tuple():
    state = "((f32[]), f32[], s32[])"
    lines = (
        f"s = {state} async-start(x), calls=f",
        f"t = ({state}) tuple(s)",
        f"g = {state} get-tuple-element(t), index=0",
    )
    callee = f"\nf {{ {X}\n y = f32[] sine(x) }}"
    assert parse_module(entry_module(X, *lines, "d = f32[] async-done(g)", before=callee)).entry.root.name == "d"
    with pytest.raises(InputError, match="a start with no done"):
        parse_module(entry_module(X, lines[0], before=callee))


@pytest.mark.parametrize("path", TEXT_DUMPS[::4], ids=lambda path: path.name)
def test_simple_lines_are_read_as_any_other(path, monkeypatch):
    def described():
        module = parse_module(unpacked(path).decode())
        details = [
            (i.attribute_text, i.literal, i.line, i.text) for c in module.computations.values() for i in c.instructions
        ]
        return outline(module), details, [each.root_name for each in module.computations.values()]

    usual = described()
    monkeypatch.setattr(text_reader, "_SIMPLE_LINE", re.compile("(?!)"))
    assert described() == usual


def test_a_callee_written_in_its_place_is_named_as_a_shorthand():
    call = "ROOT c = f32[] call(x), to_apply={\n inner = f32[] parameter(0)\n ROOT e = f32[] exponential(inner)\n}"
    with pytest.raises(InputError, match="c: its callee is written in its place"):
        parse_module(f"HloModule m\nENTRY main {{\n x = f32[] parameter(0)\n {call}\n}}")
