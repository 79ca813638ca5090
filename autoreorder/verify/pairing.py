"""Matches the operations of two runs that have the same values, and judges what no value shows."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from itertools import product

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.verify.buffers import Flaw
from autoreorder.verify.programs import Operation
from autoreorder.verify.runs import MOVING, SUMMING, Event, Execution

# Atomics add in any order, and so may NCCL. A custom call other than these may do anything.
_UNREPEATABLE = SUMMING | {"collective-reduce", "rng", "rng-get-and-update-state", "scatter", "select-and-scatter"}
_REPEATABLE_TARGETS = ("__cublas", "AllocateBuffer")


class Pairing:
    """`original` gives the input's event for each of the output's that has one. Parts and clones share theirs."""

    def __init__(self, before: Execution, after: Execution) -> None:
        self.before, self.after = before, after
        self.original: dict[Event, Event] = {}
        named = {(part, name): old for old in before.events for part in old.parts for name in _names(old.operation)}
        for event in after.events:
            for name in _names(event.operation):
                if old := named.get((event.parts[0], name)):
                    self.original[event] = old
        if len(self.original) < len(after.events):
            self._match_by_value()

    def _match_by_value(self) -> None:
        taken = {(old, part) for new, old in self.original.items() for part in new.parts}
        free: dict[int, deque[Event]] = {}
        first: dict[int, Event] = {}
        for old in self.before.events:
            for part in old.parts:
                first.setdefault(part, old)
                if (old, part) not in taken:
                    free.setdefault(part, deque()).append(old)
        for new in self.after.events:
            if new not in self.original and new.parts[0] in first:
                found = [free[part].popleft() if free.get(part) else first.get(part) for part in new.parts]
                self.original[new] = found[0] or first[new.parts[0]]

    def name(self, event: Event) -> str:
        """As the output has it, but for a start that the input lacks."""
        old, own = self.original.get(event), event.operation
        is_split = old and own.done and old.operation.instruction.name == own.done.name
        return own.done.name if is_split and own.done else own.instruction.name

    def lost_control_edges(self) -> Iterator[str]:
        broken = self.after.trace.program.broken_edges
        yield from (f"{earlier} must precede {later}: a control edge" for earlier, later in broken)
        if broken or not self.before.trace.program.control_edges:
            return
        old, new = self.before.by_operation, self.after.by_operation
        edges = self.after.trace.program.control_edges
        kept = {edge for a, b in edges for edge in product(new[a].parts, new[b].parts)}
        present = {part for event in self.after.events for part in event.parts}
        for a, b in self.before.trace.program.control_edges:
            wanted = [edge for edge in product(old[a].parts, old[b].parts) if present.issuperset(edge)]
            if wanted and kept.isdisjoint(wanted) and old[a].parts != old[b].parts:
                yield f"{b.instruction.name} lost its control edge from {a.instruction.name}"

    def new_flaws(self) -> Iterator[str]:
        """An input is not blamed for its own: XLA lets an elementwise result overwrite its operand, for one."""
        inherited = {key for flaw in self.before.trace.flaws for key in _keys(self.before, flaw)}
        for flaw in self.after.trace.flaws:
            if inherited.isdisjoint(_keys(self.after, flaw)):
                other = flaw.other.done or flaw.other.instruction
                yield flaw.misuse.value.format(
                    name=self.name(self.after.by_operation[flaw.operation]), other=other.name
                )

    def repeats(self, module: Module) -> Iterator[str]:
        """Two runs of one operation have one symbolic value, which only holds if it is deterministic."""
        old, new = (
            Counter([part for event in run.events for part in event.parts]) for run in (self.before, self.after)
        )
        repeated = {part for part, count in new.items() if count > old[part] > 0}
        for event in reversed(self.after.events) if repeated else ():
            if not repeated.isdisjoint(event.parts) and not _is_repeatable(module, event):
                repeated.difference_update(event.parts)
                yield f"{self.name(event)} repeats work that has side effects, or may give other bits a second time"

    def split_sums(self) -> Iterator[str]:
        whole = {tuple(event.parts) for event in self.before.observed}
        for event in self.after.observed:
            if event.operation.kind in SUMMING and tuple(event.parts) not in whole:
                yield f"{self.name(event)} is part of a sum that was split, so NCCL may add in another order"

    def kernels_on_host(self, module: Module) -> Iterator[str]:
        """They would give the right values, at the speed of the host link."""
        for event in self.after.events if self.after.trace.program.names_host_memory else ():
            if _touches_host(event.operation) and not _is_transfer(module, event):
                old = self.original.get(event)
                if old is None or not _touches_host(old.operation):
                    yield f"{self.name(event)} would run as a kernel on host memory: only a copy may touch it"


def _names(operation: Operation) -> tuple[str, ...]:
    return (operation.instruction.name, operation.done.name) if operation.done else (operation.instruction.name,)


def _keys(run: Execution, flaw: Flaw) -> Iterator[tuple[object, ...]]:
    first, second = run.by_operation[flaw.operation], run.by_operation[flaw.other]
    yield flaw.misuse, flaw.operation.instruction.name, flaw.other.instruction.name
    for part in first.parts:
        yield flaw.misuse, part, None if first is second else second.parts[0]


def _is_repeatable(module: Module, event: Event) -> bool:
    if event.has_effect or (event.meets_peers and event.operation.kind not in MOVING):
        return False
    return _is_deterministic(module, event.operation.work)


def _is_deterministic(module: Module, instruction: Instruction) -> bool:
    kind = instruction.opcode.removesuffix("-start")
    if kind == "custom-call":
        return instruction.attribute("custom_call_target").startswith(_REPEATABLE_TARGETS)
    bodies = (body if body.called else body.prototype for body in module.callees(instruction))
    inner = (each for body in bodies for each in body.instructions)
    return kind not in _UNREPEATABLE and all(_is_deterministic(module, each) for each in inner)


def _touches_host(operation: Operation) -> bool:
    return opcodes.result_shape(operation.work).on_host or any(shape.on_host for shape in operation.operands)


def _is_transfer(module: Module, event: Event) -> bool:
    """Or it launches nothing itself. Without an offset that the host knows, XLA slices with a kernel."""
    operation = event.operation
    if operation.kind in ("copy", "view") or operation.callees or not operation.reads:
        return True
    inside = [each for callee in module.callees(operation.work) for each in callee.instructions] or [operation.work]
    slicings = (each for each in inside if each.opcode.startswith(("dynamic-slice", "dynamic-update-slice")))
    return event.signature is None and all("dynamic_slice_config" in each.attribute_text for each in slicings)
