"""Says where two runs of a sequence part, if they do not give the same results and do the same things."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from autoreorder.verify.buffers import SPOILED
from autoreorder.verify.programs import Operation
from autoreorder.verify.runs import Event, Execution

_HAZARD = "{} must precede {}: a buffer hazard"


class Differences:
    """Values below `first_new` are the input's. Only causes are named, not all that follows from them."""

    def __init__(self, before: Execution, after: Execution, first_new: int) -> None:
        self.before, self.after, self.first_new = before, after, first_new

    def sentences(self) -> list[str]:
        return list(self._overwritten(self.after)) or list(self._causes()) or list(self._unequal())

    def name(self, operation: Operation) -> str:
        """A pair that was one instruction in the input goes by that name, which its done has kept."""
        start, done = operation.instruction.name, operation.done
        return done.name if done and start not in self._old and done.name in self._old else start

    @cached_property
    def _old(self) -> dict[str, Event]:
        return {event.operation.instruction.name: event for event in reversed(self.before.events)}

    def _overwritten(self, run: Execution) -> Iterator[str]:
        program = run.trace.program
        inherited = {(reader and reader.instruction.name, at) for reader, at in self.before.stale}
        for (reader, at), (value, meant) in run.stale.items():
            has_other_cause = meant >= self.first_new and (reader and reader.instruction.name, at) in inherited
            if value < self.first_new or has_other_cause:
                continue
            found = run.trace.stale_reads[reader][at] if reader else run.trace.stale_results[at]
            writer = None if found == SPOILED else program.arrays[found].maker
            if reader and writer:
                yield _HAZARD.format(self.name(reader), self.name(writer))
            elif reader:
                yield f"{self.name(reader)} is given an array twice, and overwrites it: a buffer hazard"
            elif writer:
                yield f"{self.name(writer)} overwrites a result of {program.computation.name}: a buffer hazard"
            else:
                yield f"result {at} of {program.computation.name} needs a copy, to have a buffer of its own"

    def _causes(self) -> Iterator[str]:
        """Goes back from each new value that counts, to where it is made from values of the input."""
        after = self.after
        waiting = [*after.results, *after.observations(), *(value for _, value in after.final_arguments)]
        waiting += [meant for _, meant in after.stale.values()]
        waiting = [value for value in waiting + _unused(after) if value >= self.first_new]
        if not waiting:
            return
        makers: dict[int, Event] = {}
        for event in after.events:
            for value in (*event.parts, *event.outputs):
                makers.setdefault(value, event)
        seen = set()
        while waiting:
            if (value := waiting.pop()) not in makers or makers[value] in seen:
                continue
            seen.add(event := makers[value])
            new = [value for value in event.inputs if value >= self.first_new]
            if earlier := [value for value in new if makers.get(value, event) is not event]:
                waiting += earlier
            elif any(value not in event.outputs or event.signature is None for value in new):
                yield f"{self.name(event.operation)} reads a part of an array that holds none of the input's values"
            else:
                yield from self._cause(event)

    def _cause(self, event: Event) -> Iterator[str]:
        name = self.name(event.operation)
        if name not in self._old:
            yield f"{name} is new"
            return
        old, before, after = self._old[name], self.before.trace, self.after.trace
        inner = zip(old.inner, event.inner, strict=False)
        if old.signature != event.signature:
            yield f"{name} was changed"
        elif found := [each for each in before.stale_reads.get(old.operation, {}).values() if each != SPOILED]:
            writer = before.program.arrays[found[0]].maker
            yield _HAZARD.format(writer.instruction.name if writer else "the update", name)
        elif before.addends.get(old.operation) != after.addends.get(event.operation):
            yield f"{name} must be the last to touch its addend exactly if it was: the GEMM rounding rule"
        elif [value for value in old.inputs if value not in old.outputs] != [
            value for value in event.inputs if value not in event.outputs
        ]:
            yield f"the operands of {name} were changed"
        else:
            inside = [sentence for pair in inner for sentence in Differences(*pair, self.first_new).sentences()]
            yield from inside or [f"{name} was changed"]

    def _unequal(self) -> Iterator[str]:
        before, after = self.before, self.after
        computation = before.trace.program.computation.name
        if before.results != after.results:
            yield f"the result of {computation} was changed"
        old, new = Counter(before.observations()), Counter(after.observations())
        kept = {self.name(event.operation) for event in after.observed} if old - new or new - old else set()
        for event in before.observed:
            if any(new[part] < old[part] for part in event.parts):
                name = event.operation.instruction.name
                if name not in kept or any(not new[part] for part in event.parts):
                    yield f"{name} was changed" if name in kept else f"{name} is missing"
                elif all(each.operation.instruction.name in kept for each in before.observed):
                    yield f"{name} was changed"
        for event in after.observed:
            if any(part not in old for part in event.parts):
                yield f"{self.name(event.operation)} is new"


def _unused(run: Execution) -> list[int]:
    """What is computed and never read."""
    program = run.trace.program
    read = {*program.results, *(array for each in program.operations for array in each.reads)}
    return [
        part
        for event in run.events
        if event.signature is not None
        and event.operation.writes
        and read.isdisjoint([array for _, array in event.operation.writes])
        for part in event.parts
    ]
