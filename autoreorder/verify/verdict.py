"""Runs two modules and compares them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module, collector_paused
from autoreorder.hlo.proto_unread import entry_layout
from autoreorder.hlo.streams import Streams
from autoreorder.verify.annotations import Annotations
from autoreorder.verify.buffers import trace_entry
from autoreorder.verify.differences import Differences
from autoreorder.verify.handles import moved_handles
from autoreorder.verify.order import OrderRules
from autoreorder.verify.pairing import Pairing
from autoreorder.verify.programs import Programs, UseBeforeDefinitionError, may_be_inlined
from autoreorder.verify.rules import Rules
from autoreorder.verify.runs import Execution, Interpreter, new_stack_sizes
from autoreorder.verify.signatures import Shared, Signatures, common_instructions, unchanged_computations
from autoreorder.verify.values import Symbols

_MIXED_FORMS = (
    "one module is a proto and the other is text. They spell constants and attributes differently, so what follows "
    "may be no real fault; compare two protos, or two texts"
)


def find_faults(before: Module, after: Module, rules: Rules | None = None) -> list[str]:
    """Each fault as a sentence. With none, `after` may run in place of `before`."""
    found = _compare(before, after, rules or Rules())
    if found and (before.origin is None) != (after.origin is None):
        found.insert(0, _MIXED_FORMS)
    return list(dict.fromkeys([*_interface_faults(before, after), *found]))


def _compare(before: Module, after: Module, rules: Rules) -> list[str]:
    try:
        with collector_paused():
            return _Comparison(before, after, rules).faults()
    except UseBeforeDefinitionError as fault:
        return [str(fault)]


def _interface_faults(before: Module, after: Module) -> Iterator[str]:
    if before.attributes != after.attributes and before.donated != after.donated:
        yield "input_output_alias was changed"
    for key in ("num_partitions", "replica_count") if not (before.origin or after.origin) else ():
        if before.attributes.get(key, "1") != after.attributes.get(key, "1"):  # a proto need not have them
            yield f"{key} was changed"
    if before.is_scheduled and not after.is_scheduled:
        yield "is_scheduled=true is missing, so XLA would not keep the order"
    if (before.origin is not after.origin or before.attributes != after.attributes) and (
        len({entry_layout(before), entry_layout(after)} - {""}) > 1
    ):
        yield "entry_computation_layout was changed"
    old, new = ([each.shape for each in (*module.entry.parameters, module.entry.root)] for module in (before, after))
    if old != new:
        yield f"the shapes that {before.entry_name} takes or returns were changed"


class _Comparison:
    def __init__(self, before: Module, after: Module, rules: Rules) -> None:
        self.before, self.after, self.rules = before, after, rules
        self.values = Symbols()
        self.stack_sizes = new_stack_sizes(before, after)
        self.shared = Shared(
            self.values.numbers, unchanged_computations(before, after), common_instructions(before, after), {}
        )
        self.flatten = _calls(before) != _calls(after)
        self.in_control_edges = {
            name
            for computation in opcodes.sequences(before)
            for each in computation.instructions
            if each.control_predecessors
            for name in (each.name, *each.control_predecessors)
        }
        multi_streaming = rules.multi_streaming or before.multi_streaming or after.multi_streaming
        self.streams = [Streams(module, multi_streaming, rules.collective_call) for module in (before, after)]
        self.order = OrderRules(self.streams[0], self.streams[1], rules)
        self.annotations = Annotations(before, rules.ignore_groups)
        self.judged: set[tuple[Execution, Execution]] = set()

    def faults(self) -> list[str]:
        old = self.run(self.streams[0])
        first_new = len(self.values.numbers)
        return list(self.compared(old, self.run(self.streams[1]), first_new))

    def run(self, streams: Streams) -> Execution:
        module = streams.module
        reads_protos = bool(self.before.origin and self.after.origin)
        signatures = Signatures(module, self.shared, reads_protos)
        program = Programs(module, self.in_control_edges, self.flatten).of(module.entry)
        return Interpreter(signatures, streams, self.values, self.stack_sizes).run_alone(trace_entry(module, program))

    def compared(self, before: Execution, after: Execution, first_new: int) -> Iterator[str]:
        if (before, after) in self.judged:
            return
        self.judged.add((before, after))
        if differences := Differences(before, after, first_new).sentences():
            yield from differences
            return
        pairing = Pairing(before, after)
        yield from pairing.lost_control_edges()
        yield from pairing.new_flaws()
        yield from pairing.repeats(self.after)
        yield from pairing.kernels_on_host(self.after)
        if not self.rules.split_sums:
            yield from pairing.split_sums()
        yield from self.order.faults(pairing)
        yield from self.annotations.faults(pairing)
        yield from moved_handles(pairing)
        for event, old in pairing.original.items():
            for inner in zip(old.inner, event.inner, strict=False):
                yield from self.compared(*inner, first_new)


def _calls(module: Module) -> Counter[str]:
    """If these are the same in both modules, nothing was inlined."""
    callers = (each for computation in opcodes.sequences(module) for each in computation.callers)
    return Counter(each.called[0] for each in callers if may_be_inlined(each))
