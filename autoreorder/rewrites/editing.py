"""The editor that every rewrite works through: it changes a module in place, and `finish` makes a `Module` again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index, Shape, tuple_of
from autoreorder.hlo.syntax import format_attributes, parse_attributes

OWN_THEIR_CALLEES = ("async-start", "conditional", "fusion", "while")  # XLA lets no two of these share one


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


def rewired(instruction: Instruction, renamed: Mapping[str, str], name: str) -> Instruction:
    """Under this name, with its operands and control predecessors renamed. A profile still finds it."""
    operands = tuple(renamed[operand] for operand in instruction.operands)
    after = tuple(dict.fromkeys(renamed[earlier] for earlier in instruction.control_predecessors))
    if instruction.is_implicit:
        name = f"{operands[0]}#{instruction.number}"
    if (name, operands, after) == (instruction.name, instruction.operands, instruction.control_predecessors):
        return instruction
    aliases = (instruction.name, *instruction.aliases) if name != instruction.name else instruction.aliases
    return instruction.edited(name=name, operands=operands, control_predecessors=after, aliases=aliases)


class Names:
    """XLA wants the names of a module's instructions and computations to be unique."""

    def __init__(self, module: Module) -> None:
        self._module, self._next = module, dict[str, int]()

    @cached_property
    def _taken(self) -> set[str]:
        computations = self._module.computations
        return {*computations, *chain.from_iterable(each.names for each in computations.values())}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 0) + 1
            name = f"{wanted}.{self._next[wanted]}"
        self._taken.add(name)
        return name


class ComputationEditor:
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

    def take_all(self) -> list[Instruction]:
        """Empties it, for a rewrite that writes it afresh with `append`, in linear time."""
        instructions, self.by_name, self.order = list(self), {}, []
        return instructions

    def append(self, instruction: Instruction) -> str:
        """It goes last, unless one of its name is there already. The root stays."""
        if instruction.name not in self.by_name:
            self.insert(instruction, len(self.order))
        return instruction.name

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
        callee: ComputationEditor | None = None,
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

    def sink(self, name: str) -> None:
        """Moves it, with its bitcasts, down to the first other instruction that needs it."""
        moving = [name]
        for each in list(self)[self.place(name) + 1 :]:
            if set(moving).isdisjoint((*each.operands, *each.control_predecessors)):
                continue
            if each.opcode != "bitcast":
                for moved in moving:
                    self.move(moved, self.place(each.name))
                return
            moving.append(each.name)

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

    def drop_unused(self, may_go: Callable[[Instruction], bool]) -> None:
        """Those that may go and that nothing which stays needs, the last first."""
        needed, kept = {self.root_name}, []
        for each in reversed(self.take_all()):
            if each.name in needed or not may_go(each):
                needed.update(each.operands, each.control_predecessors)
                kept.append(each)
        for each in reversed(kept):
            self.append(each)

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
        if "#" not in "".join(self.order):
            return {name: self.by_name[name] for name in self.order}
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
    """`editor[name]` is a computation under change. `module` stays as it was given."""

    def __init__(self, module: Module, names: Names | None = None) -> None:
        self.module, self.names = module, names or Names(module)
        self._sources = dict(module.computations)  # with the clones
        self._edited: dict[str, ComputationEditor] = {}

    def __getitem__(self, name: str) -> ComputationEditor:
        if name not in self._edited:
            self._edited[name] = ComputationEditor(name, self.names, self._sources[name])
        return self._edited[name]

    def current(self, name: str) -> Computation:
        return self._edited[name].finish() if name in self._edited else self._sources[name]

    def new_computation(self, stem: str) -> ComputationEditor:
        new = ComputationEditor(self.names.fresh(stem), self.names)
        self._edited[new.name] = new
        return new

    def clone(self, original: Instruction, operands: Sequence[str], suffix: str) -> Instruction:
        """It has no control edges, since hazards say where it may stand, and is in no computation yet."""
        return original.edited(
            name=self.names.fresh(original.name.replace("#", ".") + suffix),
            operands=tuple(operands),
            control_predecessors=(),
            called=self.own_callees(original, suffix),
            aliases=(original.name, *original.aliases),
        )

    def own_callees(self, instruction: Instruction, suffix: str = "") -> tuple[str, ...]:
        """The callees for a copy of the instruction."""
        if instruction.opcode not in OWN_THEIR_CALLEES:
            return instruction.called
        return tuple(self._cloned(self.current(name), suffix) for name in instruction.called)

    def _cloned(self, computation: Computation, suffix: str) -> str:
        renamed, instructions = dict[str, str](), []
        for each in computation.instructions:
            copy = rewired(each, renamed, each.name if each.is_implicit else self.names.fresh(each.name + suffix))
            instructions.append(copy.edited(called=self.own_callees(copy, suffix)))
            renamed[each.name] = copy.name
        name, root_name = self.names.fresh(computation.name + suffix), renamed[computation.root_name]
        self._sources[name] = Computation(name, tuple(instructions), root_name, None, computation.closing)
        return name

    def add_state(self, home: str, loop: str, first: str, following: str) -> int:
        """Appends an element to a plain state: `first` in `home`, `following` in the body. Returns its number."""
        outer = self[home]
        condition, body = (self[name] for name in outer[loop].called)
        shape = tuple_of(*outer[loop].shape.elements, outer[first].shape)
        for sequence, name, added in ((outer, outer[loop].operands[0], first), (body, body.root_name, following)):
            sequence.update(sequence[name].edited(shape=shape, operands=(*sequence[name].operands, added)))
        for sequence, name in ((outer, loop), (body, body.parameter().name), (condition, condition.parameter().name)):
            sequence.reshape(name, (), shape)
        return len(shape.elements) - 1

    def finish(self) -> Module:
        """Callees come before their callers, and those that lost their last caller are dropped."""
        if not self._edited:
            return self.module
        given = self.module.computations
        everything = self._sources | {name: each.finish() for name, each in self._edited.items()}
        once_called = {name for each in given.values() for name in each.called}
        alive = _with_callees((name for name in given if name not in once_called), everything)
        listed = _with_callees((name for name in given if name in alive), everything)
        return replace(self.module, computations=listed)


def _with_callees(names: Iterable[str], everything: dict[str, Computation]) -> dict[str, Computation]:
    found: dict[str, Computation] = {}

    def visit(name: str) -> None:
        if name in found:
            return
        for callee in everything[name].called:
            visit(callee)
        found[name] = everything[name]

    for name in names:
        visit(name)
    return found
