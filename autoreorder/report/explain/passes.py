"""Whether work belongs to the forward or the backward pass, and what to call a loop."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from itertools import islice

from autoreorder.hlo import opcodes
from autoreorder.hlo.loops import assumed_trips
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.sources import Sources
from autoreorder.report.explain.carried import ancestors, carried_by, earlier_forms

FORWARD, BACKWARD, OUTSIDE = "forward", "backward", "optimizer and the rest"
_BOTH = "forward and backward"
_LEAST_SHARE = 0.2  # of a loop's named work; XLA moves a few instructions of one pass into the other's loop
_MOST_OPERANDS = 16  # that are asked for the pass of an instruction that XLA made
_MOST_PEELED = 4  # iterations that XLA takes out of a loop, when it pipelines and unrolls it
_UNROLLED = "double_buffer_clone"  # in the names of the second iteration of a body that XLA unrolled


class Passes:
    def __init__(self, module: Module, sources: Sources) -> None:
        self._module, self._sources = module, sources

    def of(self, computation: Computation, instruction: Instruction) -> str:
        """Empty if nothing tells, as in a step that takes no gradient."""
        if stated := _stated(self._sources.op_name(instruction)):
            return stated
        if (around := self._of_bodies.get(computation.name)) in (FORWARD, BACKWARD):
            return around
        if not self._names_passes:
            return ""
        nearest = islice(ancestors(computation, instruction), _MOST_OPERANDS)
        named = next((name for each in nearest if "/" in (name := self._sources.op_name(each))), "")
        return _stated(named) or (OUTSIDE if named else "")

    @cached_property
    def titles(self) -> dict[str, str]:
        """By the name of each computation that another runs. One is `forward loop, 80 trips`."""
        found: dict[str, str] = {}
        seen = Counter[str]()
        for computation, caller in self._callers:
            *others, last = opcodes.sequences_run_by(self._module, caller)
            kind = opcodes.kind(self._module, caller)
            title = f"{self._of_bodies.get(last.name, '')} loop".strip() if kind == "while" else kind
            seen[title] += 1
            title += f" {seen[title]}" if seen[title] > 1 else ""
            title += f", {self._trips(computation, caller, last)}" if kind == "while" else ""
            found |= {each.name: title for each in (*others, last)}
        return found

    def _trips(self, computation: Computation, loop: Instruction, body: Computation) -> str:
        trips = assumed_trips(self._module, computation, loop)
        is_unrolled = any(_UNROLLED in each.name for each in body.instructions) and not any(
            _UNROLLED in each.name for each in computation.instructions
        )
        return ("1 trip" if trips == 1 else f"{trips:,} trips") + (" of 2 iterations" if is_unrolled else "")

    @cached_property
    def _callers(self) -> list[tuple[Computation, Instruction]]:
        sequences = reversed(opcodes.sequences(self._module))
        return [(c, each) for c in sequences for each in c.callers if opcodes.sequences_run_by(self._module, each)]

    @cached_property
    def _names_passes(self) -> bool:
        return any("jvp(" in each.attribute_text for c in opcodes.sequences(self._module) for each in c.instructions)

    @cached_property
    def _of_bodies(self) -> dict[str, str]:
        loops = [(computation, each) for computation, each in self._callers if each.opcode == "while"]
        if self._names_passes:
            return {loop.called[1]: self._prevailing(self._module.callees(loop)[1]) for _, loop in loops}
        found: dict[str, str] = {}
        for computation, loop in loops:
            if writer := self._stack_writer(computation, loop):
                found |= {writer.called[1]: FORWARD, loop.called[1]: BACKWARD}
        return found

    def _prevailing(self, body: Computation) -> str:
        counts = Counter(filter(None, (_stated(self._sources.op_name(each)) for each in body.instructions)))
        present = [name for name, count in counts.items() if count >= _LEAST_SHARE * counts.total()]
        return _BOTH if len(present) > 1 else "".join(present)

    def _stack_writer(self, computation: Computation, loop: Instruction) -> Instruction | None:
        """For a dump without JAX's names: an earlier loop as long as this one, which hands it a row for each trip."""
        trips = assumed_trips(self._module, computation, loop)
        rows = {iterations * trips + peeled for iterations in (1, 2) for peeled in range(_MOST_PEELED + 1)}
        carried = carried_by(computation, loop) if trips > 1 else []
        for stack in (each for each in carried if not rows.isdisjoint(each.shape.dimensions)):
            *_, writer = earlier_forms(computation, stack)
            if (
                writer.opcode == "while"
                and abs(assumed_trips(self._module, computation, writer) - trips) <= _MOST_PEELED
            ):
                return writer
        return None


def _stated(op_name: str) -> str:
    """JAX names the forward pass `jvp(...)`, and the backward pass `transpose(jvp(...))`."""
    return BACKWARD if "transpose(" in op_name else FORWARD if "jvp(" in op_name else ""
