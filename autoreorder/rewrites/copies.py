"""Gives some readers of an array a copy of it instead: one that comes back from the host, or one computed again.

Each copy is written right behind its original, where all that it reads is sure to be unchanged. The search for the
order then moves it as far as the hazards allow. So a list of copies applies to the module in any of its orders.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from autoreorder.hlo.flow import VIEWS, Flow, flow_of
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Index
from autoreorder.rewrites.candidates import OFFLOAD
from autoreorder.rewrites.dead_code import without_unread_results
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.offloading import round_trip, why_not_offloaded
from autoreorder.rewrites.recomputation import ADDEND, CLONE_SUFFIX, has_addend, why_not_recomputed

_XLAS_OWN_CALLS = ("__cublas", "__cudnn", "AllocateBuffer")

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
    editor, added = Editor(module), [list[str]() for _ in copies]
    wanted: dict[str, dict[int, Copy]] = defaultdict(dict)
    for number, copy in enumerate(copies):
        wanted[copy.computation][number] = copy
    for name in (name for name in module.computations if name in wanted):
        _Writer(editor, name, wanted[name], added).write()
    copied = {
        name: {each for number, copy in own.items() for each in (copy.instruction, *added[number])}
        for name, own in wanted.items()
    }
    return without_unread_results(editor.finish(), copied), added


def why_not_copied(flow: Flow, maker: str, path: Index) -> str:
    """Empty unless the array must keep its address, so that no copy of it will do, of either kind.

    A library keeps its own state in a buffer of plain bytes, and may look that up by its address, as Transformer Engine
    does with the handle of `te_ep_prepare_ffi`. Nothing in HLO tells such a buffer from one of data.
    """
    values, value = flow.values, flow.values.find(maker, path)
    if value is None or values.shape[value].element_type not in ("s8", "u8"):
        return ""
    for at in (flow.start[values.maker[value]], *values.readers[value]):
        if (target := flow.instructions[at].attribute("custom_call_target")) and not target.startswith(_XLAS_OWN_CALLS):
            return f"it may be a handle that {target} knows by its address"
    return ""


def last_adder(flow: Flow, value: int | None) -> int | None:
    """The last GEMM that has it as its addend, by position.

    That one rounds otherwise if it is the last to read it. So a store of the addend is written behind it, and the
    rounding rule then keeps the store's done there.
    """
    gemms = (at for at in ([] if value is None else flow.values.readers[value]) if has_addend(flow.instructions[at]))
    return max((at for at in gemms if flow.values.held[flow.operands[at][ADDEND]] == value), default=None)


def why_not_applied(module: Module, copies: Sequence[Copy]) -> str:
    """For copies from a file: empty if `add_copies` can write them. Whether they keep the values is the verifier's."""
    for number, copy in enumerate(copies):
        flow, reason = flow_of(module.computations[copy.computation]), ""
        for path, reader in copy.readers:
            value = flow.values.find(copy.instruction, path)
            if value is None or value in flow.bound or not _reads(flow, copies, reader, number, value):
                return f"{copy.instruction} has no such reader, or none that can take a copy"
            reason = reason or why_not_copied(flow, copy.instruction, path)
            if isinstance(reader, str) and flow.position[reader] <= _written_behind(flow, copy):
                reason = "a copy of an addend cannot be read before its GEMM has run"
        if copy.kind != OFFLOAD:
            reason = reason or why_not_recomputed(
                module, flow.instructions[flow.start[flow.position[copy.instruction]]]
            )
        elif len({path for path, _ in copy.readers}) > 1:
            reason = "an offload takes one array"
        else:
            reason = reason or why_not_offloaded(flow.computation.by_name[copy.instruction].shape.at(path))
        if reason:
            return f"{copy.instruction}: {reason}"
    return ""


def _reads(flow: Flow, copies: Sequence[Copy], reader: Reader, giver: int, value: int) -> bool:
    readers = flow.values.readers[value]
    if isinstance(reader, str):
        return flow.position[reader] in readers
    if reader >= len(copies) or (other := copies[reader]).computation != flow.computation.name:
        return False
    if other.kind == OFFLOAD:
        return reader > giver and flow.values.find(other.instruction, other.readers[0][0]) == value
    return flow.start[flow.position[other.instruction]] in readers


