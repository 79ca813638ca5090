"""Which collectives of a loop can run a trip ahead or a trip late, and what must move with each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Computation, Instruction, Module, parse_aliasing
from autoreorder.hlo.pipelined import moves_of
from autoreorder.hlo.shapes import Index
from autoreorder.hlo.streams import Streams
from autoreorder.rewrites.candidates import PIPELINE, Edit, Offer, Refusal
from autoreorder.rewrites.offloading import why_not_offloaded
from autoreorder.rewrites.recomputation import ADDEND, has_addend, why_not_recomputed
from autoreorder.rewrites.stacks.loads import has_plain_state
from autoreorder.target import Target

_KINDS = opcodes.COLLECTIVES - {"ragged-all-to-all"}  # that one writes where its operands' values say
_ANNOTATIONS = (opcodes.GROUP_ATTRIBUTE, opcodes.STREAM_ATTRIBUTE, opcodes.GROUP_LAUNCH_ATTRIBUTE)
_UPDATES = frozenset({"dynamic-update-slice", "scatter"})
_WORK_IN_PLACE = _UPDATES | opcodes.CONTROL_FLOW | {"add-dependency", "all-reduce", "opt-barrier", "ragged-all-to-all"}
_PRODUCTS_PER_BYTE = 128  # that a recent GPU multiplies and adds in the time that it takes to move a byte
_BESIDE_UNKNOWN = "its loop has a custom call that is not known to be pure"
_HEAVY = frozenset({"convolution", "custom-call", "dot"})
# A carried array is written in place only if this share of the body's work can then still run beside the collective.
# With less, it gets a buffer of its own and a copy.
_LEAST_FREE_SHARE = 1 / 3


class Ahead(NamedTuple):
    """Each trip runs the collective for the next. Its operands come from the counter and from what no trip changes."""

    start: Instruction  # or the bare collective
    done: Instruction
    moved: list[Instruction]  # with all that leads to it, in order
    is_copied: bool


class Late(NamedTuple):
    """Each trip runs the collective of the last one, with the kernels that take its result into the loop's state."""

    start: Instruction
    done: Instruction
    moved: list[Instruction]  # with all that follows from it, in order
    sinks: dict[int, bool]  # the elements of the state that they make, and whether they only overwrite slices of each
    carried: list[str]  # what they take from the rest of the body, and from the part of the state that changes
    indices: set[str]  # those of `carried` that say which slices


@dataclass(frozen=True)
class Shift(Edit):
    trips: int = 1
    carried_bytes: int = 0  # what the loop's state grows by


def find_pipelines(module: Module, target: Target) -> Offer:
    """The verifier knows a collective by the input's name for it, so these come before any other rewrite."""
    offer = Offer([], [])
    is_opaque = Streams(module, collective_calls=target.collective_call, pure_calls=target.pure_call).is_opaque
    for loop in () if target.keep_collective_order else loops_of(module):
        is_unknown = is_opaque(loop.loop)
        starts = [each for each in loop.body.instructions if opcodes.kind(module, each) in _KINDS]
        taken: set[Instruction] = set()
        for start in sorted(starts, key=lambda each: -each.shape.size_bytes):
            size, move = opcodes.result_shape(start).size_bytes, _BESIDE_UNKNOWN if is_unknown else loop.move_of(start)
            if isinstance(move, Late):
                if not taken.isdisjoint(move.moved):
                    move = "the kernel that takes its result also takes that of a larger one"
                else:
                    taken.update(move.moved)
            identity = PIPELINE, loop.body.name, start.name, size
            if isinstance(move, str):
                offer.refusals.append(Refusal(*identity, move))
                continue
            if isinstance(move, Late):
                size = sum(loop.body.by_name[name].shape.size_bytes for name in move.carried)
            offer.candidates.append(Shift(*identity, trips=loop.trips, carried_bytes=size))
    return offer


def loops_of(module: Module) -> Iterator[LoopBody]:
    """None in a module that sends: its peers may run another program, and rely on the order of its collectives."""
    sequences = opcodes.sequences(module)
    if module.is_scheduled and not any(each.opcodes & opcodes.POINT_TO_POINT for each in sequences):
        yield from (
            LoopBody(module, home, each) for home in sequences for each in home.callers if each.opcode == "while"
        )


