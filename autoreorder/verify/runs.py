"""Runs a module on symbolic values. Equal values get equal numbers, in both modules that are compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from autoreorder.hlo import opcodes
from autoreorder.hlo.custom_calls import is_allocation
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.streams import Streams, inherited
from autoreorder.verify import integers
from autoreorder.verify.buffers import SPOILED, Trace
from autoreorder.verify.induction import Induction
from autoreorder.verify.kernels import SLICING, Kernel, take_apart
from autoreorder.verify.launches import Launch
from autoreorder.verify.programs import CONTEXT, Operation
from autoreorder.verify.signatures import Signatures, anywhere
from autoreorder.verify.values import Symbols, Trip

_MAX_LOOP_DEPTH = 5  # within which stacks are followed; each level runs the ones inside it three times or more

# Collectives whose result i depends on operand i alone.
MOVING = frozenset({"all-gather", "collective-broadcast", "collective-permute"})
SUMMING = frozenset({"all-reduce", "reduce-scatter"})
_EFFECTS = frozenset({"infeed", "outfeed", "recv", "rng", "rng-get-and-update-state", "send"})
_CUSTOM_CALLS = frozenset({"custom-call", "custom-call-start"})


@dataclass(eq=False, slots=True)
class Event:
    """One run of an operation."""

    operation: Operation
    signature: int | None  # None if it only moves data
    inputs: list[int]
    outputs: Sequence[int]
    # What it computes, whatever its name and place. Several if it could be taken apart, as a combined collective can.
    parts: Sequence[int]
    inner: Sequence[Execution] = ()  # one for each callee
    hands_on_rows: bool = False  # of a loop: some of its results may not show whether its work is right
    has_effect: bool = False
    meets_peers: bool = False

    @property
    def is_observed(self) -> bool:
        """Whether it counts even if no result depends on it."""
        return self.has_effect or self.meets_peers or self.hands_on_rows


@dataclass(eq=False)
class Execution:
    trace: Trace
    events: list[Event] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    final_arguments: tuple[tuple[int, int], ...] = ()
    # By reader, or None for the results, and place: the value that is read, and the one that is meant.
    stale: dict[tuple[Operation | None, int], tuple[int, int]] = field(default_factory=dict)

    @cached_property
    def observed(self) -> list[Event]:
        return [event for event in self.events if event.is_observed]

    @cached_property
    def by_operation(self) -> dict[Operation, Event]:
        return {event.operation: event for event in self.events}

    def observations(self) -> Iterator[int]:
        return (part for event in self.observed for part in event.parts)


def new_stack_sizes(before: Module, after: Module) -> set[int]:
    """The bytes of what the input lacks: arrays with no contents, and loop states that are partly on the host."""
    old, new = (
        Counter(
            opcodes.result_shape(each)
            for computation in opcodes.sequences(module)
            for each in computation.instructions
            if (each.opcode == "while" and each.shape.on_host) or is_allocation(each)
        )
        for module in (before, after)
    )
    return {shape.size_bytes for shape in new - old}


class Interpreter:
    """With any `stack_sizes`, it works out loop counters, and tells the rows of an array apart."""

    def __init__(self, signatures: Signatures, streams: Streams, values: Symbols, stack_sizes: set[int]) -> None:
        self.module, self.signatures, self.streams = signatures.module, signatures, streams
        self.values, self.numbers, self.follows_rows = values, values.numbers, bool(stack_sizes)
        self._stack_sizes = stack_sizes
        self._has_effect = inherited(self.module, _EFFECTS | _CUSTOM_CALLS, _has_own_effect)
        self._forms: dict[Operation, tuple[Kernel | int, bool, bool]] = {}
        self._called: dict[Trace, Execution] = {}

    def run_alone(self, trace: Trace) -> Execution:
        """On any arguments."""
        if trace not in self._called:
            arguments = [self.numbers["argument", number] for number in range(trace.program.argument_count)]
            self._called[trace] = self._run(trace, arguments, Trip())
        return self._called[trace]

    def _run(self, trace: Trace, arguments: list[int], trip: Trip) -> Execution:
        program, run = trace.program, Execution(trace)
        held = arguments[: program.argument_count]
        held += [0] * (len(program.arrays) - len(held))
        for operation in program.operations:
            inputs = [held[array] for array in operation.reads]
            if operation in trace.stale_reads:
                self._spoil(run, operation, inputs, held)
            event = self._apply(trace, operation, inputs, trip)
            if trip.private and event.signature is not None and operation.kind != "view":
                trip.see(inputs if operation.callees else event.inputs)
            run.events.append(event)
            for result, array in operation.writes:
                held[array] = event.parts[0] if result == CONTEXT else event.outputs[result]
        run.results = [held[array] for array in program.results]
        self._spoil(run, None, run.results, held)
        run.final_arguments = tuple((number, held[array]) for number, array in trace.final_arguments.items())
        return run

    def _spoil(self, run: Execution, reader: Operation | None, inputs: list[int], held: list[int]) -> None:
        for at, found in (run.trace.stale_reads[reader] if reader else run.trace.stale_results).items():
            value = self.numbers["overwritten", inputs[at], None if found == SPOILED else held[found]]
            run.stale[reader, at], inputs[at] = (value, inputs[at]), value

    def _apply(self, trace: Trace, operation: Operation, inputs: list[int], trip: Trip) -> Event:
        if operation not in self._forms:
            work, is_view = operation.work, operation.kind == "view"
            has_effect = not is_view and (self._has_effect(work) or operation.kind in ("recv-done", "send-done"))
            self._forms[operation] = (self._form(operation), has_effect, not is_view and self.streams.meets_peers(work))
        form, has_effect, meets_peers = self._forms[operation]
        if isinstance(form, Kernel):
            event = self._launch(operation, form, inputs, trip)
        elif operation.kind == "while":
            event = self._loop(operation, form, inputs, trace.callees[operation], trip)
        elif operation.callees:
            inner = [self.run_alone(each) for each in trace.callees[operation]]
            event = self._opaque(operation, form, inputs, self._summary(inner))
            event.inner = inner
        elif meets_peers and _is_separable(operation):
            event = self._exchange(operation, form, inputs)
        else:
            event = self._opaque(operation, form, inputs, trace.addends.get(operation))
        event.has_effect, event.meets_peers = has_effect, meets_peers
        return event

    def _form(self, operation: Operation) -> Kernel | int:
        signatures, work, kind = self.signatures, operation.work, operation.kind
        if kind == "view":
            return self.numbers["view", work.name]
        if operation.callees:
            return signatures.settings(work, operation.instruction)
        if kind == "fusion":
            is_taken_apart = work.called[0] not in signatures.unchanged or (
                self.follows_rows and self._tells_rows(operation)
            )
            if not is_taken_apart and work in signatures.common:  # its body gives the shapes of its operands
                return self.numbers[work]
        else:
            is_counting = kind in integers.OPCODES and integers.is_integer(work.shape)
            is_taken_apart = kind == "copy" or (self.follows_rows and (kind in SLICING or is_counting))
        if _is_separable(operation):
            return self.numbers[signatures.settings(work, operation.instruction), signatures.callees(work)]
        if is_taken_apart and _is_well_formed(self.module, operation):
            return take_apart(operation, signatures, self.follows_rows)
        return signatures.of(work, operation.operands, operation.instruction)

    def _tells_rows(self, fusion: Operation) -> bool:
        is_given_stack = any(shape.size_bytes in self._stack_sizes for shape in fusion.operands)
        slices = is_given_stack and not self.module.callees(fusion.work)[0].opcodes.isdisjoint(SLICING)
        return slices or _counts(fusion)

    def _opaque(self, operation: Operation, signature: int, inputs: list[int], more: object = None) -> Event:
        value = self.numbers[signature, more, *inputs]
        count = 1 if len(operation.writes) == 1 and not operation.writes[0][0] else _result_count(operation)
        outputs = [value] if count == 1 else [self.numbers[value, result] for result in range(count)]
        return Event(operation, signature, inputs, outputs, (value,))

    def _exchange(self, operation: Operation, signature: int, inputs: list[int]) -> Event:
        shapes = zip(operation.operands, opcodes.result_shape(operation.work).leaves(), inputs, strict=True)
        parts = [self.numbers[signature, anywhere(a.text), anywhere(b.text), value] for a, (_, b), value in shapes]
        return Event(operation, signature, inputs, parts, parts)

    def _launch(self, operation: Operation, kernel: Kernel, inputs: list[int], trip: Trip) -> Event:
        launch = Launch(kernel, inputs, self.values, trip)
        if launch.cores:
            signature = self.numbers["cores", *[core.signature for core in kernel.cores]]
            return Event(operation, signature, launch.inputs + launch.moved, launch.outputs, launch.cores)
        # Copies of one value are many, so only its name tells which of the input's this one is.
        return Event(operation, None, launch.moved, launch.outputs, (self.numbers[operation.work.name, *launch.moved],))

    def _summary(self, callees: list[Execution]) -> int:
        return self.numbers[tuple((tuple(e.results), e.final_arguments, frozenset(e.observations())) for e in callees)]

    def _loop(self, loop: Operation, signature: int, given: list[int], traces: list[Trace], outer: Trip) -> Event:
        inner: list[Execution] = []

        def run(state: list[int], trip: Trip) -> list[int]:
            inner[:] = [self._run(trace, state, trip) for trace in traces]
            trip.see(inner[0].results)
            return inner[-1].results

        follows_rows = self.follows_rows and outer.depth < _MAX_LOOP_DEPTH
        trips = opcodes.trip_count(self.module, loop.work) if follows_rows else None
        induction = Induction(self.values, loop, given, outer.depth + 1, trips)
        induction.settle(loop.updated, run, follows_rows)
        body, working = inner[-1], induction.working
        if follows_rows:
            body.results = [body.results[at] for at in working]
            body.final_arguments = ()  # in a body they are the results
        inputs = [given[at] for at in working] if follows_rows else given
        number = self.numbers[signature, self._summary(inner), tuple(working), induction.reread(), *inputs]
        outputs = induction.outputs(number)
        outputs += [self.numbers[number, result] for result in range(len(outputs), _result_count(loop))]
        return Event(loop, signature, inputs, outputs, (number,), inner, follows_rows)


def _result_count(operation: Operation) -> int:
    return max(operation.writes, default=(0, 0))[0] + 1


def _counts(fusion: Operation) -> bool:
    """Whether it gives a whole number, or fills an array. What it gives is then more than a symbol."""
    return not fusion.reads or any(integers.is_integer(leaf) for _, leaf in fusion.work.shape.leaves())


def _has_own_effect(instruction: Instruction) -> bool:
    return instruction.opcode in _EFFECTS or "custom_call_has_side_effect=true" in instruction.attribute_text


def _is_well_formed(module: Module, kernel: Operation) -> bool:
    """Whether it takes arrays, and a fusion's are as large inside as outside."""
    outside = [*kernel.operands, opcodes.result_shape(kernel.work)]
    for body in (each.prototype for each in module.callees(kernel.work)):
        if [each.shape.size_bytes for each in (*body.parameters, body.root)] != [each.size_bytes for each in outside]:
            return False
    return not any(shape.is_tuple for shape in kernel.operands)


def _is_separable(operation: Operation) -> bool:
    if operation.kind not in MOVING and operation.kind not in SUMMING:
        return False
    results = sum(result != CONTEXT for result, _ in operation.writes)
    return results == len(operation.reads) == len(operation.operands) > 0
