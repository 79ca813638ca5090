"""Turns instructions into `async-start` and `async-done` pairs: collectives, and all that asks for its own stream."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import tuple_of
from autoreorder.hlo.syntax import format_attributes, parse_attributes
from autoreorder.rewrites.editing import Editor, Names

InstructionFilter = Callable[[Computation, Instruction], bool]

_IS_SYNC_VALUE = re.compile(r'(is_sync\\?"\s*:\s*)(?:true|false)')


def split(module: Module, is_chosen: InstructionFilter, is_in_place: InstructionFilter | None = None) -> Module:
    """The done takes the instruction's name and place, so its users are untouched. The start goes just before it."""
    editor = Editor(module)
    for computation in opcodes.sequences(module):
        if not (chosen := {each for each in computation.instructions if is_chosen(computation, each)}):
            continue
        sequence = editor[computation.name]
        for each in sequence.take_all():
            written = [each]
            if each in chosen:
                in_place = is_in_place is not None and is_in_place(computation, each)
                written = _pair(each, _body(editor, computation, each), editor.names, in_place)
            for instruction in written:
                sequence.append(instruction)
    return editor.finish()


def is_stream_call(instruction: Instruction) -> bool:
    """A call with a stream annotation, or one whose collectives are launched as a group."""
    marks = (opcodes.STREAM_ATTRIBUTE, opcodes.GROUP_LAUNCH_ATTRIBUTE)
    return instruction.opcode == "call" and not instruction.frontend_attributes.keys().isdisjoint(marks)


def wrap_stream_calls(module: Module) -> Module:
    """As XLA's wrappers do. A scheduled module is past them, so a bare kernel in it stays on the main stream."""
    editor = Editor(module)
    for computation in reversed(opcodes.sequences(module)):
        # JAX puts a call's annotations on the callee's instructions too. There they are cleared, one level deep.
        for call in filter(is_stream_call, editor.current(computation.name).callers):
            for each in (callee := editor[call.called[0]]):
                callee.update(_unannotated(each))
    takes_kernels = not module.is_scheduled
    return split(editor.finish(), lambda _, each: is_stream_call(each) or (takes_kernels and _is_stream_kernel(each)))


def _is_stream_kernel(instruction: Instruction) -> bool:
    is_kernel = not (opcodes.launches_nothing(instruction) or opcodes.is_start(instruction))
    is_own_kind = instruction.opcode in opcodes.COLLECTIVES | opcodes.CONTROL_FLOW
    return is_kernel and not is_own_kind and opcodes.STREAM_ATTRIBUTE in instruction.frontend_attributes


def with_sync(start: Instruction, is_sync: bool) -> Instruction:
    """The instruction with its `is_sync` flag set or cleared."""
    config = start.attributes.get("backend_config", "")
    if is_sync and not _IS_SYNC_VALUE.search(config):
        settings = start.backend_config
        settings["collective_backend_config"] = {**settings.get("collective_backend_config", {}), "is_sync": True}
        return start.edited(
            attributes=start.attributes | {"backend_config": json.dumps(settings, separators=(",", ":"))}
        )
    changed = _IS_SYNC_VALUE.sub(rf"\g<1>{str(is_sync).lower()}", config)
    return start if changed == config else start.edited(attributes=start.attributes | {"backend_config": changed})


def _unannotated(instruction: Instruction) -> Instruction:
    keys = (opcodes.STREAM_ATTRIBUTE, opcodes.GROUP_ATTRIBUTE)
    listed = parse_attributes(instruction.attribute("frontend_attributes")[1:-1])
    if not listed.keys() & keys:
        return instruction
    kept = ",".join(f"{key}={value}" for key, value in listed.items() if key not in keys)
    attributes = instruction.attributes | {"frontend_attributes": f"{{{kept}}}"}
    if not kept:
        del attributes["frontend_attributes"]
    return instruction.edited(attributes=attributes)


def _body(editor: Editor, computation: Computation, instruction: Instruction) -> Computation:
    body, name = editor.new_computation(f"{instruction.name}.async"), instruction.name
    shapes = enumerate(each.shape for each in computation.operands_of(instruction))
    given = tuple(body.add(f"{name}.operand", "parameter", shape, literal=number) for number, shape in shapes)
    work = with_sync(_unannotated(instruction), False)
    body.insert(work.edited(name=editor.names.fresh(f"{name}.work"), operands=given, control_predecessors=()))
    return body.finish()


def _pair(instruction: Instruction, body: Computation, names: Names, in_place: bool) -> list[Instruction]:
    attributes = with_sync(instruction, False).attributes
    own = {"calls": f"%{body.name}"}
    if in_place:
        results = ["1"] if not instruction.shape.is_tuple else [f"1,{i}" for i in range(len(instruction.operands))]
        pairs = ", ".join(f"{{{result}}}: ({number}, {{}})" for number, result in enumerate(results))
        own = {"output_to_operand_aliasing": f"{{{pairs}}}"} | own
    start = Instruction(
        names.fresh(f"{instruction.name}.start"),
        "async-start",
        tuple_of(tuple_of(*(parameter.shape for parameter in body.parameters)), instruction.shape),
        instruction.operands,
        format_attributes(own | _chosen(attributes, "frontend_attributes", "metadata", "backend_config")),
        instruction.control_predecessors,
        (body.name,),
        line=instruction.line,
    )
    shared = format_attributes(_chosen(attributes, "frontend_attributes", "metadata"))
    done = Instruction(instruction.name, "async-done", instruction.shape, (start.name,), shared, line=instruction.line)
    start.aliases = done.aliases = instruction.aliases
    return [start, done]


def _chosen(attributes: Mapping[str, str], *keys: str) -> dict[str, str]:
    return {key: attributes[key] for key in keys if key in attributes}
