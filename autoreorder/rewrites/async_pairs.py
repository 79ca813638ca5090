"""Turns instructions into `async-start` and `async-done` pairs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import tuple_of
from autoreorder.hlo.syntax import format_attributes, parse_attributes
from autoreorder.rewrites.names import Names

Choice = Callable[[Computation, Instruction], bool]

_IS_SYNC_VALUE = re.compile(r'(is_sync\\?"\s*:\s*)(?:true|false)')


def split(module: Module, is_chosen: Choice, is_in_place: Choice | None = None) -> Module:
    """The done takes the instruction's name and place, so its users are untouched. The start goes just before it."""
    sequences = opcodes.sequences(module)
    chosen = {c.name: {each.name for each in c.instructions if is_chosen(c, each)} for c in sequences}
    if not any(chosen.values()):
        return module
    names = Names(module)
    computations: dict[str, Computation] = {}
    for name, computation in module.computations.items():
        instructions: list[Instruction] = []
        for instruction in computation.instructions if chosen.get(name) else ():
            if instruction.name not in chosen[name]:
                instructions.append(instruction)
                continue
            body = _body(computation, instruction, names)
            computations[body.name] = body
            in_place = is_in_place is not None and is_in_place(computation, instruction)
            instructions += _pair(instruction, body, names, in_place)
        computations[name] = replace(computation, instructions=tuple(instructions)) if instructions else computation
    return replace(module, computations=computations)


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


def without_frontend_attributes(instruction: Instruction, keys: tuple[str, ...]) -> Instruction:
    listed = parse_attributes(instruction.attribute("frontend_attributes")[1:-1])
    if not listed.keys() & keys:
        return instruction
    kept = ",".join(f"{key}={value}" for key, value in listed.items() if key not in keys)
    attributes = instruction.attributes | {"frontend_attributes": f"{{{kept}}}"}
    if not kept:
        del attributes["frontend_attributes"]
    return instruction.edited(attributes=attributes)


def _body(computation: Computation, instruction: Instruction, names: Names) -> Computation:
    parameters = [
        Instruction(names.fresh(f"{instruction.name}.operand"), "parameter", operand.shape, literal=str(number))
        for number, operand in enumerate(computation.operands_of(instruction))
    ]
    work = without_frontend_attributes(instruction, (opcodes.STREAM_ATTRIBUTE, opcodes.GROUP_ATTRIBUTE))
    work = with_sync(work, False).edited(
        name=names.fresh(f"{instruction.name}.work"),
        operands=tuple(parameter.name for parameter in parameters),
        control_predecessors=(),
    )
    return Computation(names.fresh(f"{instruction.name}.async"), (*parameters, work), work.name)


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
