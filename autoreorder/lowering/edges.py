"""Every pair of instructions that must keep its order although no operand joins them, with the reason."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction
from autoreorder.hlo.scheduling_groups import group_id
from autoreorder.lowering.storage import Storage, Storages, Touch, leaves
from autoreorder.lowering.traits import Traits
from autoreorder.target import Target

_BETA = re.compile(r'"beta\\?"\s*:\s*-?([\d.]+)')
_TRANSFER_DONES = ("recv-done", "send-done")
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
    """Where a synchronous collective may yet be split, `from_start` lets `later` follow its start alone."""

    earlier: Instruction
    later: Instruction
    reason: Reason
    from_start: bool = False
    is_optional: bool = False  # it is one way to keep a rule that has others


class Dependencies:
    """The input's order is what tells which of two clashing instructions comes first."""

    def __init__(self, computation: Computation, storages: Storages, traits: Traits, target: Target) -> None:
        self.computation, self.storages, self.traits, self.target = computation, storages, traits, target
        self.position = {instruction: i for i, instruction in enumerate(computation.instructions)}
        self.aliases: dict[Storage, list[Storage]] = {}  # by place: the other arrays at its address
        for storage in storages.all:
            if storage.alias_of:
                self.aliases.setdefault(storage.place, []).append(storage)

    def edges(self) -> Iterator[Edge]:
        yield from self.control_edges()
        yield from self.hazard_edges()
        yield from self.rounding_edges()
        yield from self.side_effect_edges()
        yield from self.done_edges()
        yield from self.network_edges()
        yield from self.opaque_edges()

    def control_edges(self) -> Iterator[Edge]:
        for instruction in self.computation.instructions:
            for name in instruction.control_predecessors:
                yield Edge(self.computation.by_name[name], instruction, Reason.CONTROL)

    def touches(self, storage: Storage) -> list[Touch]:
        """Of everything that lives where this array does, in the input's order."""
        place = storage.place
        if place not in self.aliases:
            return storage.touches
        merged = (touch for each in (place, *self.aliases[place]) for touch in each.touches)
        return sorted(merged, key=lambda touch: self.position[touch.first])

    def hazards(self, touches: Iterable[Touch], reason: Reason) -> Iterator[Edge]:
        """A write follows every earlier touch, and a read every earlier write."""
        writes: list[Touch] = []
        reads: list[Touch] = []
        for touch in touches:
            at = self.position[touch.first]
            for earlier in writes + reads if touch.writes else writes:
                if earlier.first is not touch.first:
                    has_ended = self.position[earlier.last] < at
                    yield Edge(earlier.last if has_ended else earlier.first, touch.first, reason)
            if touch.writes:  # what has ended before this write is implied from here on
                writes = [each for each in writes if self.position[each.last] > at] + [touch]
                reads = [each for each in reads if self.position[each.last] > at]
            else:
                reads.append(touch)

    def hazard_edges(self) -> Iterator[Edge]:
        """An all-reduce that need not be in place is kept where it can be, which spares a buffer.

        Its operand and its result are one storage here, so none of that storage's hazards is certain.
        """
        for storage in (each for each in self.storages.all if not each.alias_of):
            touches = self.touches(storage)
            is_optional = any(touch.first in self.storages.may_overwrite for touch in touches)
            for edge in self.hazards(touches, Reason.HAZARD):
                yield edge._replace(is_optional=True) if is_optional else edge

    @cached_property
    def addends(self) -> dict[Storage, list[Instruction]]:
        """Each with the cuBLASLt calls that add it."""
        found: dict[Storage, list[Instruction]] = {}
        for gemm in self.computation.instructions:
            if gemm.opcode == "custom-call" and len(gemm.operands) > _ADDEND and _adds_in_cublaslt(gemm):
                for _, storage in leaves(self.storages.values[gemm.operands[_ADDEND]]):
                    found.setdefault(storage, []).append(gemm)
        return found

    def rounding_edges(self) -> Iterator[Edge]:
        """cuBLASLt runs in place, and then rounds otherwise, exactly when it is the last to touch its addend."""
        for addend, adding in self.addends.items():
            touching = dict.fromkeys(touch.last for touch in self.touches(addend))
            last = max(touching, key=self.position.__getitem__)
            has_choice = len(touching.keys() - {addend.maker}) > 2  # then any of the others may be the last
            for gemm in adding:
                if gemm is last:
                    yield from (Edge(other, gemm, Reason.ROUNDING) for other in touching if other is not gemm)
                elif not self.feeds(gemm, touching):
                    yield Edge(gemm, last, Reason.ROUNDING, is_optional=has_choice)

    def feeds(self, instruction: Instruction, others: Container[Instruction]) -> bool:
        """Whether one of the others is among its nearest descendants."""
        reached = [instruction]
        for each in reached:
            users = self.users.get(each.name, [])[: _NEAREST - len(reached)]
            if any(user in others for user in users):
                return True
            reached += users
        return False

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        found: dict[str, list[Instruction]] = {}
        for each in self.computation.instructions:
            for name in each.operands:
                found.setdefault(name, []).append(each)
        return found

    def side_effect_edges(self) -> Iterator[Edge]:
        dones = opcodes.dones_by_start(self.computation)
        effects = (
            Touch(each, each if each.opcode in opcodes.POINT_TO_POINT else dones.get(each.name, each), True)
            for each in self.computation.instructions
            if self.traits.has_side_effect(each)
        )
        return self.hazards(effects, Reason.SIDE_EFFECT)

    def done_edges(self) -> Iterator[Edge]:
        """The done of a send or a recv stays between the side effects around it, but later transfers may start first.

        Ranks in a ring that all waited for their recv before their send would hang. In a scheduling group only
        the other members count, since the user has asked for the block.
        """
        latest: dict[int | None, Instruction] = {}  # by group; under None, of all
        dones: list[Instruction] = []
        for each in self.computation.instructions:
            if each.opcode in _TRANSFER_DONES:
                dones.append(each)
                if earlier := latest.get(self.group_of(each)):
                    yield Edge(earlier, each, Reason.SIDE_EFFECT, from_start=True)
            elif self.traits.has_side_effect(each):
                latest[None] = latest[self.group_of(each)] = each
                if each.opcode not in opcodes.POINT_TO_POINT:
                    yield from (Edge(done, each, Reason.SIDE_EFFECT) for done in dones)
                    dones = []

    def opaque_edges(self) -> Iterator[Edge]:
        """Such calls keep their order, and collectives their side of each, so that none comes to run beside one.

        A collective in a scheduling group goes where the user has asked.
        """
        traits, dones = self.traits, opcodes.dones_by_start(self.computation)
        launched = [each for each in self.computation.instructions if not opcodes.launches_nothing(each)]
        queue = [
            Touch(each, dones.get(each.name, each), is_opaque)
            for each in launched
            if (is_opaque := traits.is_opaque(each)) or (traits.communicates(each) and self.group_of(each) is None)
        ]
        calls = [touch for touch in queue if touch.writes]
        yield from (Edge(a.first, b.first, Reason.OPAQUE_CALL, True) for a, b in pairwise(calls))
        yield from (edge._replace(is_optional=True) for edge in self.hazards(queue, Reason.OPAQUE_CALL))

    def group_of(self, instruction: Instruction) -> int | None:
        return None if self.target.ignore_groups else group_id(self.traits.module, instruction)

    def network_edges(self) -> Iterator[Edge]:
        """A send's peer keeps the input's order, so no collective may pass a send or a recv."""
        paired = set(opcodes.dones_by_start(self.computation).values())
        queue = [
            Touch(each, each, is_pipelined_done or self.traits.is_point_to_point(each))
            for each in self.computation.instructions
            if (is_pipelined_done := _is_device_done(each) and each not in paired) or self.traits.communicates(each)
        ]
        yield from (edge._replace(from_start=True) for edge in self.hazards(queue, Reason.POINT_TO_POINT))
        if self.target.keep_collective_order:
            yield from (Edge(a.first, b.first, Reason.COLLECTIVE_ORDER, True) for a, b in pairwise(queue))


def _is_device_done(instruction: Instruction) -> bool:
    return instruction.opcode in _TRANSFER_DONES and instruction.attribute("is_host_transfer") != "true"


def _adds_in_cublaslt(call: Instruction) -> bool:
    if "__cublas$lt$matmul" not in call.attribute_text:
        return False
    beta = _BETA.search(call.attribute_text)
    return bool(beta and beta[1].strip("0."))
