"""Runs a module on symbolic values. Equal values get equal numbers, in both modules that are compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.streams import Streams, inherited
from autoreorder.verify import integers
from autoreorder.verify.buffers import SPOILED, Trace
from autoreorder.verify.kernels import SLICING, Kernel, take_apart
from autoreorder.verify.programs import CONTEXT, Operation
from autoreorder.verify.rows import Iterations, Launch, UnknownRowError, Values
from autoreorder.verify.signatures import Signatures, anywhere

MAX_UNROLLED = 3_000_000  # operations and rows; the deepest published model, at 126 layers, takes under a tenth

# Collectives whose result i depends on operand i alone.
MOVING = frozenset({"all-gather", "collective-broadcast", "collective-permute"})
SUMMING = frozenset({"all-reduce", "reduce-scatter"})
_EFFECTS = frozenset({"infeed", "outfeed", "recv", "rng", "rng-get-and-update-state", "send"})
_CUSTOM_CALLS = frozenset({"custom-call", "custom-call-start"})
_ROWS_PER_OPERATION = 32  # copying as many costs about as much as one operation


class TooLongError(Exception):
    """The message is the fault."""


@dataclass(eq=False, slots=True)
class Event:
    """One run of an operation."""

    operation: Operation
    signature: int | None  # None if it only moves data
    inputs: list[int]
    outputs: Sequence[int]
    # What it computes, whatever its name and place. Several if it could be taken apart, as a combined collective can.
    parts: Sequence[int]
    inner: Sequence[Run] = ()  # one for each callee, or for each trip of a loop that is unrolled
    is_unrolled: bool = False
    has_effect: bool = False
    meets_peers: bool = False

    @property
    def is_observed(self) -> bool:
        """Whether it counts even if no result depends on it."""
        return self.has_effect or self.meets_peers or self.is_unrolled


@dataclass(eq=False)
class Run:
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


class Stacks(NamedTuple):
    """Which arrays are followed row by row, and so which loops trip by trip."""

    sizes: frozenset[int]  # in bytes
    unrolls_outer_loops: bool = False  # those around a loop with a stack, whose counters may pick a row


def new_stack_sizes(before: Module, after: Module) -> frozenset[int]:
    """The bytes of each host array in a loop's state that the input has no like of."""
    old, new = (
        {
            opcodes.result_shape(each)
            for computation in opcodes.sequences(module)
            for each in computation.callers
            if each.opcode == "while" and each.shape.on_host
        }
        for module in (before, after)
    )
    return frozenset(leaf.size_bytes for state in new - old for _, leaf in state.leaves() if leaf.on_host)


