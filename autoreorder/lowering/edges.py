"""Every pair of instructions that must keep its order although no operand joins them, with the reason."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Iterator
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from autoreorder.hlo import custom_calls, opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.scheduling_groups import group_id
from autoreorder.hlo.streams import Streams, inherited, is_host_transfer
from autoreorder.lowering.storage import Storages, Touch
from autoreorder.target import Target

_BETA = re.compile(r'"beta\\?"\s*:\s*-?([\d.]+)')
_TRANSFER_DONES = ("recv-done", "send-done")
_EFFECTS = opcodes.POINT_TO_POINT | {"infeed", "outfeed", "rng", "rng-get-and-update-state"}
_MAY_HAVE_EFFECTS = _EFFECTS | custom_calls.OPCODES | {"custom-call-update", "custom-call-done"}
_ADDEND = 2  # the operand that cuBLASLt scales by beta
_NEAREST = 64  # descendants that are looked at; missing one only costs an edge


class Reason(StrEnum):
    CONTROL = "a control edge"
    HAZARD = "a buffer hazard"
    ROUNDING = "the GEMM rounding rule"
    SIDE_EFFECT = "the order of side effects"
    OPAQUE_CALL = "a custom call that is not known to be pure"
    POINT_TO_POINT = "the order of sends and receives"
    COLLECTIVE_ORDER = "the kept order of collectives"
    GROUP_ORDER = "the kept order in a scheduling group"
    GROUP = "a scheduling group"


class Edge(NamedTuple):
    """By position. Where a bare collective may yet be split, `from_start` lets `later` follow its start alone."""

    earlier: int
    later: int
    reason: Reason
    from_start: bool = False
    is_optional: bool = False  # it is one way to keep a rule that has others


class Traits(Streams):
    """What an instruction does besides computing, counting the computations that it calls."""

    def __init__(self, module: Module, target: Target) -> None:
        super().__init__(module, target.multi_streaming, target.collective_call, target.pure_call)
        self.has_side_effect = inherited(module, _MAY_HAVE_EFFECTS, _has_own_effect)
        self.is_point_to_point = inherited(module, opcodes.POINT_TO_POINT, lambda each: not is_host_transfer(each))

    def communicates(self, instruction: Instruction) -> bool:
        """A done may name its start's computation again, but launches nothing."""
        return self.meets_peers(instruction) and not opcodes.launches_nothing(instruction)