class LoopBody:
    def __init__(self, module: Module, home: Computation, loop: Instruction) -> None:
        self.module, self.home, self.loop = module, home, loop
        self.trips = opcodes.trip_count(module, loop) or 0
        self.condition, self.body = module.callees(loop)
        self.flow, self.state, self.nexts = flow_of(self.body), self.body.parameters[0], self.body.root.operands

    def move_of(self, start: Instruction) -> Ahead | Late | str:
        """Or the reason why it stays."""
        done = self.body.instructions[self.flow.done[self.at(start)]]
        if reason := self._why_not_loop or self._why_not(start, done):
            return reason
        if self.is_ready(start.operands):
            return self._ahead(start, done)
        return self._late(start, done)

    def element(self, instruction: Instruction) -> int | None:
        """Which element of the state it takes, if any."""
        return instruction.number if instruction.operands == (self.state.name,) else None

    def is_invariant(self, element: int) -> bool:
        return self.element(self.body.by_name[self.nexts[element]]) == element

    def upstream(self, names: Iterable[str]) -> list[Instruction]:
        """These and all that they depend on, in order, but for the state."""
        return [each for each in _upstream(self.body, names) if each is not self.state]

    def downstream(self, first: Instruction) -> list[Instruction]:
        """It and all that depends on it, in order, but for the root."""
        found = {first.name: first}
        for each in self.body.instructions[self.at(first) :]:
            if each is not self.body.root and not found.keys().isdisjoint(each.operands):
                found[each.name] = each
        return list(found.values())

    def is_ready(self, names: Iterable[str], ready: set[int] | None = None) -> bool:
        """Whether light kernels can make these for the next trip, before this one has done its work."""
        known = {None, *(self._ready if ready is None else ready)}
        return all(self.element(each) in known and self._is_light(each) for each in self.upstream(names))

    def is_fixed(self, name: str) -> bool:
        """Whether it only shows a constant, or an array that no trip changes."""
        while (each := self.body.by_name[name]).opcode == "bitcast":
            name = each.operands[0]
        return each.opcode == "constant" or (self.element(each) is not None and self.is_invariant(each.number))

    def overwritten_by(self, instruction: Instruction) -> set[int]:
        """The values that its results may have to lie in. So may an addend, since a GEMM's rounding tells."""
        work, operands = opcodes.wrapped(self.module, instruction), self.flow.operands[self.at(instruction)]
        numbers = {number for number, _ in parse_aliasing(instruction.attribute("output_to_operand_aliasing")).values()}
        numbers |= {ADDEND} if has_addend(work) else set()
        found = {value for at in numbers if at < len(operands) for value in self.flow.values.held_by(operands[at])}
        if self._inside(instruction) & _WORK_IN_PLACE:
            sizes = {leaf.size_bytes for _, leaf in opcodes.result_shape(instruction).leaves()}
            values = self.flow.values
            found |= {value for value in values.reads[self.at(instruction)] if values.shape[value].size_bytes in sizes}
        return found

    def at(self, instruction: Instruction) -> int:
        return self.flow.position[instruction.name]

    @cached_property
    def _why_not_loop(self) -> str:
        if self.trips < 2:
            return "its loop is not known to run twice"
        is_flat = not any(each.is_tuple for each in self.state.shape.elements)
        return (
            "" if is_flat and has_plain_state(self.module, self.home, self.loop) else "its loop's state is used whole"
        )

    def _why_not(self, start: Instruction, done: Instruction) -> str:
        work = opcodes.wrapped(self.module, start)
        if any(name == start.name for _, name in moves_of(self.loop)):
            return "it was moved already"
        if any(k in start.attribute_text + work.attribute_text for k in (*_ANNOTATIONS, "slice_sizes")):
            return "an annotation gives it a group, a stream or a place"
        is_wrapped_alone = work is start or len(self.module.callees(start)[0].instructions) == len(start.operands) + 1
        if not is_wrapped_alone or (opcodes.is_start(start) and done.operands != (start.name,)):
            return "it is no plain pair of a start and a done"
        if done.shape.is_tuple and any(each.opcode != "get-tuple-element" for each in self.flow.users_of(done.name)):
            return "its results are used as one tuple"
        pair = {start.name, done.name}
        for each in (each for each in self.body.instructions if each.control_predecessors):
            ends = [each.name] if pair & set(each.control_predecessors) else []
            ends += each.control_predecessors if each.name in pair else ()
            if any(opcodes.kind(self.module, self._start_of(name)) in opcodes.COLLECTIVES for name in ends):
                return "a control edge orders it with another collective"
        return next(filter(None, (why_not_offloaded(leaf) for _, leaf in start.shape.leaves())), "")

    def _start_of(self, name: str) -> Instruction:
        return self.body.instructions[self.flow.start[self.flow.position[name]]]

    def _is_light(self, instruction: Instruction) -> bool:
        """It is pure, takes little time, and computes the same with no offset in its config."""
        start = self._start_of(instruction.name)
        work = opcodes.wrapped(self.module, start)
        if any(why_not_offloaded(leaf) for _, leaf in start.shape.leaves()):
            return False
        if work.opcode in ("bitcast", "constant", "get-tuple-element", "partition-id", "replica-id"):
            return True
        is_special = work.attribute("kind") == "kCustom" or "memcpy" in work.attribute("backend_config")
        is_special |= work.opcode.startswith("all-gather") or any(key in start.attribute_text for key in _ANNOTATIONS)
        return not (is_special or self._inside(start) & _HEAVY or why_not_recomputed(self.module, work))

    @cached_property
    def _ready(self) -> set[int]:
        """The elements that no trip changes, and counters: scalars that are computed from these and each other."""
        shapes = self.state.shape.elements
        ready = {k for k, shape in enumerate(shapes) if self.is_invariant(k) or shape.element_count == 1}
        while unready := {k for k in ready if not (self.is_invariant(k) or self.is_ready([self.nexts[k]], ready))}:
            ready -= unready
        return ready

    def _ahead(self, start: Instruction, done: Instruction) -> Ahead | str:
        values, readers = self.flow.values, set[int]()
        for value in values.held_by(self.at(done)):
            readers.update(values.readers[value])
            if value in values.held_by(self.flow.root):
                return "it runs a trip ahead already"
            if any(value in self.overwritten_by(self.body.instructions[at]) for at in values.readers[value]):
                return "a reader may overwrite its result"
        earlier = self.upstream(self.body.instructions[at].name for at in readers)
        return Ahead(start, done, self.upstream([done.name]), self.is_most_work(earlier))

    def is_most_work(self, instructions: Iterable[Instruction]) -> bool:
        return self._work(instructions) > (1 - _LEAST_FREE_SHARE) * self._work(self.body.instructions)

    def _work(self, instructions: Iterable[Instruction]) -> int:
        """A rough time, in bytes of traffic, that is the same on every machine, so that a plan replays anywhere."""
        total = 0
        for each in (i for i in instructions if not opcodes.launches_nothing(i)):
            operands = sorted(operand.shape.element_count for operand in self.body.operands_of(each))[-2:]
            results = [leaf for _, leaf in each.shape.leaves()]
            if len(operands) == 2 and results and self._inside(each) & _HEAVY:  # m k, k n and m n give m n k
                total += math.isqrt(math.prod(operands) * results[0].element_count) // _PRODUCTS_PER_BYTE
            elif each.opcode == "fusion" and not self._inside(each) & _UPDATES:  # an update writes little of its stack
                total += 2 * each.shape.size_bytes
        return total

    def _inside(self, instruction: Instruction) -> set[str]:
        work = opcodes.wrapped(self.module, instruction)
        return {work.opcode.removesuffix("-start")}.union(*(each.opcodes for each in self.module.callees(work)))

    def _late(self, start: Instruction, done: Instruction) -> Late | str:
        moved = {each.name: each for each in self.downstream(start)}
        made = [k for k, name in enumerate(self.nexts) if name in moved]
        inputs = _inputs(moved, [self.nexts[k] for k in made])
        kernels = [each for each in moved.values() if each not in (start, done)]
        if not made or not all(map(self._is_light, kernels)) or not all(self._is_only_for(k, kernels) for k in made):
            return "its operands are not ready a trip ahead, and its result is needed at once"
        if all(each.opcode in opcodes.VIEWS for each in self.upstream(start.operands)):
            return "it runs a trip late already"
        if not {each.number for each in flow_of(self.home).users_of(self.loop.name)}.issuperset(made):
            return "nothing reads what it adds up to"
        sinks, indices = {}, set[str]()
        for k in made:
            readers = [self.body.instructions[at] for at in self.flow.values.readers[self._given[k]]]
            sinks[k] = any(self._given[k] in self.overwritten_by(each) for each in readers)
            found = self._indices(k, readers) if sinks[k] else set()
            if found is None or not found.isdisjoint(moved) or not self.is_ready(found):
                return "its result is added in place, or stored where the data says"
            indices |= found
        carried = [name for name in inputs if not (self.is_fixed(name) or any(self._shows(name, k) for k in made))]
        if any(why_not_offloaded(shape) or shape.is_tuple for shape in (self.body.by_name[n].shape for n in carried)):
            return "it takes an array that a loop cannot carry"
        return Late(start, done, list(moved.values()), sinks, carried, indices)

    @cached_property
    def _given(self) -> list[int]:
        """The value of each element of the state."""
        return self.flow.values.held_by(self.at(self.state))

    def _shows(self, name: str, element: int) -> bool:
        return self.flow.values.held[self.flow.position[name]] == self._given[element]

    def _is_only_for(self, element: int, kernels: list[Instruction]) -> bool:
        """Whether nothing else sees this element of the state, which will lag by a trip."""
        values = self.flow.values
        value = self._given[element]
        tested = flow_of(self.condition).users_of(self.condition.parameters[0].name)
        is_seen = value in values.held_by(self.flow.root) or any(each.number == element for each in tested)
        return not is_seen and all(self.body.instructions[at] in kernels for at in values.readers[value])

    def _indices(self, element: int, readers: list[Instruction]) -> set[str] | None:
        """The operands that say which slices of this element are overwritten. None if it is used in any other way."""
        values = self.flow.values
        value = values.held_by(self.flow.root)[element]
        kernel = self.body.instructions[self.flow.start[values.maker[value]]]
        work = opcodes.wrapped(self.module, kernel)
        given = [number for number, name in enumerate(kernel.operands) if self._shows(name, element)]
        is_direct = work is kernel or work.operands == tuple(p.name for p in self.module.callees(kernel)[0].parameters)
        if readers != [kernel] or len(given) != 1 or values.readers[value] or work.opcode != "fusion" or not is_direct:
            return None
        numbers = _index_parameters(self.module.callees(work)[0], values.path[value], given[0])
        return None if numbers is None else {kernel.operands[number] for number in numbers}


