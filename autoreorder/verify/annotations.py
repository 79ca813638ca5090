"""Whether an order honours the user's scheduling groups and hints, by the rules of docs/rules.md."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.scheduling_groups import group_id, is_triton_gemm
from autoreorder.hlo.streams import Streams, Test
from autoreorder.verify.pairing import Pairing
from autoreorder.verify.programs import Operation

_EARLIEST, _LATEST = "SCHEDULE_EARLIEST", "SCHEDULE_LATEST"
_KEEP_ORDER = "keep_original_sequence_order_in_group"


class Annotations:
    """Those of the input, so that an output cannot escape a group by dropping its id."""

    def __init__(self, before: Module, ignores_groups: bool) -> None:
        self.module, self.streams = before, Streams(before)
        launched = [each for computation in opcodes.sequences(before) for each in computation.instructions]
        text = "".join([each.attribute_text for each in launched])
        self.has_groups = opcodes.GROUP_ATTRIBUTE in text and not ignores_groups
        self.has_hints = "schedule=SCHEDULE_" in text
        launched = launched if self.has_groups else []
        self.with_async_work = {group_id(before, each) for each in launched if _is_async(each)}
        # XLA clears the ids inside a call that has a stream of its own.
        works = (opcodes.wrapped(before, each) for each in launched if _is_async(each))
        self.on_streams = {name for work in works if work.opcode == "call" for name in work.called}

    def faults(self, pairing: Pairing) -> Iterator[str]:
        if not (self.has_groups or self.has_hints):
            return
        sequence = _Sequence(pairing, self.streams.is_opaque)
        if sequence.is_as_before:  # the input is not blamed for its own faults
            return
        groups = self._groups(pairing, sequence)
        for group, members in groups.items():
            yield from sequence.group_faults(group, members)
        yield from sequence.hint_faults([sequence.block(members) for members in groups.values()])

    def _groups(self, pairing: Pairing, sequence: _Sequence) -> dict[int, list[int]]:
        """The places of each group's members in the output."""
        program = pairing.before.trace.program
        if not self.has_groups or program.computation.name in self.on_streams:
            return {}
        annotated: dict[int, dict[int, tuple[Operation, Instruction]]] = defaultdict(dict)  # by id and time
        times = []
        for operation in (each for each in program.operations if each.kind not in ("constant", "view")):
            for time, instruction in ((operation.begin, operation.instruction), (operation.end, operation.done)):
                times += [time] if instruction else []
                if instruction and (group := group_id(self.module, instruction)) is not None:
                    annotated[group][time] = operation, instruction
        groups = {}
        for group, members in annotated.items():
            first, last = min(members), max(members)
            is_block = sum(first <= time <= last for time in times) == len(members)
            # A barrier is no operation, but it does part a block.
            between = program.computation.instructions[first:last]
            if not is_block or any(each.opcode in opcodes.FORWARDERS - opcodes.VIEWS for each in between):
                is_active = group in self.with_async_work
                members = {time: each for time, each in members.items() if is_active and _keeps_id(each[0])}
            operations = {operation for operation, _ in members.values()}
            is_lone = len(operations) == 1 and operations.pop().kind in opcodes.COLLECTIVES
            wanted = {instruction for _, instruction in members.values()}
            if not is_lone and (places := [at for at, old in sequence.originals.items() if old[1] in wanted]):
                groups[group] = places
        return groups


def _is_async(instruction: Instruction) -> bool:
    """Or it may become a pair."""
    if instruction.opcode == "call":
        marks = (opcodes.STREAM_ATTRIBUTE, opcodes.GROUP_LAUNCH_ATTRIBUTE)
        return any(mark in instruction.frontend_attributes for mark in marks)
    return opcodes.is_start(instruction) or opcodes.is_done(instruction) or instruction.opcode in opcodes.COLLECTIVES


def _keeps_id(operation: Operation) -> bool:
    """After XLA's `legalize_scheduling_annotations.cc`."""
    instruction = operation.instruction
    if _is_async(instruction):
        return operation.kind != "copy"
    is_gemm = instruction.attribute("custom_call_target") == "__cublas$gemm" or is_triton_gemm(instruction)
    return is_gemm or operation.kind in ("convolution", "dot")


