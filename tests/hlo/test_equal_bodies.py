import pickle
from dataclasses import replace

import pytest

from autoreorder import InputError, load
from autoreorder.hlo.module import once_per_body
from autoreorder.hlo.text_writer import format_module
from tests.hlo.samples import PROTO_DUMPS, TEXT_DUMPS


def body(n, operation="add(%a{n}, %b{n})", more=""):
    return (
        "\n\n%f{n} {{\n  %a{n} = f32[4]{{0}} parameter(0)\n  %b{n} = f32[4]{{0}} parameter(1)\n"
        f"  ROOT %c{{n}} = f32[4]{{{{0}}}} {operation}"
        ', metadata={{op_name="layer{n}"}}{more}\n}}'
    ).format(n=n, more=more)


def module_text(*bodies):
    entry = "\n\nENTRY %main {\n  %p = f32[4]{0} parameter(0)\n  ROOT %r = f32[4]{0} fusion(%p, %p), calls=%f2\n}\n"
    return "HloModule m" + "".join(bodies) + entry


def test_an_equal_body_is_parsed_only_when_it_is_asked_for():
    text = module_text(body(1), body(2))
    module = load(text)
    first, second, _ = module.computations.values()
    assert (second.prototype, second.root_name, second.names) == (first, "c2", ["a2", "b2", "c2"])
    assert module.body_keys["f1"] == module.body_keys["f2"]
    assert format_module(module) == text
    assert "instructions" not in vars(second)
    assert (second.root.operands, second.root.line) == (("a2", "b2"), 12)
    assert second.root.attribute("metadata") == '{op_name="layer2"}'
    edited = replace(second, instructions=second.instructions[::-1])
    assert (edited.prototype, edited.names) == (edited, ["c2", "b2", "a2"])


@pytest.mark.parametrize(
    "bodies",
    [
        (body(1), body(2, "add(%b{n}, %a{n})")),
        (body(1), body(2, "multiply(%a{n}, %b{n})")),
        (body(1, more=', backend_config="%x"'), body(2, more=', backend_config="%y"')),
        (
            body(8) + body(9, "maximum(%a{n}, %b{n})") + body(1, "map(%a{n}, %b{n}), to_apply=%f8"),
            body(2, "map(%a{n}, %b{n}), to_apply=%f9"),
        ),
    ],
    ids=["operands", "opcode", "string", "callee"],
)
def test_bodies_that_differ_stay_apart(bodies):
    module = load(module_text(*bodies))
    assert module.computations["f2"].prototype is module.computations["f2"]
    assert module.body_keys["f1"] != module.body_keys["f2"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%a2, %b2)", "%a2, %b1)", ":12: c2: b1 is undefined in f2"),
        ("%b2 =", "%a2 =", ":11: a2 is defined twice"),
        ('"layer2"', '"layer2', ":12: "),
    ],
)
def test_a_fault_in_a_later_body_is_found_on_reading(old, new, message):
    with pytest.raises(InputError, match=message):
        load(module_text(body(1), body(2)).replace(old, new))


def test_an_analysis_runs_once_for_equal_bodies():
    seen = []
    size = once_per_body(lambda each, factor: seen.append(each.name) or factor * len(each.instructions))
    first, second, _ = load(module_text(body(1), body(2))).computations.values()
    assert (size(second, 2), size(first, 2), size(first, 3), seen) == (6, 6, 9, ["f1", "f1"])


@pytest.mark.parametrize("dumps", [TEXT_DUMPS, PROTO_DUMPS], ids=["text", "proto"])
def test_what_is_known_of_a_deferred_body_is_what_parsing_gives(dumps):
    def work(computation):
        at = {each.name: number for number, each in enumerate(computation.instructions)}
        return [(i.opcode, i.shape, i.literal, [at[name] for name in i.operands]) for i in computation.instructions]

    modules = [pickle.loads(pickle.dumps(load(path))) for path in dumps if "gpu" in path.name]
    deferred = [each for module in modules for each in module.computations.values() if each.prototype is not each]
    assert deferred
    for each in deferred:
        parsed = replace(each)
        assert (each.names, each.called, each.opcodes) == (parsed.names, parsed.called, parsed.opcodes)
        assert work(each) == work(each.prototype)
        assert each.names.index(each.root_name) == each.prototype.names.index(each.prototype.root_name)
