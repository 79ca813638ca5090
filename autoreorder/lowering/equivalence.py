"""Whether two sequences compute the same thing, whatever their order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.text_reader import CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE
from autoreorder.lowering.aliasing import forced_sharing
from autoreorder.rewrites.streams import is_stream_call

PLUMBING = ("tuple", "get-tuple-element")  # spelled in several ways, and changed by inlining
_COMPARED_APART = {*CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE, "backend_config", "frontend_attributes", "metadata"}
_ANNOTATIONS = (opcodes.GROUP_ATTRIBUTE, opcodes.STREAM_ATTRIBUTE)  # XLA clears these inside a wrapped call


class Comparison:
    """A reorder may flip `is_sync`, add control edges, and split a collective or a stream call.

    The done of such a pair keeps the name.
    """

    def __init__(self, before: Module, after: Module) -> None:
        self.before, self.after = before, after
        self._numbers: dict[Any, int] = {}  # equal values get equal small numbers, so no comparison recurses
        self._same_bodies: dict[tuple[str, str], bool] = {}

    def differences(self, old: Computation, new: Computation) -> Iterator[str]:
        starts = self.added_starts(old, new)
        old_names, new_names = ({i.name for i in c.instructions if i.opcode not in PLUMBING} for c in (old, new))
        yield from (f"{name} is missing" for name in sorted(old_names - new_names))
        yield from (f"{name} is new" for name in sorted(new_names - old_names - {s.name for s in starts.values()}))
        old_values, new_values = self.values(old), self.values(new)
        if old_values[old.root_name] != new_values[new.root_name]:
            yield f"the result of {old.name} was changed"
        for name in sorted(old_names & new_names):
            was, now = old.by_name[name], starts.get(name) or new.by_name[name]
            if [old_values[operand] for operand in was.operands] != [new_values[operand] for operand in now.operands]:
                yield f"the operands of {name} were changed"
            elif not (self.is_split(was, now, new.by_name[name]) if name in starts else self.is_same(was, now)):
                yield f"{name} was changed"
            kept = {*now.control_predecessors, *new.by_name[name].control_predecessors}
            for lost in sorted((set(was.control_predecessors) - kept) & new_names):
                yield f"{name} lost its control edge from {lost}"

    @staticmethod
    def added_starts(old: Computation, new: Computation) -> dict[str, Instruction]:
        """The start that each split instruction has gained, by the instruction's name."""
        return {
            done.name: new.by_name[start]
            for start, done in opcodes.dones_by_start(new).items()
            if done.name in old.by_name and not opcodes.is_done(old.by_name[done.name]) and start not in old.by_name
        }

    def values(self, computation: Computation) -> dict[str, Any]:
        """For each instruction a value that sees through tuples: a number, or a tuple of numbers."""
        found: dict[str, Any] = {}
        tuples: dict[int, tuple[int, ...]] = {}
        for each in computation.instructions:
            key: Any = each.name
            if each.opcode == "tuple":
                key = ("tuple", *(found[operand] for operand in each.operands))
            elif each.opcode == "get-tuple-element":
                whole = found[each.operands[0]]
                if each.number < len(tuples.get(whole, ())):
                    found[each.name] = tuples[whole][each.number]
                    continue
                key = ("element", whole, each.number)
            found[each.name] = self._numbers.setdefault(key, len(self._numbers))
            if each.opcode == "tuple":
                tuples[found[each.name]] = key[1:]
        return found

    def is_same(self, was: Instruction, now: Instruction) -> bool:
        if was is not now and (was.opcode, was.shape, was.literal) != (now.opcode, now.shape, now.literal):
            return False
        if was.attribute_text != now.attribute_text:
            moved = opcodes.is_start(was) and _stream(was) != _stream(now)
            if moved or _settings(was) != _settings(now):
                return False
        return self.has_same_callees(was, now)

    def is_split(self, was: Instruction, start: Instruction, done: Instruction) -> bool:
        work = opcodes.wrapped(self.after, start)
        wanted = {key: value for key, value in _settings(was).items() if key != "backend_config"}
        return (
            (was.opcode in opcodes.COLLECTIVES or is_stream_call(was))
            and opcodes.kind(self.after, start) == was.opcode
            and _stream(start) == _stream(was)
            and done.shape == opcodes.result_shape(start) == was.shape
            and wanted == {k: v for k, v in _settings(work).items() if k in wanted or k != "backend_config"}
            and forced_sharing(self.after, start) == forced_sharing(self.before, was)
            and (work is start or _passes_operands_on(self.after.callees(start)[0]))
            and self.has_same_callees(was, work)
        )

    def has_same_callees(self, was: Instruction, now: Instruction) -> bool:
        """Sequences are compared in their own right, so their names suffice here."""
        if was.opcode.removesuffix("-start") in opcodes.CONTROL_FLOW or len(was.called) != len(now.called):
            return was.called == now.called
        return all(map(self.is_same_body, self.before.callees(was), self.after.callees(now)))

    def is_same_body(self, old: Computation, new: Computation) -> bool:
        if old is new and not old.callers:
            return True
        key = (old.name, new.name)
        if key not in self._same_bodies:
            self._same_bodies[key] = (
                all(self.has_same_callees(each, each) for each in old.callers)
                if old is new
                else next(self.differences(old, new), None) is None
            )
        return self._same_bodies[key]


def _stream(instruction: Instruction) -> str | None:
    return instruction.frontend_attributes.get(opcodes.STREAM_ATTRIBUTE)


def _passes_operands_on(body: Computation) -> bool:
    return body.root.operands == tuple(parameter.name for parameter in body.parameters)


def _settings(instruction: Instruction) -> dict[str, Any]:
    """The attributes that bear on what it computes."""
    found: dict[str, Any] = {k: v for k, v in instruction.attributes.items() if k not in _COMPARED_APART}
    found["frontend_attributes"] = {k: v for k, v in instruction.frontend_attributes.items() if k not in _ANNOTATIONS}
    config = instruction.backend_config
    if isinstance(collective := config.get("collective_backend_config"), dict):
        collective.pop("is_sync", None)
        if not collective:
            del config["collective_backend_config"]
    is_opaque = not instruction.backend_config and instruction.attribute("backend_config") != "{}"
    found["backend_config"] = (instruction.attribute("backend_config") or {}) if is_opaque else config
    return found
