"""A module under change: instructions are added, replaced and removed in place, and `finish` makes a `Module` again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index, Shape, tuple_of
from autoreorder.hlo.syntax import format_attributes, parse_attributes
from autoreorder.rewrites.names import Names


def with_element(shape: Shape, index: Index, element: Shape) -> Shape:
    if not index:
        return element
    elements = list(shape.elements)
    elements[index[0]] = with_element(elements[index[0]], index[1:], element)
    return tuple_of(*elements)


def source_metadata(instruction: Instruction) -> dict[str, str]:
    """The attribute that gives a new instruction this one's source line, without the names that profiles go by."""
    fields = parse_attributes(instruction.attribute("metadata")[1:-1])
    kept = [f"{key}={value}" for key, value in fields.items() if key not in ("deduplicated_name", "scheduling_name")]
    return {"metadata": f"{{{' '.join(kept)}}}"} if kept else {}


class Draft:
    """One computation. Instructions are named, not held, since each change replaces them."""

    def __init__(self, name: str, names: Names, source: Computation | None = None) -> None:
        self.name, self._names, self._source = name, names, source
        self.by_name = dict(source.by_name) if source else {}
        self.order = list(self.by_name)
        self.root_name = source.root_name if source else ""

    def __getitem__(self, name: str) -> Instruction:
        return self.by_name[name]

    def __iter__(self) -> Iterator[Instruction]:
        return iter([self.by_name[name] for name in self.order])

    def place(self, name: str) -> int:
        return self.order.index(name)

    def parameter(self, number: int = 0) -> Instruction:
        return next(each for each in self if each.opcode == "parameter" and each.number == number)

    def users(self, name: str) -> list[Instruction]:
        return [each for each in self if name in each.operands]

    def insert(self, instruction: Instruction, place: int | None = None) -> str:
        """With no place, it goes last and becomes the root."""
        self.by_name[instruction.name] = instruction
        self.order.insert(len(self.order) if place is None else place, instruction.name)
        if place is None:
            self.root_name = instruction.name
        return instruction.name

    def add(
        self,
        stem: str,
        opcode: str,
        shape: Shape,
        operands: Sequence[str] = (),
        *,
        place: int | None = None,
        callee: Draft | None = None,
        literal: object = "",
        attributes: Mapping[str, str] | None = None,
        **more: str,
    ) -> str:
        attributes = {**(attributes or {}), **more} | ({"calls": f"%{callee.name}"} if callee else {})
        new = Instruction(self._names.fresh(stem), opcode, shape, tuple(operands), format_attributes(attributes))
        new.called, new.literal = (callee.name,) if callee else (), str(literal)
        return self.insert(new, place)

    def add_parameters(self, shapes: Iterable[Shape]) -> list[str]:
        return [self.add(f"{self.name}.p{n}", "parameter", shape, literal=n) for n, shape in enumerate(shapes)]

    def move(self, name: str, place: int) -> None:
        """It then stands just before the instruction that is now at `place`."""
        now = self.place(name)
        self.order.insert(place - 1 if place > now else place, self.order.pop(now))

    def update(self, instruction: Instruction) -> None:
        """Takes the place of the instruction of the same name."""
        self.by_name[instruction.name] = instruction

    def reshape(self, name: str, index: Index, element: Shape) -> None:
        self.update(self[name].edited(shape=with_element(self[name].shape, index, element)))

    def set_operand(self, user: str, number: int, operand: str) -> None:
        operands = self[user].operands
        self.update(self[user].edited(operands=(*operands[:number], operand, *operands[number + 1 :])))

    def order_after(self, name: str, earlier: Iterable[str]) -> None:
        wanted = tuple(dict.fromkeys((*self[name].control_predecessors, *earlier)))
        if wanted != self[name].control_predecessors:
            self.update(self[name].edited(control_predecessors=wanted))

    def redirect(self, old: str, new: str, spared: Sequence[str] = ()) -> None:
        """All users of `old` but the spared ones take `new`."""
        for user in self.users(old):
            if user.name != new and user.name not in spared:
                self.update(user.edited(operands=tuple(new if each == old else each for each in user.operands)))
        if self.root_name == old:
            self.root_name = new

    def remove(self, name: str, heirs: Sequence[str] = ()) -> None:
        """What had to follow it follows its heirs, and what it had to follow."""
        removed = self.by_name.pop(name)
        self.order.remove(name)
        for later in (each for each in self if name in each.control_predecessors):
            kept = tuple(each for each in later.control_predecessors if each != name)
            self.update(later.edited(control_predecessors=kept))
            self.order_after(later.name, (*heirs, *removed.control_predecessors))

    def finish(self) -> Computation:
        source, instructions = self._source, self._with_sound_implicit_names()
        root_name = instructions[self.root_name].name
        listed = tuple(instructions.values())
        if source is None:
            return Computation(self.name, listed, root_name)
        if listed == source.instructions and root_name == source.root_name:
            return source
        new = replace(source, instructions=listed, root_name=root_name)
        return new if _signature(new) == _signature(source) else replace(new, opening=None)

    def _with_sound_implicit_names(self) -> dict[str, Instruction]:
        """`t#1` stands for a line only while it takes element 1 of `t`, has no control edge and is not the root."""
        pinned = {name for each in self for name in each.control_predecessors} | {self.root_name}
        renamed: dict[str, str] = {}
        found = {}
        for each in self:
            name = each.name
            if not renamed.keys().isdisjoint((*each.operands, *each.control_predecessors)):
                each = each.edited(
                    operands=tuple(renamed.get(n, n) for n in each.operands),
                    control_predecessors=tuple(renamed.get(n, n) for n in each.control_predecessors),
                )
            if each.is_implicit and (
                name in pinned or each.control_predecessors or name != f"{each.operands[0]}#{each.number}"
            ):
                renamed[name] = self._names.fresh(name.replace("#", "."))
            found[name] = each.edited(name=renamed[name]) if name in renamed else each
        return found


def _signature(computation: Computation) -> list[Shape]:
    return [each.shape for each in (*computation.parameters, computation.root)]


class Editor:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.names = Names(module)
        self._drafts: dict[str, Draft] = {}

    def __getitem__(self, name: str) -> Draft:
        if name not in self._drafts:
            self._drafts[name] = Draft(name, self.names, self.module.computations[name])
        return self._drafts[name]

    def new_computation(self, stem: str) -> Draft:
        draft = Draft(self.names.fresh(stem), self.names)
        self._drafts[draft.name] = draft
        return draft

    def finish(self) -> Module:
        """Callees come before their callers, and those that lost their last caller are dropped."""
        given = self.module.computations
        everything = given | {name: draft.finish() for name, draft in self._drafts.items()}
        once_called = {name for each in given.values() for caller in each.callers for name in caller.called}
        alive = _with_callees((name for name in given if name not in once_called), everything)
        listed = _with_callees((name for name in given if name in alive), everything)
        return replace(self.module, computations=listed)


def _with_callees(names: Iterable[str], everything: dict[str, Computation]) -> dict[str, Computation]:
    found: dict[str, Computation] = {}

    def visit(name: str) -> None:
        if name in found:
            return
        for callee in (callee for caller in everything[name].callers for callee in caller.called):
            visit(callee)
        found[name] = everything[name]

    for name in names:
        visit(name)
    return found
