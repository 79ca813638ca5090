"""Which result arrays an instruction must store in one of its operands (XLA's `alias_info.cc`)."""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module, parse_aliasing
from autoreorder.hlo.shapes import Index

Slot = tuple[int, Index]  # an operand's or a parameter's number, and an array in it
Sharing = dict[Index, Slot]  # by index in the result

_UPDATE_EACH_OPERAND = ("all-reduce", "dynamic-update-slice", "scatter", "set-dimension-size")
_MAY_SHARE = frozenset({*_UPDATE_EACH_OPERAND, "collective-permute", "ragged-all-to-all", "while"})
_MAY_LEAD_TO_SHARING = _MAY_SHARE | {"call", "custom-call", "fusion"}  # the others cannot state any
_TRACED_IN_FUSIONS = ("bitcast", "reshape")


def forced_sharing(module: Module, instruction: Instruction, reduces_in_place: bool = True) -> Sharing:
    """For a start, indices count from its result. Calls and conditionals are left to the storage analysis.

    An order must allow for an all-reduce to be in place, but XLA puts it there only if that is declared.
    """
    is_wrapper = instruction.opcode == "async-start"
    found = (_through_callee if is_wrapper else _implied)(module, instruction, reduces_in_place)
    if "operand_aliasing" in instruction.attribute_text:
        at = opcodes.result_index(instruction)
        for index, slot in parse_aliasing(instruction.attribute("output_to_operand_aliasing")).items():
            found[index[len(at) :] if index[: len(at)] == at else index] = slot
    return found


def is_optionally_in_place(module: Module, instruction: Instruction) -> bool:
    """XLA drops an all-reduce's aliasing when it fuses it or makes it synchronous."""
    while "operand_aliasing" not in instruction.attribute_text:
        if instruction.opcode not in ("async-start", "fusion", "fusion-start"):
            return instruction.opcode == "all-reduce"
        body = module.computations[instruction.called[0]]
        instruction = body.root if body.called else body.prototype.root  # a rewrite may have dropped that one's callees
    return False


def _implied(module: Module, instruction: Instruction, reduces_in_place: bool) -> Sharing:
    kind = instruction.opcode.removesuffix("-start")
    if kind == "fusion" and instruction.called:
        return _through_callee(module, instruction, reduces_in_place)
    if kind not in _MAY_SHARE or (kind == "all-reduce" and not reduces_in_place):
        return {}
    leaves = (index for index, _ in opcodes.result_shape(instruction).leaves())
    if kind in _UPDATE_EACH_OPERAND:
        return {index: (index[0] if index else 0, ()) for index in leaves}
    if kind == "ragged-all-to-all" or (kind == "collective-permute" and instruction.attribute("slice_sizes")):
        return {index: (1, index) for index in leaves}
    if kind == "while":
        return {index: (0, index) for index in leaves}
    return {}


def _through_callee(module: Module, caller: Instruction, reduces_in_place: bool) -> Sharing:
    """Of a fusion, or of an async start, which may wrap a whole group of collectives."""
    body = module.computations[caller.called[0]]
    if caller.opcode == "fusion" and _MAY_LEAD_TO_SHARING.isdisjoint(body.opcodes):
        return {}
    known, key = module.analyses.setdefault(_through_callee, {}), (module.body_keys[body.name], reduces_in_place)
    if key not in known:
        body = body if body.called else body.prototype
        leaves = (index for index, _ in body.root.shape.leaves())
        known[key] = {at: slot for at in leaves if (slot := _overwritten_parameter(module, body, at, reduces_in_place))}
    return dict(known[key])


def _overwritten_parameter(module: Module, body: Computation, index: Index, reduces_in_place: bool) -> Slot | None:
    """Follows one result of a fusion back through views and in-place updates. It takes at least one update."""
    instruction, is_updated = body.root, False
    while instruction.opcode != "parameter":
        operand = 0
        if instruction.opcode == "tuple":
            operand, index = index[0], index[1:]
        elif instruction.opcode == "get-tuple-element":
            index = (instruction.number, *index)
        elif instruction.opcode not in _TRACED_IN_FUSIONS:
            slot = forced_sharing(module, instruction, reduces_in_place).get(index)
            if slot is None:
                return None
            (operand, index), is_updated = slot, True
        instruction = body.by_name[instruction.operands[operand]]
    return (instruction.number, index) if is_updated else None