class _Sequence:
    """What the output launches. A place is an index into `launched`."""

    def __init__(self, pairing: Pairing, may_be_opaque: Test) -> None:
        self.may_be_opaque = may_be_opaque
        self.trace, computation = pairing.after.trace, pairing.after.trace.program.computation
        self.launched = [each for each in computation.instructions if each.opcode not in opcodes.VIEWS]
        place = {each: at for at, each in enumerate(self.launched)}
        self.events = {
            place[half]: event
            for event in pairing.after.events
            for half in (event.operation.instruction, event.operation.done)
            if half in place and event.operation.kind != "view"
        }
        self.originals: dict[int, tuple[int, Instruction]] = {}  # by place: its time and instruction in the input
        for at, event in sorted(self.events.items()):
            if old := pairing.original.get(event):
                was, is_end = old.operation, self.launched[at] is event.operation.done
                self.originals[at] = (was.end, was.done) if is_end and was.done else (was.begin, was.instruction)
        times = [time for time, _ in self.originals.values()]
        self.is_as_before = len(times) == len(self.events) and times == sorted(times)
        self.sources: dict[int, set[int]] = {}  # by place: its operands and control predecessors, through views
        behind: dict[str, set[int]] = {}
        for each in computation.instructions:
            earlier = set[int]().union(*(behind.get(name, ()) for name in (*each.operands, *each.control_predecessors)))
            behind[each.name] = {place[each]} if each in place else earlier
            if each in place:
                self.sources[place[each]] = earlier
        self.used = {name for each in computation.instructions for name in (*each.operands, *each.control_predecessors)}

    def is_tied(self, first: int, second: int) -> bool:
        """Whether a rule may be what keeps these two in their order. In doubt they are, which only asks for less."""
        if min(first, second) in self.sources[max(first, second)]:
            return True
        if first not in self.events or second not in self.events:  # a barrier, or a call that was followed inside
            return True
        a, b = self.events[first], self.events[second]
        if a is b or (a.has_effect and b.has_effect):
            return True
        if all(each.meets_peers or self.may_be_opaque(each.operation.work) for each in (a, b)):
            return True
        (a_reads, a_writes), (b_reads, b_writes) = map(self._touches, (a.operation, b.operation))
        return bool(a_writes & (b_reads | b_writes) or b_writes & a_reads)

    def _touches(self, operation: Operation) -> tuple[set[int], set[int]]:
        """The buffers that it reads, and those that it may overwrite: an addend, or the operand of an all-reduce."""
        reads = {self.trace.buffers[array] for array in operation.reads}
        writes = {self.trace.buffers[array] for _, array in operation.writes}
        addends = {self.trace.buffers[gemm.reads[2]] for gemm in self.trace.addends}
        return reads, writes | (reads if operation.kind == "all-reduce" else reads & addends)

    def block(self, members: list[int]) -> set[int]:
        """The members, with all that lies on a path between two of them."""
        between = range(members[0], members[-1] + 1)
        reached = []
        for places in (between, between[::-1]):
            reached.append(found := list[int]())
            for at in places:
                if at in members or any(self.is_tied(at, other) for other in found):
                    found.append(at)
        inside = set(reached[0]) & set(reached[1])
        joined = [self.events.get(at) for at in inside.difference(members)]
        return inside | {at for at, event in self.events.items() if event in joined}

    def group_faults(self, group: int, members: list[int]) -> Iterator[str]:
        if not self.block(members).issuperset(range(members[0], members[-1])):
            names = dict.fromkeys(old.name for _, old in sorted((self.originals[at] for at in members), key=_time))
            yield f"scheduling group {group} is not one block: {', '.join(names)}"
        originals = [self.originals[at] for at in members]
        if all(old.frontend_attributes.get(_KEEP_ORDER) == "true" for _, old in originals):
            for (time, old), (next_time, next_old) in pairwise(originals):
                if time > next_time:
                    yield f"{next_old.name} must precede {old.name}: the kept order in a scheduling group"

    def hint_faults(self, blocks: list[set[int]]) -> Iterator[str]:
        """A group outranks a hint, so its members have none, and a call that is tied to one stands beside them all."""
        block_of = {at: block for block in blocks for at in block}
        hints = {
            at: each.attribute("schedule")
            for at, each in enumerate(self.launched)
            if each.opcode == "custom-call" and at not in block_of and self._has_anchor(each)
        }
        for at, hint in hints.items():
            step = -1 if hint == _EARLIEST else 1
            for other in range(at + step, -1 if step < 0 else len(self.launched), step):
                if any(self.is_tied(at, each) for each in block_of.get(other, (other,))):
                    break
                if hints.get(other) != hint or self._were_swapped(*sorted((at, other))):
                    yield f"{self.launched[at].name} is not where schedule={hint} puts it"
                    break

    def _has_anchor(self, call: Instruction) -> bool:
        """XLA moves a hinted call towards a neighbour, so it needs one on that side."""
        if (hint := call.attribute("schedule")) == _EARLIEST:
            return bool(call.operands or call.control_predecessors)
        return hint == _LATEST and call.name in self.used

    def _were_swapped(self, first: int, second: int) -> bool:
        old = self.originals
        return first in old and second in old and old[first][0] > old[second][0]


def _time(original: tuple[int, Instruction]) -> int:
    return original[0]
