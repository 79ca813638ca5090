"""Which stream an instruction runs on, whether it meets its peers, and which two collectives may run at once.

After XLA's `execution_stream_assignment.cc`, and `GpuScheduleCrossesOverlapLimit` in its latency-hiding scheduler.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from autoreorder.hlo import custom_calls, opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.replica_groups import RankGroups, device_count, device_groups

MULTI_STREAMING_FLAG = "xla_gpu_experimental_enable_collective_multi_streaming"

NETWORK_STREAM = "network"  # XLA's communication stream 0; the others are `network 1` and so on
TO_HOST, FROM_HOST = "to host", "from host"
ASYNC_COMPUTE = "async compute"  # stands for the four side streams that XLA deals out in turn

_MULTI_STREAMS = 2  # kDefaultNumCommunicationStreams
_SCALE_UP_STREAM = 3  # the first after those of pipelined sends and receives
_PIPELINE_ATTRIBUTE = "_xla_send_recv_pipeline"
# XLA gives `collective-reduce` no communication stream, so it runs as a kernel does.
_MEETING = opcodes.COLLECTIVES | {"collective-reduce"}
_MEETING_OPCODES = _MEETING | {f"{kind}-start" for kind in _MEETING}

Test = Callable[[Instruction], bool]


class Lane(NamedTuple):
    """All that decides what a collective may be in flight with."""

    stream: str | None  # None if XLA deals it out in turn, which a reorder can change
    groups: frozenset[RankGroups] | None  # of each collective that it runs; None if unknown
    is_transfer: bool = False  # a send or a recv


class Streams:
    """`collective_calls` are the targets of custom calls that meet their peers, and `pure_calls` of pure ones."""

    def __init__(
        self,
        module: Module,
        multi_streaming: bool = False,
        collective_calls: Iterable[str] = (),
        pure_calls: Iterable[str] = (),
    ) -> None:
        self._known_calls = (*pure_calls, *collective_calls)
        self.module, self.collective_calls = module, frozenset(collective_calls)
        self.multi_streaming = multi_streaming or module.multi_streaming
        self._groups_inside: dict[str, frozenset[RankGroups] | None] = {}

    @cached_property
    def meets_peers(self) -> Test:
        """Whether it, or anything that it calls, waits for other devices. Of an async pair, ask the start."""
        return inherited(
            self.module, _MEETING_OPCODES | opcodes.POINT_TO_POINT | custom_calls.OPCODES, self._meets_itself
        )

    @cached_property
    def is_opaque(self) -> Test:
        """Whether it is, or calls, a custom call that may keep state or wait for other devices, for all we know."""
        return inherited(
            self.module, custom_calls.OPCODES, lambda call: not custom_calls.is_pure(call, self._known_calls)
        )

    def stream(self, instruction: Instruction) -> str | None:
        """The side stream that it runs on, or would as an async pair. None for the main stream."""
        is_start = opcodes.is_start(instruction)
        if is_host_transfer(work := opcodes.wrapped(self.module, instruction)):
            return TO_HOST if work.opcode == "send" else FROM_HOST
        if self._is_queued_on_network(instruction):
            number = self._fixed_number(instruction)
            return _network(self._turns.get(instruction, self._pool(instruction)) if number is None else number)
        if is_start and instruction.shape.on_host:
            return TO_HOST if opcodes.result_shape(instruction).on_host else FROM_HOST
        if (is_start or instruction.opcode == "call") and (asked := annotation(instruction)):
            return f"stream {asked}"
        return ASYNC_COMPUTE if is_start else None

    def lane(self, collective: Instruction) -> Lane:
        stream = self.stream(collective)
        is_dealt = stream == ASYNC_COMPUTE or (is_network(stream) and self._fixed_number(collective) is None)
        return Lane(None if is_dealt else stream, self._groups(collective), collective.opcode in opcodes.POINT_TO_POINT)

    def _meets_itself(self, instruction: Instruction) -> bool:
        if instruction.opcode not in custom_calls.OPCODES:
            return not is_host_transfer(instruction)
        is_named = self.collective_calls and instruction.attribute("custom_call_target") in self.collective_calls
        return bool(is_named) or custom_calls.meets_peers(instruction)

    def _is_queued_on_network(self, instruction: Instruction) -> bool:
        if opcodes.kind(self.module, instruction) in opcodes.COMMUNICATING:
            return not is_host_transfer(opcodes.wrapped(self.module, instruction))
        if not opcodes.is_start(instruction) and instruction.opcode != "call":
            return False
        return (
            annotation(instruction) == "collective" or opcodes.GROUP_LAUNCH_ATTRIBUTE in instruction.frontend_attributes
        )

    def _fixed_number(self, collective: Instruction) -> int | None:
        """Of its communication stream, unless that depends on its turn."""
        if re.fullmatch(r"[0-9]{1,9}", asked := annotation(collective)):
            return int(asked)
        if not self.multi_streaming:
            return self._pool(collective)
        if collective.opcode in opcodes.POINT_TO_POINT and _PIPELINE_ATTRIBUTE in collective.frontend_attributes:
            return 2 if collective.frontend_attributes[_PIPELINE_ATTRIBUTE] == "1" else 1
        return None

    @staticmethod
    def _pool(collective: Instruction) -> int:
        """The first stream of its communication domain."""
        return _SCALE_UP_STREAM if "DOMAIN_SCALE_UP_FABRIC" in collective.attribute_text else 0

    @cached_property
    def _turns(self) -> dict[Instruction, int]:
        """XLA's round robin over the module as it is. A synchronous collective takes no turn, and gets the next."""
        found: dict[Instruction, int] = {}
        taken = {0: 0, _SCALE_UP_STREAM: 0}
        for each in _in_assignment_order(self.module):
            if self._is_queued_on_network(each) and self._fixed_number(each) is None:
                pool = self._pool(each)
                found[each] = pool + taken[pool] % _MULTI_STREAMS
                taken[pool] += 1 if opcodes.is_start(each) else 0
        return found

    @cached_property
    def _devices(self) -> int:
        return device_count(self.module)

    def _groups(self, instruction: Instruction) -> frozenset[RankGroups] | None:
        kind = instruction.opcode.removesuffix("-start")
        if kind in _MEETING and kind != "collective-permute":
            return frozenset([device_groups(self.module, instruction, self._devices)])
        if kind == "collective-permute":  # NCCL runs it on a communicator of all the devices
            return None
        if not instruction.called or (kind == "custom-call" and self._meets_itself(instruction)):
            return None
        return _united(map(self._groups_in, self.module.callees(instruction)))

    def _groups_in(self, computation: Computation) -> frozenset[RankGroups] | None:
        if computation.name not in self._groups_inside:
            inner = (each for each in computation.instructions if self.meets_peers(each) and not opcodes.is_done(each))
            self._groups_inside[computation.name] = _united(map(self._groups, inner))
        return self._groups_inside[computation.name]


