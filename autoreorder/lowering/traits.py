"""What an instruction does besides computing, counting the computations that it calls."""

from __future__ import annotations

from collections.abc import Callable

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module

NETWORK_STREAM = "network"
_EFFECTS = opcodes.POINT_TO_POINT | {"infeed", "outfeed", "rng", "rng-get-and-update-state"}
_CUSTOM_CALLS = frozenset({"custom-call", "custom-call-start", "custom-call-update", "custom-call-done"})
_COLLECTIVE_OPCODES = opcodes.COMMUNICATING | {f"{kind}-start" for kind in opcodes.COLLECTIVES}
_Test = Callable[[Instruction], bool]


class Traits:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.has_side_effect = self._inherited(_EFFECTS | _CUSTOM_CALLS, _has_own_effect)
        self.is_point_to_point = self._inherited(opcodes.POINT_TO_POINT)
        # Unlike `uses_network`, this sees a collective that is fused into a kernel.
        self.meets_peers = self._inherited(_COLLECTIVE_OPCODES)
        self._networked: set[str] = set()
        for computation in opcodes.sequences(module):
            if any(map(self.uses_network, computation.instructions)):
                self._networked.add(computation.name)

    def _inherited(self, kinds: frozenset[str], qualifies: _Test = lambda _: True) -> _Test:
        """Whether an instruction, or any that it calls, has one of these opcodes and qualifies."""
        holders: set[str] = set()

        def test(instruction: Instruction) -> bool:
            return (instruction.opcode in kinds and qualifies(instruction)) or not holders.isdisjoint(
                instruction.called
            )

        for name, computation in self.module.computations.items():
            suspects = computation.callers if kinds.isdisjoint(computation.opcodes) else computation.instructions
            if any(map(test, suspects)):
                holders.add(name)
        return test

    def uses_network(self, instruction: Instruction) -> bool:
        callees = opcodes.sequences_run_by(self.module, instruction)
        return self.stream(instruction) == NETWORK_STREAM or any(c.name in self._networked for c in callees)

    def hides_collective(self, instruction: Instruction) -> bool:
        """Whether it runs a collective that is not queued with the others: in a kernel, or in a call on a side stream.

        An asynchronous fusion does not count, since XLA itself overlaps those with other collectives.
        """
        if opcodes.is_done(instruction) or opcodes.is_update(instruction) or not self.meets_peers(instruction):
            return False
        if self.stream(instruction) is None:
            return not self.uses_network(instruction)
        return self.stream(instruction) != NETWORK_STREAM and self.uses_network(instruction)

    def stream(self, instruction: Instruction) -> str | None:
        """The side stream that it runs on, if any."""
        if opcodes.kind(self.module, instruction) in opcodes.COMMUNICATING:
            return NETWORK_STREAM
        is_start = opcodes.is_start(instruction)
        if not is_start and instruction.opcode != "call":
            return None
        asked = instruction.frontend_attributes
        lane = asked.get(opcodes.STREAM_ATTRIBUTE)
        if lane == "collective" or "_collectives_group" in asked:
            return NETWORK_STREAM
        if is_start and instruction.shape.on_host:
            return "to host" if opcodes.result_shape(instruction).on_host else "from host"
        if lane is not None:
            return f"stream {lane}"
        return "async compute" if is_start else None


def _has_own_effect(instruction: Instruction) -> bool:
    return instruction.opcode in _EFFECTS or instruction.attribute("custom_call_has_side_effect") == "true"