def _written_behind(flow: Flow, copy: Copy) -> int:
    adder = last_adder(flow, flow.values.find(copy.instruction, copy.readers[0][0])) if copy.kind == OFFLOAD else None
    return flow.position[copy.instruction] if adder is None else adder


class _Writer:
    def __init__(self, editor: Editor, computation: str, copies: dict[int, Copy], added: list[list[str]]) -> None:
        self.editor, self.sequence, self.copies, self.added = editor, editor[computation], copies, added
        self.flow = flow_of(editor.module.computations[computation])
        self.views: dict[tuple[object, ...], str] = {}  # those that were added, by what they show
        self.replaced: set[str] = set()  # views that lost a user
        # By reader and value: the instruction that holds its copy.
        self.given: dict[Reader, dict[int | None, str]] = defaultdict(dict)

    def write(self) -> None:
        behind = defaultdict(list)
        for number, copy in self.copies.items():
            behind[_written_behind(self.flow, copy)].append(number)
        for at, each in enumerate(self.sequence.take_all()):
            is_reader = each.name in self.given
            self.sequence.append(each.edited(operands=self.operands(each, each.name)) if is_reader else each)
            for number in behind.get(at, ()):
                self.write_copy(number, self.flow.computation.by_name[self.copies[number].instruction])
        self.sequence.drop_unused(self.is_spent)

    def is_spent(self, unused: Instruction) -> bool:
        """XLA keeps an array for as long as any view of it stands in the sequence."""
        is_spent = unused.opcode in VIEWS and unused.name in self.replaced
        self.replaced.update(unused.operands if is_spent else ())
        return is_spent

    def write_copy(self, number: int, maker: Instruction) -> None:
        copy, find = self.copies[number], self.flow.values.find
        if copy.kind == OFFLOAD:
            path = copy.readers[0][0]
            source = self.given[number].get(find(maker.name, path)) or self.element(maker.name, path)
            new = round_trip(maker, source, maker.shape.at(path), self.editor.names)
        else:
            work = self.flow.instructions[self.flow.start[self.flow.position[maker.name]]]
            new = [self.editor.clone(work, self.operands(work, number), CLONE_SUFFIX)]
            new += [self.editor.clone(maker, [new[0].name], CLONE_SUFFIX)] if work is not maker else []
        self.added[number] = [self.sequence.append(each) for each in new]
        for path, reader in copy.readers:
            self.given[reader][find(maker.name, path)] = self.element(
                new[-1].name, () if copy.kind == OFFLOAD else path
            )

    def operands(self, instruction: Instruction, reader: Reader) -> tuple[str, ...]:
        return tuple(self.rebuilt(name, self.given[reader]) for name in instruction.operands)

    def rebuilt(self, name: str, copies: dict[int | None, str]) -> str:
        """The same view, of the copies."""
        held, by_name = self.flow.values.held_by(self.flow.position[name]), self.flow.computation.by_name
        if copies.keys().isdisjoint(held):
            return name
        view = by_name[name]
        self.replaced.add(name)
        if view.opcode in ("bitcast", "tuple"):
            operands = tuple(self.rebuilt(operand, copies) for operand in view.operands)
            return self.view(Instruction(f"{name}.view", view.opcode, view.shape, operands))
        if view.opcode == "get-tuple-element" and (whole := by_name[view.operands[0]]).opcode == "tuple":
            return self.rebuilt(whole.operands[view.number], copies)
        return copies[held[0]]

    def element(self, name: str, path: Index) -> str:
        for number in path:
            shape = self.sequence[name].shape.elements[number]
            name = self.view(Instruction(f"{name}.element", "get-tuple-element", shape, (name,), f", index={number}"))
        return name

    def view(self, wanted: Instruction) -> str:
        key = wanted.opcode, wanted.shape.text, wanted.operands, wanted.attribute("index")
        if key not in self.views:
            self.views[key] = self.sequence.append(wanted.edited(name=self.editor.names.fresh(wanted.name)))
        return self.views[key]
