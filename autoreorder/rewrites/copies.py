"""Gives some readers of an array a copy of it instead: one that comes back from the host, or one computed again.

Each copy is written right behind its original, where all that it reads is sure to be unchanged. The search for the
order then moves it as far as the hazards allow. So a list of copies applies to the module in any of its orders.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index
from autoreorder.hlo.values import VIEWS, Value, Values
from autoreorder.rewrites.candidates import OFFLOAD
from autoreorder.rewrites.dead_code import without_unread_results
from autoreorder.rewrites.names import Names
from autoreorder.rewrites.offloading import round_trip, why_not_offloaded
from autoreorder.rewrites.recomputation import clone, why_not_recomputed

Reader = str | int  # an instruction's name, or the number of another copy in the list


@dataclass(frozen=True)
class Copy:
    """An offload copies one array; a recompute gives all results of its instruction again."""

    kind: str
    computation: str
    instruction: str  # the maker; of an async pair, the done
    readers: tuple[tuple[Index, Reader], ...]  # who takes the copy, each with the array's place in the maker's shape


def add_copies(module: Module, copies: Sequence[Copy]) -> tuple[Module, list[list[str]]]:
    """Also returns, for each copy, the instructions that it added, views apart.

    A copy that reads another of the same instruction must follow it in the list.
    """
    names, added = Names(module), [list[str]() for _ in copies]
    wanted: dict[str, dict[int, Copy]] = defaultdict(dict)
    for number, copy in enumerate(copies):
        wanted[copy.computation][number] = copy
    computations: dict[str, Computation] = {}
    for name, computation in module.computations.items():
        if name in wanted:
            computation = _Writer(computation, wanted[name], computations, names, added).finish()
        computations[name] = computation
    copied = {
        name: {each for number, copy in own.items() for each in (copy.instruction, *added[number])}
        for name, own in wanted.items()
    }
    return without_unread_results(replace(module, computations=computations), copied), added


def why_not_applied(module: Module, copies: Sequence[Copy]) -> str:
    """For copies from a file: empty if `add_copies` can write them. Whether they keep the values is the verifier's."""
    flows = {name: Values(module.computations[name]) for name in {copy.computation for copy in copies}}
    for number, copy in enumerate(copies):
        flow, paths = flows[copy.computation], {path for path, _ in copy.readers}
        for path, reader in copy.readers:
            value = Value(copy.instruction, path)
            if value not in flow.readers or value in flow.bound or not _reads(flow, copies, reader, number, value):
                return f"{copy.instruction} has no such reader, or none that can take a copy"
        maker = flow.computation.by_name[copy.instruction]
        if copy.kind == OFFLOAD:
            reason = "an offload takes one array" if paths - {path} else why_not_offloaded(maker.shape.at(path))
        else:
            reason = why_not_recomputed(module, flow.work_of(maker.name))
        if reason:
            return f"{copy.instruction}: {reason}"
    return ""


def _reads(flow: Values, copies: Sequence[Copy], reader: Reader, giver: int, value: Value) -> bool:
    readers = flow.readers[value]
    if isinstance(reader, str):
        return flow.computation.by_name[reader] in readers
    if reader >= len(copies) or (other := copies[reader]).computation != flow.computation.name:
        return False
    if other.kind == OFFLOAD:
        return reader > giver and Value(other.instruction, other.readers[0][0]) == value
    return flow.work_of(other.instruction) in readers


class _Writer:
    def __init__(
        self,
        computation: Computation,
        copies: dict[int, Copy],
        computations: dict[str, Computation],
        names: Names,
        added: list[list[str]],
    ) -> None:
        self.computation, self.computations, self.names, self.added = computation, computations, names, added
        self.copies, self.values = copies, Values(computation)
        self.written: dict[str, Instruction] = {}
        self.views: dict[tuple[object, ...], str] = {}  # those that were added, by what they show
        self.replaced: set[str] = set()  # views that lost a user
        self.given: dict[Reader, dict[Value, str]] = defaultdict(dict)  # the instruction that holds each one's copy

    def finish(self) -> Computation:
        behind = defaultdict(list)
        for number, copy in self.copies.items():
            behind[copy.instruction].append(number)
        for each in self.computation.instructions:
            self.write(each.edited(operands=self.operands(each, each.name)) if each.name in self.given else each)
            for number in behind.get(each.name, ()):
                self.write_copy(number, each)
        return replace(self.computation, instructions=self.without_dead_views())

    def write(self, instruction: Instruction) -> str:
        self.written[instruction.name] = instruction
        return instruction.name

    def write_copy(self, number: int, maker: Instruction) -> None:
        copy = self.copies[number]
        is_offload = copy.kind == OFFLOAD
        new = self.offloaded(number, maker, copy.readers[0][0]) if is_offload else self.recomputed(number, maker)
        self.added[number] = [self.write(each) for each in new]
        for path, reader in copy.readers:
            self.given[reader][Value(maker.name, path)] = self.element(new[-1].name, () if is_offload else path)

    def offloaded(self, number: int, maker: Instruction, path: Index) -> list[Instruction]:
        source = self.given[number].get(Value(maker.name, path)) or self.element(maker.name, path)
        return round_trip(maker, source, maker.shape.at(path), self.names)

    def recomputed(self, number: int, maker: Instruction) -> list[Instruction]:
        work = self.values.work_of(maker.name)
        first = clone(work, self.operands(work, number), self.computations, self.names)
        return [first] if work is maker else [first, clone(maker, (first.name,), self.computations, self.names)]

    def operands(self, instruction: Instruction, reader: Reader) -> tuple[str, ...]:
        return tuple(self.rebuilt(name, self.given[reader]) for name in instruction.operands)

    def rebuilt(self, name: str, copies: dict[Value, str]) -> str:
        """The same view, of the copies."""
        if not any(value in copies for value in self.values.held_by(name)):
            return name
        view = self.computation.by_name[name]
        self.replaced.add(name)
        if view.opcode in ("bitcast", "tuple"):
            operands = tuple(self.rebuilt(operand, copies) for operand in view.operands)
            return self.view(Instruction(f"{name}.view", view.opcode, view.shape, operands))
        if (
            view.opcode == "get-tuple-element"
            and (whole := self.computation.by_name[view.operands[0]]).opcode == "tuple"
        ):
            return self.rebuilt(whole.operands[view.number], copies)
        return copies[next(self.values.held_by(name))]

    def element(self, name: str, path: Index) -> str:
        for number in path:
            shape = self.written[name].shape.elements[number]
            name = self.view(Instruction(f"{name}.element", "get-tuple-element", shape, (name,), f", index={number}"))
        return name

    def view(self, wanted: Instruction) -> str:
        key = wanted.opcode, wanted.shape.text, wanted.operands, wanted.attribute("index")
        if key not in self.views:
            self.views[key] = self.write(wanted.edited(name=self.names.fresh(wanted.name)))
        return self.views[key]

    def without_dead_views(self) -> tuple[Instruction, ...]:
        """XLA keeps an array for as long as any view of it stands in the sequence."""
        needed, suspects, kept = {self.computation.root_name}, set(self.replaced), []
        for each in reversed(self.written.values()):
            if each.opcode in VIEWS and each.name in suspects and each.name not in needed:
                suspects.update(each.operands)
                continue
            needed.update(each.operands, each.control_predecessors)
            kept.append(each)
        return tuple(reversed(kept))