class Dependencies:
    """Of one sequence. The input's order is what tells which of two clashing instructions comes first."""

    def __init__(self, storages: Storages, traits: Traits, target: Target) -> None:
        self.storages, self.traits, self.target = storages, traits, target
        self.flow, self.instructions = storages.flow, storages.flow.instructions
        self.communicating, self.effects = self._where(traits.communicates), self._where(traits.has_side_effect)
        self.opaque = [
            at for at in self._where(traits.is_opaque) if not opcodes.launches_nothing(self.instructions[at])
        ]
        self.transfer_dones = [
            self.flow.position[e.name] for e in self.flow.computation.dones if e.opcode in _TRANSFER_DONES
        ]

    def _where(self, test: Callable[[Instruction], bool]) -> list[int]:
        return [at for at in self.storages.launched if test(self.instructions[at])]

    def edges(self) -> Iterator[Edge]:
        yield from self.control_edges()
        yield from self.hazard_edges()
        yield from self.rounding_edges()
        yield from self.side_effect_edges()
        yield from self.done_edges()
        yield from self.network_edges()
        yield from self.opaque_edges()

    def control_edges(self) -> list[Edge]:
        return [
            Edge(self.flow.position[name], at, Reason.CONTROL)
            for at, each in enumerate(self.instructions)
            for name in each.control_predecessors
        ]

    def hazards(self, touches: Iterable[Touch], reason: Reason) -> Iterator[Edge]:
        """A write follows every earlier touch, and a read every earlier write."""
        writes: list[Touch] = []
        reads: list[Touch] = []
        for touch in touches:
            for earlier in writes + reads if touch.writes else writes:
                yield Edge(earlier.last if earlier.last < touch.first else earlier.first, touch.first, reason)
            if touch.writes:  # what has ended before this write is implied from here on
                writes = [each for each in writes if each.last > touch.first] + [touch]
                reads = [each for each in reads if each.last > touch.first]
            else:
                reads.append(touch)

    def hazard_edges(self) -> Iterator[Edge]:
        """An all-reduce that need not be in place is kept where it can be, which spares a buffer.

        Its operand and its result are one storage here, so none of that storage's hazards is certain.
        """
        for touches in map(self.storages.touches, self.storages.contested()):
            is_optional = any(touch.first in self.storages.may_overwrite for touch in touches)
            for edge in self.hazards(touches, Reason.HAZARD):
                yield edge._replace(is_optional=True) if is_optional else edge

    @cached_property
    def addends(self) -> dict[int, list[int]]:
        """Each storage with the cuBLASLt calls that add it."""
        found: dict[int, list[int]] = {}
        for gemm in self._where(_adds_in_cublaslt):
            for value in self.flow.values.held_by(self.flow.operands[gemm][_ADDEND]):
                found.setdefault(self.storages.of[value], []).append(gemm)
        return found

    def rounding_edges(self) -> Iterator[Edge]:
        """cuBLASLt runs in place, and then rounds otherwise, exactly when it is the last to touch its addend."""
        for addend, adding in self.addends.items():
            touching = dict.fromkeys(touch.last for touch in self.storages.touches(addend))
            last = max(touching)
            has_choice = len(touching.keys() - {self.flow.values.maker[addend]}) > 2  # any other may be the last
            for gemm in adding:
                if gemm == last:
                    yield from (Edge(other, gemm, Reason.ROUNDING) for other in touching if other != gemm)
                elif not self.feeds(gemm, touching):
                    yield Edge(gemm, last, Reason.ROUNDING, is_optional=has_choice)

    def feeds(self, instruction: int, others: Container[int]) -> bool:
        """Whether one of the others is among its nearest descendants."""
        reached = [instruction]
        for each in reached:
            users = self.flow.users[each][: _NEAREST - len(reached)]
            if any(user in others for user in users):
                return True
            reached += users
        return False

    def _is_transfer(self, at: int) -> bool:
        return self.instructions[at].opcode in opcodes.POINT_TO_POINT

    def side_effect_edges(self) -> Iterator[Edge]:
        effects = (Touch(at, at if self._is_transfer(at) else self.flow.done[at], True) for at in self.effects)
        return self.hazards(effects, Reason.SIDE_EFFECT)

    def done_edges(self) -> Iterator[Edge]:
        """The done of a send or a recv stays between the side effects around it, but later transfers may start first.

        Ranks in a ring that all waited for their recv before their send would hang. In a scheduling group only
        the other members count, since the user has asked for the block.
        """
        latest: dict[int | None, int] = {}  # by group; under None, of all
        dones: list[int] = []
        for at in sorted({*self.transfer_dones, *self.effects}):
            if self.instructions[at].opcode in _TRANSFER_DONES:
                dones.append(at)
                if self.group_of(at) in latest:
                    yield Edge(latest[self.group_of(at)], at, Reason.SIDE_EFFECT, from_start=True)
            else:
                latest[None] = latest[self.group_of(at)] = at
                if not self._is_transfer(at):
                    yield from (Edge(done, at, Reason.SIDE_EFFECT) for done in dones)
                    dones = []

    def group_of(self, at: int) -> int | None:
        return None if self.target.ignore_groups else group_id(self.traits.module, self.instructions[at])

    def network_edges(self) -> Iterator[Edge]:
        """A send's peer keeps the input's order, so no collective may pass a send or a recv."""
        unpaired = (at for at in self.transfer_dones if self.flow.start[at] == at)
        pipelined = {at for at in unpaired if self.instructions[at].attribute("is_host_transfer") != "true"}
        queue = [
            Touch(at, at, at in pipelined or self.traits.is_point_to_point(self.instructions[at]))
            for at in sorted({*pipelined, *self.communicating})
        ]
        yield from (edge._replace(from_start=True) for edge in self.hazards(queue, Reason.POINT_TO_POINT))
        if self.target.keep_collective_order:
            yield from (Edge(a.first, b.first, Reason.COLLECTIVE_ORDER, True) for a, b in pairwise(queue))

    def opaque_edges(self) -> Iterator[Edge]:
        """Such calls keep their order, and collectives their side of each, so that none comes to run beside one.

        A collective in a scheduling group goes where the user has asked.
        """
        calls = set(self.opaque)
        collectives = (at for at in self.communicating if calls and self.group_of(at) is None)
        queue = [Touch(at, self.flow.done[at], at in calls) for at in sorted(calls.union(collectives))]
        yield from (Edge(a, b, Reason.OPAQUE_CALL, True) for a, b in pairwise(self.opaque))
        yield from (edge._replace(is_optional=True) for edge in self.hazards(queue, Reason.OPAQUE_CALL))


def _has_own_effect(instruction: Instruction) -> bool:
    return instruction.opcode in _EFFECTS or instruction.attribute("custom_call_has_side_effect") == "true"


def _adds_in_cublaslt(call: Instruction) -> bool:
    if call.opcode != "custom-call" or len(call.operands) <= _ADDEND or "__cublas$lt$matmul" not in call.attribute_text:
        return False
    beta = _BETA.search(call.attribute_text)
    return bool(beta and beta[1].strip("0."))