def may_overlap(first: Lane, second: Lane) -> bool:
    """One stream runs its collectives in turn. On two, those that share more than one rank can deadlock.

    Sends and receives must be in flight together, and keep their order instead.
    """
    if (first.stream is not None and first.stream == second.stream) or (first.is_transfer and second.is_transfer):
        return True
    return first.groups is not None and second.groups is not None and not _share_ranks(first.groups, second.groups)


def is_network(stream: str | None) -> bool:
    return stream is not None and stream.startswith(NETWORK_STREAM)


def is_host_transfer(instruction: Instruction) -> bool:
    """Whether it is a send or a recv whose other end is the host."""
    return instruction.opcode in opcodes.POINT_TO_POINT and instruction.attribute("is_host_transfer") == "true"


def annotation(instruction: Instruction) -> str:
    """The stream that the user asked for, or the empty string."""
    if opcodes.STREAM_ATTRIBUTE not in instruction.attribute_text:
        return ""
    return instruction.frontend_attributes.get(opcodes.STREAM_ATTRIBUTE, "").lower()


def inherited(module: Module, kinds: frozenset[str], qualifies: Test = lambda _: True) -> Test:
    """A test of whether an instruction, or any that it calls, has one of these opcodes and qualifies."""
    holders: set[str] = set()

    def test(instruction: Instruction) -> bool:
        return (instruction.opcode in kinds and qualifies(instruction)) or not holders.isdisjoint(instruction.called)

    for name, computation in module.computations.items():
        is_clear = name == module.entry_name or kinds.isdisjoint(computation.opcodes)  # nothing calls the entry
        suspects = () if is_clear else computation.instructions
        if not holders.isdisjoint(computation.called) or any(map(test, suspects)):
            holders.add(name)
    return test


def _network(number: int) -> str:
    return f"{NETWORK_STREAM} {number}" if number else NETWORK_STREAM


def _united(parts: Iterable[frozenset[RankGroups] | None]) -> frozenset[RankGroups] | None:
    found: frozenset[RankGroups] = frozenset()
    for part in parts:
        if part is None:
            return None
        found |= part
    return found


@lru_cache(maxsize=1 << 10)
def _share_ranks(first: frozenset[RankGroups], second: frozenset[RankGroups]) -> bool:
    """Whether a group of the one and a group of the other have more than one device in common."""
    for groups in first:
        group_of = {device: number for number, group in enumerate(groups) for device in group}
        for other in (group for others in second for group in others):
            met = [group_of[device] for device in other if device in group_of]
            if len(set(met)) < len(met):
                return True
    return False


def _in_assignment_order(module: Module) -> Iterator[Instruction]:
    """Computations breadth first, and each in its graph's post-order, whatever its schedule."""
    waiting, seen = deque([module.entry]), set[str]()
    while waiting:
        for each in _post_order(waiting.popleft()):
            yield each
            if each.opcode in opcodes.CONTROL_FLOW:
                called = each.called[::-1] if each.opcode == "while" else each.called  # XLA lists the body first
                waiting += [module.computations[name] for name in called if name not in seen]
                seen.update(called)


def _post_order(computation: Computation) -> Iterator[Instruction]:
    used = {name for each in computation.instructions for name in each.operands}
    stack = [each.name for each in reversed(computation.instructions) if each.name not in used]
    is_finished: dict[str, bool] = {}
    while stack:
        each = computation.by_name[stack[-1]]
        if each.name not in is_finished:
            is_finished[each.name] = False
            stack += [name for name in (*each.operands[::-1], *each.control_predecessors) if name not in is_finished]
        elif not is_finished[stack.pop()]:
            is_finished[each.name] = True
            yield each