def _upstream(computation: Computation, names: Iterable[str]) -> list[Instruction]:
    flow = flow_of(computation)
    found = {flow.position[name] for name in names}
    for at in (waiting := list(found)):
        waiting += (fresh := set(flow.operands[at]) - found)
        found |= fresh
    return [computation.instructions[at] for at in sorted(found)]


def _inputs(moved: dict[str, Instruction], results: list[str]) -> list[str]:
    """What these instructions take from others, breadth first from their results: no name or schedule decides that."""
    reached = dict.fromkeys(results)
    for name in (waiting := list(reached)):
        fresh = dict.fromkeys(each for each in moved[name].operands if each not in reached)
        reached |= fresh
        waiting += (each for each in fresh if each in moved)
    return [name for name in reached if name not in moved]


def _index_parameters(fused: Computation, result: Index, stack: int) -> set[int] | None:
    """None unless the result is parameter `stack` with some slices overwritten, and nothing else reads that."""
    flow, indices = flow_of(fused), list[str]()
    if result and fused.root.opcode != "tuple":
        return None
    link = fused.by_name[fused.root.operands[result[0]]] if result else fused.root
    while len(flow.users_of(link.name)) <= 1 and link.opcode in ("bitcast", "dynamic-update-slice"):
        indices += link.operands[2:]
        link = fused.by_name[link.operands[0]]
    if link is not fused.parameters[stack] or len(flow.users_of(link.name)) > 1:
        return None
    return {each.number for each in _upstream(fused, indices) if each.opcode == "parameter"}