class Runner:
    """A loop is run once, on a state that stands for any trip, unless it carries a stack."""

    def __init__(self, signatures: Signatures, streams: Streams, values: Values, stacks: Stacks) -> None:
        self.module, self.signatures, self.streams = signatures.module, signatures, streams
        self.values, self.numbers, self.stacks = values, values.numbers, stacks
        self._has_effect = inherited(self.module, _EFFECTS | _CUSTOM_CALLS, _has_own_effect)
        self._forms: dict[Operation, tuple[Kernel | int, bool, bool]] = {}
        self._called: dict[Trace, Run] = {}
        self._unrolled = 0

    def run_alone(self, trace: Trace, iterations: Iterations = ()) -> Run:
        """On any arguments."""
        if trace not in self._called:
            arguments = [self.numbers["argument", number] for number in range(trace.program.argument_count)]
            self._called[trace] = self._run(trace, arguments, iterations)
        return self._called[trace]

    def _run(self, trace: Trace, arguments: list[int], iterations: Iterations) -> Run:
        program, run = trace.program, Run(trace)
        held = arguments[: program.argument_count]
        held += [0] * (len(program.arrays) - len(held))
        for operation in program.operations:
            inputs = [held[array] for array in operation.reads]
            if operation in trace.stale_reads:
                self._spoil(run, operation, inputs, held)
            event = self._apply(trace, operation, inputs, iterations)
            run.events.append(event)
            for result, array in operation.writes:
                held[array] = event.parts[0] if result == CONTEXT else event.outputs[result]
        run.results = [held[array] for array in program.results]
        self._spoil(run, None, run.results, held)
        run.final_arguments = tuple((number, held[array]) for number, array in trace.final_arguments.items())
        return run

    def _spoil(self, run: Run, reader: Operation | None, inputs: list[int], held: list[int]) -> None:
        for at, found in (run.trace.stale_reads[reader] if reader else run.trace.stale_results).items():
            value = self.numbers["overwritten", inputs[at], None if found == SPOILED else held[found]]
            run.stale[reader, at], inputs[at] = (value, inputs[at]), value

    def _apply(self, trace: Trace, operation: Operation, inputs: list[int], iterations: Iterations) -> Event:
        if operation not in self._forms:
            work, is_view = operation.work, operation.kind == "view"
            has_effect = not is_view and (self._has_effect(work) or operation.kind in ("recv-done", "send-done"))
            self._forms[operation] = (self._form(operation), has_effect, not is_view and self.streams.meets_peers(work))
        form, has_effect, meets_peers = self._forms[operation]
        if isinstance(form, Kernel):
            event = self._launch(operation, form, inputs, iterations)
        elif operation.callees:
            event = self._call(operation, form, inputs, trace.callees[operation], iterations)
        elif _is_separable(operation):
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
        if _is_separable(operation):
            return self.numbers[signatures.settings(work, operation.instruction), signatures.callees(work)]
        if kind == "fusion":
            is_taken_apart = work.called[0] not in signatures.unchanged
        else:
            is_counting = kind in integers.OPCODES and integers.is_integer(work.shape)
            is_taken_apart = kind == "copy" or (bool(self.stacks.sizes) and (kind in SLICING or is_counting))
        if is_taken_apart and _is_well_formed(self.module, operation):
            return take_apart(operation, signatures, self.stacks.sizes)
        return signatures.of(work, operation.operands, operation.instruction)

    def _opaque(self, operation: Operation, signature: int, inputs: list[int], more: object = None) -> Event:
        value = self.numbers[signature, more, *inputs]
        count = max(operation.writes, default=(0, 0))[0] + 1
        outputs = [value] if count == 1 else [self.numbers[value, result] for result in range(count)]
        return Event(operation, signature, inputs, outputs, (value,))

    def _exchange(self, operation: Operation, signature: int, inputs: list[int]) -> Event:
        shapes = zip(operation.operands, opcodes.result_shape(operation.work).leaves(), inputs, strict=True)
        parts = [self.numbers[signature, anywhere(a.text), anywhere(b.text), value] for a, (_, b), value in shapes]
        return Event(operation, signature, inputs, parts, parts)

    def _launch(self, operation: Operation, kernel: Kernel, inputs: list[int], iterations: Iterations) -> Event:
        try:
            launch = Launch(kernel, inputs, self.values, iterations)
        except UnknownRowError:
            whole = self.signatures.of(operation.work, operation.operands, operation.instruction)
            return self._opaque(operation, whole, inputs)
        if launch.cores:
            signature = self.numbers["cores", *[core.signature for core in kernel.cores]]
            return Event(operation, signature, launch.inputs + launch.moved, launch.outputs, launch.cores)
        # Copies of one value are many, so only its name tells which of the input's this one is.
        return Event(operation, None, launch.moved, launch.outputs, (self.numbers[operation.work.name, *launch.moved],))

    def _call(
        self, caller: Operation, signature: int, inputs: list[int], traces: list[Trace], iterations: Iterations
    ) -> Event:
        if caller.kind != "while":
            inner = [self.run_alone(trace, (None,)) for trace in traces]
        elif (
            self.stacks.sizes
            and self._has_stack(caller)
            and (trips := self._unroll(caller, inputs, traces, iterations))
        ):
            return trips
        else:
            inner = self._any_trip(caller, inputs, traces, iterations)
        summaries = [(tuple(run.results), run.final_arguments, frozenset(run.observations())) for run in inner]
        event = self._opaque(caller, signature, inputs, self.numbers[tuple(summaries)])
        event.inner = inner
        return event

    def _any_trip(self, loop: Operation, inputs: list[int], traces: list[Trace], outer: Iterations) -> list[Run]:
        """By induction. A whole number that no trip changes stays known, since an inner loop may count from it."""
        known = self.values.integers
        has_loops = any(each.kind == "while" for each in loop.callees[-1].operations)
        kept = {at: known[inputs[at]] for at in loop.updated if has_loops and inputs[at] in known}
        while True:
            state = inputs.copy()
            for at in loop.updated:
                state[at] = self.numbers["state", len(outer), at, kept.get(at)]
            known.update({state[at]: integer for at, integer in kept.items()})
            runs = [self._run(trace, state, (*outer, None)) for trace in traces]
            held = {at: integer for at, integer in kept.items() if known.get(runs[-1].results[at]) == integer}
            if held == kept:
                return runs
            kept = held

    def _has_stack(self, caller: Operation) -> bool:
        if any(leaf.size_bytes in self.stacks.sizes for _, leaf in caller.work.shape.leaves()):
            return True
        inner = (each for callee in caller.callees for each in callee.operations if each.kind == "while")
        return self.stacks.unrolls_outer_loops and any(map(self._has_stack, inner))

    def _unroll(self, loop: Operation, state: list[int], traces: list[Trace], outer: Iterations) -> Event | None:
        """None if the number of trips cannot be told. Where XLA knows it, it does not run the condition."""
        (condition, body), known, runs = traces, opcodes.trip_count(self.module, loop.work), list[Run]()
        while True:
            tested = self._run(condition, state, (*outer, len(runs))).results
            goes_on = self.values.integers.get(tested[0]) if known is None else len(runs) < known
            if goes_on is None:
                return None
            if not goes_on:
                break
            self._unrolled += len(body.program.operations) + len(runs) // _ROWS_PER_OPERATION + 1
            if self._unrolled > MAX_UNROLLED:
                raise TooLongError(
                    f"{loop.work.name} cannot be proved: a loop with a stack in host memory is followed trip by trip, "
                    f"for at most {MAX_UNROLLED:,} operations"
                )
            runs.append(self._run(body, state, (*outer, len(runs))))
            state = runs[-1].results
        observed = tuple(frozenset(run.observations()) for run in runs)
        signature = self.numbers["unrolled", len(runs)]
        return Event(loop, signature, tested, state, (self.numbers[signature, observed, *tested],), runs, True)


def _has_own_effect(instruction: Instruction) -> bool:
    return instruction.opcode in _EFFECTS or "custom_call_has_side_effect=true" in instruction.attribute_text


def _is_well_formed(module: Module, kernel: Operation) -> bool:
    """Whether it takes arrays, and a fusion's are as large inside as outside."""
    outside = [*kernel.operands, opcodes.result_shape(kernel.work)]
    for body in module.callees(kernel.work):
        if [each.shape.size_bytes for each in (*body.parameters, body.root)] != [each.size_bytes for each in outside]:
            return False
    return not any(shape.is_tuple for shape in kernel.operands)


def _is_separable(operation: Operation) -> bool:
    if operation.kind not in MOVING and operation.kind not in SUMMING:
        return False
    results = sum(result != CONTEXT for result, _ in operation.writes)
    return results == len(operation.reads) == len(operation.operands) > 0
