"""The arrays of one sequence that may leave the device between their reads, and the work that can make them again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import VIEWS, flow_of
from autoreorder.hlo.shapes import Index
from autoreorder.model.problem import KERNEL, NONE, START, UNLIMITED
from autoreorder.rewrites.candidates import OFFLOAD, RECOMPUTE, Refusal
from autoreorder.rewrites.copies import last_adder, why_not_copied
from autoreorder.rewrites.offloading import why_not_offloaded
from autoreorder.rewrites.recomputation import why_not_recomputed
from autoreorder.search.ordered import SequenceOrder
from autoreorder.solvers.choice.timeline import Read, Recomputation, Temporary

Place = tuple[str, str, str]  # of a rewrite: its kind, its computation and its instruction

_ADDEND = "the addend of a GEMM, whose rounding depends on what reads it last"
# Hidden behind kernels, an all-gather still slows them by about this share of its own time.
_LEAST_GATHER_COST = 0.5


class _Life(NamedTuple):
    value: int
    made: Read
    reads: tuple[Read, ...]

    @property
    def end(self) -> int:
        return max(read.last for read in (self.made, *self.reads))


class MovableArrays:
    """Arrays under `least_bytes` are left where they are, and holding one for longer is taken to be free."""

    def __init__(
        self, order: SequenceOrder, allowed: Collection[str], banned: Collection[Place], least_bytes: int
    ) -> None:
        self.order, self.allowed, self.computation = order, allowed, order.computation
        self._banned = {name for _, computation, name in banned if computation == order.computation.name}
        self.module, self.storages = order.step.lowered.module, order.source.dependencies.storages
        self.flow = flow_of(self.computation)
        self.arrays: list[Temporary] = []
        self.works: list[Recomputation] = []
        self.in_storage: dict[int, list[int]] = defaultdict(list)
        self.refusals: list[Refusal] = []
        self._values: list[int] = []  # by array
        self._makers: list[int] = []  # by work; of an async pair, the done
        self._addends = set(map(self.storages.place, order.source.dependencies.addends))
        self._number: dict[int, int] = {}  # by value: its array
        self._kept_until: dict[int, int] = {}  # by value: the position beyond which no clone may hold it
        self._work_of: dict[int, tuple[int, str]] = {}  # by maker: its work, or why it has none
        self._peak = int(order.schedule.memory.argmax())
        for life, storage in self._movable_lives(least_bytes):
            self._add_array(life, storage)

    def origin(self, array: int) -> tuple[str, Index]:
        """Its maker, and its place in that one's shape."""
        value = self._values[array]
        return self._name(self.flow.values.maker[value]), self.flow.values.path[value]

    def names_of(self, work: int) -> tuple[str, str]:
        """Its start and its done, or its one instruction twice."""
        return self._name(self.flow.start[self._makers[work]]), self._name(self._makers[work])

    def held_by(self, name: str) -> list[int]:
        """The arrays that lie where the result of an instruction does."""
        return [array for storage in self._held(self.flow.position[name]) for array in self.in_storage.get(storage, ())]

    def _name(self, instruction: int) -> str:
        return self.flow.instructions[instruction].name

    def _held(self, position: int) -> list[int]:
        return [self.storages.of[value] for value in self.flow.values.held_by(position)]

    def _movable_lives(self, least_bytes: int) -> list[tuple[_Life, int]]:
        """In the order of their making. A value can leave only if no other that shares its storage is alive."""
        flow, span, sharing = self.flow, self.order.span, defaultdict[int, list[_Life]](list)
        for at, maker in enumerate(flow.instructions):
            if maker.opcode in VIEWS or maker.shape.size_bytes < least_bytes or flow.done[at] != at:
                continue
            if maker.name in self._banned:
                continue
            made = span(self._name(flow.start[at]))
            for value, storage in zip(flow.values.held_by(at), self._held(at), strict=True):
                readers = flow.values.readers[value]
                is_large = self.storages.is_temporary[storage] and self.storages.size[storage] >= least_bytes
                if is_large and (readers or value in flow.bound):
                    sharing[storage].append(_Life(value, made, tuple(sorted(span(self._name(r)) for r in readers))))
        movable = []
        for storage, lives in sharing.items():
            lives.sort(key=lambda life: life.made)
            is_one_at_a_time = all(a.end <= b.made.last for a, b in pairwise(lives))
            for life in lives:
                if life is not lives[-1] or life.value in flow.bound or not is_one_at_a_time:
                    self._kept_until[life.value] = life.end
                if is_one_at_a_time and life.value not in flow.bound:
                    movable.append((self._once_added(life) or life, storage))
        return sorted(movable, key=lambda each: each[0].made.last)

    def _once_added(self, life: _Life) -> _Life | None:
        """What is left of an addend's life behind its GEMM. It may go to the host from there on."""
        if (adder := last_adder(self.flow, life.value)) is None:
            return None
        _, added = self.order.span(self._name(adder))
        later = [at for at in self.flow.values.readers[life.value] if self.order.span(self._name(at)).first > added]
        if not later or later[0] < adder:  # it would be written before its copy
            return None
        return _Life(life.value, Read(life.made.first, added), tuple(each for each in life.reads if each.first > added))

    def _add_array(self, life: _Life, storage: int) -> None:
        values, size = self.flow.values, self.storages.size[storage]
        maker, name = values.maker[life.value], self._name(values.maker[life.value])
        if maker not in self._work_of:
            self._work_of[maker] = self._new_work(maker)
        work, why_not = self._work_of[maker]
        reasons = {OFFLOAD: why_not_offloaded(values.shape[life.value]), RECOMPUTE: why_not}
        is_addend = self.storages.place(storage) in self._addends
        if is_addend:
            stays = f"it is {_ADDEND}"
            work, reasons = NONE, {OFFLOAD: reasons[OFFLOAD] if self._once_added(life) else stays, RECOMPUTE: stays}
        if stays := why_not_copied(self.flow, name, values.path[life.value]):
            work, reasons = NONE, dict.fromkeys(reasons, stays)
        if life.made.last < self._peak < life.end:
            refused = (kind for kind, reason in reasons.items() if reason and kind in self.allowed)
            self.refusals += [Refusal(k, self.computation.name, name, size, reasons[k]) for k in refused]
        self._number[life.value] = len(self.arrays)
        self.in_storage[storage].append(len(self.arrays))
        may_offload = OFFLOAD in self.allowed and not reasons[OFFLOAD]
        self.arrays.append(Temporary(size, life.made, life.reads, work, may_offload))
        self._values.append(life.value)

    def _new_work(self, maker: int) -> tuple[int, str]:
        if RECOMPUTE not in self.allowed:
            return NONE, ""
        start, inputs = self.flow.instructions[self.flow.start[maker]], self.flow.values.reads[self.flow.start[maker]]
        if reason := why_not_recomputed(self.module, start) or self._why_not_here(maker):
            return NONE, reason
        position, node = self.order.first[start.name], self.order.problem.nodes[self.order.node(start.name)]
        latest = min((self._unchanged_until(value, position) for value in inputs), default=UNLIMITED)
        cost, lead = round(node.duration * self._kernel_slowdown), 0
        if node.role == START and not node.blocks:
            cost, lead = round(node.duration * max(self._network_share, _LEAST_GATHER_COST)), node.duration
        arrays = tuple(self._number[value] for value in inputs if value in self._number)
        self.works.append(Recomputation(position, cost, arrays, latest, lead, self._tied(start.name, maker)))
        self._makers.append(maker)
        return len(self.works) - 1, ""

    def _tied(self, start: str, maker: int) -> int:
        """The first position that follows its start or its done for another reason than to read its result."""
        order, readers = self.order, self.flow.values.readers
        own = order.schedule.order[list(order.span(start))].tolist()
        reading = {order.first[self._name(at)] for value in self.flow.values.held_by(maker) for at in readers[value]}
        later = (int(order.schedule.position[each]) for node in own for each in order.problem.successors[node])
        return min((at for at in later if at not in reading and at not in order.span(start)), default=UNLIMITED)

    def _why_not_here(self, maker: int) -> str:
        start = self.flow.instructions[self.flow.start[maker]]
        storages = [self.storages.of[value] for value in self.flow.values.reads[self.flow.start[maker]]]
        if any(self.storages.maker(storage) is not start for storage in self._held(maker)):
            return "it overwrites an operand"
        if any(self.flow.values.shape[storage].on_host for storage in storages):
            return "it reads host memory"
        if any(self.storages.place(storage) in self._addends for storage in storages):
            return f"it reads {_ADDEND}"
        has_peers = self.computation.opcodes & opcodes.POINT_TO_POINT
        is_order_fixed = self.order.step.lowered.target.keep_collective_order or has_peers
        if is_order_fixed and opcodes.kind(self.module, start) in opcodes.COLLECTIVES:
            return "other ranks may rely on the order of the collectives here"
        return ""

    def _unchanged_until(self, value: int, position: int) -> int:
        """The first position after this one at which a clone could no longer read the value."""
        touches = self.storages.touches(self.storages.of[value])
        writes = (self.order.first[self._name(touch.first)] for touch in touches if touch.writes)
        return min([self._kept_until.get(value, UNLIMITED), *(at for at in writes if at > position)])

    @cached_property
    def _kernel_slowdown(self) -> float:
        """The mean factor by which kernels here are slowed by the collectives beside them."""
        schedule = self.order.schedule
        kernels = schedule.problem.arrays.role == KERNEL
        kernels[[call.node for call in schedule.problem.calls]] = False
        work = int(schedule.problem.durations[kernels].sum())
        return int((schedule.end - schedule.begin)[kernels].sum()) / work if work else 1.0

    @cached_property
    def _network_share(self) -> float:
        """Of the time outside loops, the share in which the network works."""
        schedule = self.order.schedule
        in_calls = int((schedule.end - schedule.begin)[[call.node for call in schedule.problem.calls]].sum())
        return min(self.order.network_time / max(schedule.time - in_calls, 1), 1.0)
