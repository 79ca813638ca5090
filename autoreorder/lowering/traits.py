"""What an instruction does besides computing, counting the computations that it calls."""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.streams import Streams, inherited, is_host_transfer
from autoreorder.target import Target

_EFFECTS = opcodes.POINT_TO_POINT | {"infeed", "outfeed", "rng", "rng-get-and-update-state"}
_CUSTOM_CALLS = frozenset({"custom-call", "custom-call-start", "custom-call-update", "custom-call-done"})


class Traits(Streams):
    def __init__(self, module: Module, target: Target) -> None:
        super().__init__(module, target.multi_streaming, target.collective_call, target.pure_call)
        self.has_side_effect = inherited(module, _EFFECTS | _CUSTOM_CALLS, _has_own_effect)
        self.is_point_to_point = inherited(module, opcodes.POINT_TO_POINT, lambda each: not is_host_transfer(each))

    def communicates(self, instruction: Instruction) -> bool:
        """A done may name its start's computation again, but launches nothing."""
        return self.meets_peers(instruction) and not opcodes.launches_nothing(instruction)


def _has_own_effect(instruction: Instruction) -> bool:
    return instruction.opcode in _EFFECTS or instruction.attribute("custom_call_has_side_effect") == "true"
