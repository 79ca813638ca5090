"""The input's loop while a law is applied to it. It shares no code with the rewrite."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.pipelined import with_move
from autoreorder.hlo.shapes import Shape, tuple_of

ELEMENT = "get-tuple-element"
_IMPURE = frozenset({"custom-call", "infeed", "outfeed", "rng", "rng-get-and-update-state", "select-and-scatter"})
_IMPURE |= opcodes.COMMUNICATING | opcodes.CONTROL_FLOW | {"collective-reduce", "scatter"}
_OFFSETS = "dynamic_slice_config"


class FalsePremiseError(Exception):
    """The message is the fault."""


def require(premise: object, otherwise: str) -> None:
    if not premise:
        raise FalsePremiseError(otherwise)


def needed(instructions: dict[str, Instruction], names: Iterable[str]) -> list[Instruction]:
    """These and all that leads to them, in order."""
    wanted = set(names)
    for each in reversed(instructions.values()):
        wanted.update(each.operands if each.name in wanted else ())
    return [each for each in instructions.values() if each.name in wanted]


class StraightLine:
    """New instructions that run one after the other."""

    def __init__(self, fresh: Iterator[int]) -> None:
        self.fresh, self.instructions = fresh, list[Instruction]()

    def name(self) -> str:
        return f"a moved value ({next(self.fresh)})"  # no name in a module has a space

    def add(self, opcode: str, shape: Shape, operands: Iterable[str] = (), text: str = "", literal: str = "") -> str:
        self.instructions.append(Instruction(self.name(), opcode, shape, tuple(operands), text, literal=literal))
        return self.instructions[-1].name

    def copy(self, name: str, shape: Shape) -> str:
        return self.add("copy", shape, [name])

    def take(self, whole: str, number: int, shape: Shape) -> str:
        return self.add(ELEMENT, shape, [whole], f", index={number}")


class Reference:
    """It will run `prologue`, then in each trip `top`, `body` and `bottom`, and then `epilogue`.

    Element k of the state has the shape `shapes[k]`, starts as `firsts[k]`, and goes on as `nexts[k]`.
    """

    def __init__(self, module: Module, home: Computation, loop: Instruction, name: str, fresh: Iterator[int]) -> None:
        self.module, self.home, self.loop = module, home, loop
        self.condition, self.source = module.callees(loop)
        self.body = _seen_through_barriers(self.source)
        self.state, root = self.source.parameters[0], self.body.pop(self.source.root_name)
        require(opcodes.trip_count(module, loop), "its loop is not known to run")
        states = {self.state.name, self.condition.parameters[0].name, root.name}
        users = (each for each in (*self.body.values(), *self.condition.instructions) if states & set(each.operands))
        require(root.opcode == "tuple" and all(each.opcode == ELEMENT for each in users), "its state is used whole")
        self.prologue, self.top, self.bottom, self.epilogue = (StraightLine(fresh) for _ in range(4))
        self.shapes, self.nexts = list(self.state.shape.elements), list(root.operands)
        self.firsts = [self.prologue.take(loop.operands[0], k, shape) for k, shape in enumerate(self.shapes)]
        self.callees: dict[str, Computation] = {}
        self.results: dict[int, str] = {}  # those elements of the loop's result that the epilogue makes
        self.unordered: set[str] = set()  # whose control edges only stood for hazards that are gone
        self.start = self.body.get(name, self.state)
        self.done = self.body[opcodes.dones_by_start(self.source).get(name, self.start).name]
        self.pair = {self.start.name, self.done.name}
        self._require_free_collective()

    def _require_free_collective(self) -> None:
        start = self.start
        require(opcodes.kind(self.module, start) in opcodes.COLLECTIVES - {"ragged-all-to-all"}, "it is no collective")
        require(self.done.operands == (start.name,) or not opcodes.is_start(start), "its done is not in its loop")
        require(opcodes.GROUP_ATTRIBUTE not in start.attribute_text, "it is in a scheduling group")
        work = opcodes.wrapped(self.module, start)
        beside = [] if work is start else self.module.callees(start)[0].instructions
        require(all(each is work or each.opcode == "parameter" for each in beside), "it does not run alone")
        edges = [{each.name, earlier} for each in self.body.values() for earlier in each.control_predecessors]
        for other in (self.source.by_name[name] for edge in edges if edge & self.pair for name in edge - self.pair):
            kind = opcodes.kind(self.module, self.body[other.operands[0]] if opcodes.is_done(other) else other)
            require(kind not in opcodes.COLLECTIVES, "a control edge orders it with another collective")

    def now(self, k: int) -> str:
        """Element k at the top of a trip."""
        return self.top.take(self.state.name, k, self.shapes[k])

    def final(self, k: int) -> str:
        return self.epilogue.take(self.loop.name, k, self.shapes[k])

    def first(self, k: int) -> str:
        return self.prologue.copy(self.firsts[k], self.shapes[k])

    def carry(self, shape: Shape, first: str, following: str) -> int:
        """Adds an element to the state."""
        self.shapes.append(shape)
        self.firsts.append(first)
        self.nexts.append(following)
        return len(self.shapes) - 1

    def again(
        self,
        block: StraightLine,
        part: list[Instruction],
        state: Callable[[int], str],
        given: dict[str, str] | None = None,
    ) -> dict[str, str]:
        """Runs a part of the body, which must be pure, on another state. Returns its new names."""
        renamed = dict(given or {})
        for each in (each for each in part if each is not self.state):
            if each.operands == (self.state.name,):
                renamed[each.name] = state(each.number)
                continue
            operands, renamed[each.name] = tuple(renamed[name] for name in each.operands), block.name()
            plain = each if each.name in self.pair or opcodes.is_done(each) else self._by_index(each, each.name)
            block.instructions.append(plain.edited(name=renamed[each.name], operands=operands, control_predecessors=()))
        return renamed

    def _by_index(self, instruction: Instruction, name: str) -> Instruction:
        """The same work with no offsets that hold in one trip alone. XLA derived those from the index operands."""
        is_bound = instruction.attribute("kind") == "kCustom" or "memcpy" in instruction.attribute("backend_config")
        is_pure = instruction.opcode.removesuffix("-start") not in _IMPURE
        require(is_pure and not is_bound and not instruction.shape.on_host, f"{name} cannot move with it")
        called = []
        for callee in self.module.callees(instruction):
            plain = tuple(self._by_index(each, name) for each in callee.instructions)
            if plain != callee.instructions:
                callee = Computation(self.top.name(), plain, callee.root_name)
                self.callees[callee.name] = callee
            called.append(callee.name)
        if tuple(called) != instruction.called:
            instruction = instruction.edited(called=tuple(called))
        if _OFFSETS not in (config := instruction.backend_config):
            return instruction
        del config[_OFFSETS]
        return instruction.edited(attributes=instruction.attributes | {"backend_config": json.dumps(config)})

    def finished(self, direction: str) -> Module:
        shape, tested = tuple_of(*self.shapes), self.condition.parameters[0]
        root, ordered = self.bottom.add("tuple", shape, self.nexts), self.body.keys() - self.unordered
        middle = (_with_edges_among(each, ordered) for each in self.body.values() if each is not self.state)
        body = (self.state.edited(shape=shape), *self.top.instructions, *middle, *self.bottom.instructions)
        condition = tuple(each.edited(shape=shape) if each is tested else each for each in self.condition.instructions)
        changed = {
            self.source.name: Computation(self.source.name, body, root),
            self.condition.name: Computation(self.condition.name, condition, self.condition.root_name),
            self.home.name: self._home(shape, direction),
        }
        listed = list((self.module.computations | changed).items())
        at = list(self.module.computations).index(self.source.name)
        return replace(self.module, computations=dict([*listed[:at], *self.callees.items(), *listed[at:]]))

    def _home(self, shape: Shape, direction: str) -> Computation:
        old = self.loop
        new = old.edited(shape=shape, operands=(self.prologue.add("tuple", shape, self.firsts),))
        elements = [self.results.get(k) or self.final(k) for k in range(len(old.shape.elements))]
        result = {old.name: self.epilogue.add("tuple", old.shape, elements)}
        home: list[Instruction] = []
        for each in self.home.instructions:
            if each is old:
                home += [*self.prologue.instructions, with_move(new, direction, self.start.name)]
                home += self.epilogue.instructions
            elif old.name in each.operands:
                home.append(each.edited(operands=tuple(result.get(name, name) for name in each.operands)))
            else:
                home.append(each)
        return Computation(self.home.name, tuple(home), result.get(self.home.root_name, self.home.root_name))


def _seen_through_barriers(body: Computation) -> dict[str, Instruction]:
    source, found = dict[str, str](), dict[str, Instruction]()
    for each in body.instructions:
        operands = tuple(source.get(name, name) for name in each.operands)
        require(all(name in found for name in operands), "its loop's body is out of order")
        if each.opcode == "opt-barrier":
            source[each.name] = operands[0]
        elif each.opcode == ELEMENT and found[operands[0]].opcode == "tuple":
            source[each.name] = found[operands[0]].operands[each.number]
        found[each.name] = each if operands == each.operands else each.edited(operands=operands)
    return found


def _with_edges_among(instruction: Instruction, names: set[str]) -> Instruction:
    kept = tuple(each for each in instruction.control_predecessors if {each, instruction.name} <= names)
    return instruction if kept == instruction.control_predecessors else instruction.edited(control_predecessors=kept)
