"""Writes a module back into the proto that it was read from: its schedule, and what a rewrite changed."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.proto_fields import store_attributes, store_literal
from autoreorder.hlo.proto_reader import ProtoOrigin
from autoreorder.hlo.proto_schema import LOCAL_ID_BITS, MESSAGES
from autoreorder.hlo.proto_shapes import decode_shape, encode_shape


def format_proto(module: Module) -> bytes:
    """An HloProto loses its buffer assignment, which held for the old order only."""
    origin: ProtoOrigin = module.origin
    message = MESSAGES["Module"].FromString(origin.data)
    is_rewritten = list(module.computations) != list(origin.computations) or not all(
        _is_only_reordered(each, origin) for each in module.computations.values()
    )
    if is_rewritten:
        _Rewriter(module, MESSAGES["Module"].FromString(origin.data)).replace_computations(message)
    if module.is_scheduled:
        _set_schedule(message, module)
    data = bytes(message.SerializeToString())
    return bytes(MESSAGES["HloProto"](hlo_module=data).SerializeToString()) if origin.is_wrapped else data


def _is_only_reordered(computation: Computation, origin: ProtoOrigin) -> bool:
    read = origin.computations.get(computation.name)
    if read is None or read.root_name != computation.root_name:
        return False
    return read is computation or set(read.instructions) == set(computation.instructions)


def _set_schedule(message: Any, module: Module) -> None:
    """XLA wants a sequence for every computation that is not the inside of a fusion."""
    callers = (each for each in module.computations.values() if "fusion" in each.opcodes)
    fused = {name for each in callers for i in each.callers if i.opcode == "fusion" for name in i.called}
    had_sequence = {entry.key for entry in message.schedule.sequences}
    was_left_out = {each.name for each in message.computations if had_sequence and each.id not in had_sequence}
    needed = {each.name for each in opcodes.sequences(module)} | (
        module.computations.keys() - module.origin.computations.keys()
    )
    message.ClearField("schedule")
    for each in message.computations:
        if each.name in fused or (each.name in was_left_out and each.name not in needed):
            continue
        ids = {instruction.name: instruction.id for instruction in each.instructions}
        sequence = message.schedule.sequences.add(key=each.id).value.instruction_ids
        sequence.extend(ids[name] for name in module.computations[each.name].names)


class _Rewriter:
    def __init__(self, module: Module, source: Any) -> None:
        self.module, self.source = module, source
        self.payloads, self.caller_order = list(source.payloads), opcodes.caller_order(module)
        self.read = {each.name: each for each in source.computations}
        highest = max(instruction.id for each in source.computations for instruction in each.instructions)
        self.has_local_ids = highest >> LOCAL_ID_BITS > 0
        self.fresh_instruction_ids = count(highest + 1)
        fresh_ids = count(max(each.id for each in source.computations) + 1)
        self.ids = {name: self.read[name].id if name in self.read else next(fresh_ids) for name in module.computations}

    def replace_computations(self, message: Any) -> None:
        message.ClearField("computations")
        threads = self.threads()
        for name, computation in self.module.computations.items():
            target = message.computations.add()
            if name in self.read:
                target.CopyFrom(self.read[name])
            elif threads.get(name):
                target.execution_thread = threads[name]
            if not _is_only_reordered(computation, self.module.origin):
                self.fill_computation(target, computation)

    def threads(self) -> dict[str, str]:
        """A new computation runs on its caller's thread, or on the one that its `async-start` names."""
        found = {name: each.execution_thread for name, each in self.read.items()}
        for name, computation in reversed(self.module.computations.items()):
            own = found.get(name, "")
            for caller in () if computation.prototype is not computation else computation.callers:
                is_start = caller.opcode == "async-start"
                for callee in caller.called:
                    found.setdefault(callee, caller.attribute("async_execution_thread") if is_start else own)
        return found

    def instruction_ids(self, computation: Computation) -> Iterator[int]:
        return count(self.ids[computation.name] << LOCAL_ID_BITS) if self.has_local_ids else self.fresh_instruction_ids

    def fill_computation(self, target: Any, computation: Computation) -> None:
        ids = dict(zip(computation.by_name, self.instruction_ids(computation), strict=False))
        # XLA breaks ties in its allocation by the callers' ids, so those must not depend on the order that was found.
        callers = [each for each in computation.callers if each.opcode in opcodes.CALLERS]
        ranked = sorted(callers, key=self.caller_order)
        ids |= {each.name: ids[place.name] for each, place in zip(ranked, callers, strict=True)}
        target.name, target.id, target.root_id = (
            computation.name,
            self.ids[computation.name],
            ids[computation.root_name],
        )
        target.ClearField("instructions")
        written = {each.name: self.add_instruction(target, each, ids) for each in computation.instructions}
        target.ClearField("program_shape")
        target.program_shape.result = written[computation.root_name].shape
        for parameter in computation.parameters:
            target.program_shape.parameters.append(written[parameter.name].shape)
            target.program_shape.parameter_names.append(parameter.name)

    def add_instruction(self, computation: Any, instruction: Instruction, ids: dict[str, int]) -> Any:
        target = computation.instructions.add()
        if instruction.origin:
            place, index = instruction.origin
            target.CopyFrom(self.source.computations[place].instructions[index])
        is_renamed = target.name != instruction.name
        target.name, target.opcode, target.id = instruction.name, instruction.opcode, ids[instruction.name]
        if not instruction.origin or decode_shape(target.shape) != instruction.shape:
            target.shape = encode_shape(instruction.shape)
            target.ClearField("original_value")  # a tree that must have the form of the shape
        if instruction.opcode == "parameter":
            target.parameter_number = instruction.number
        if instruction.opcode == "constant" and not instruction.origin:
            store_literal(target, instruction)
        called = instruction.called[::-1] if instruction.opcode == "while" else instruction.called
        target.called_computation_ids[:] = [self.ids[name] for name in called]
        target.operand_ids[:] = [ids[name] for name in instruction.operands]
        target.control_predecessor_ids[:] = [ids[name] for name in instruction.control_predecessors]
        store_attributes(target, instruction, self.payloads)
        if is_renamed and target.metadata.scheduling_name:  # XLA's strict PGLE check wants the two to agree
            target.metadata.scheduling_name = instruction.name
        return target
