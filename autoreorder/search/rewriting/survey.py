"""One sequence in its present order, as the plain numbers that the choice is made from, and the way back to names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from autoreorder.goal import Goal
from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Instruction
from autoreorder.hlo.values import Value, Values
from autoreorder.lowering.edges import Dependencies
from autoreorder.lowering.source_map import SourceMap
from autoreorder.lowering.storage import Storage, leaves
from autoreorder.model.problem import KERNEL, NONE, START, UNLIMITED, Integers, positions
from autoreorder.model.simulator import Schedule
from autoreorder.rewrites.candidates import OFFLOAD, RECOMPUTE, Refusal
from autoreorder.rewrites.copies import why_not_copied
from autoreorder.rewrites.offloading import why_not_offloaded
from autoreorder.rewrites.recomputation import why_not_recomputed
from autoreorder.solvers.choice.timeline import Array, Read, Work

_ADDEND = "it is the addend of a GEMM, whose rounding depends on what reads it last"
# Hidden behind kernels, an all-gather still slows them by about this share of its own time.
_LEAST_GATHER_COST = 0.5


class Places:
    """Where each instruction stands in an order, and when."""

    def __init__(self, source: SourceMap, schedule: Schedule) -> None:
        self.source, self.schedule = source, schedule
        self.instructions = [source.instruction(node) for node in schedule.order.tolist()]  # by position
        self.last = {each.name: position for position, each in enumerate(self.instructions)}
        self.first = {each.name: position for position, each in reversed(list(enumerate(self.instructions)))}
        self.position = positions(schedule.order)  # by node
        self.dones = opcodes.dones_by_start(source.computation)

    def span(self, instruction: Instruction) -> Read:
        """From its start to its done."""
        return Read(self.first[instruction.name], self.last[self.dones.get(instruction.name, instruction).name])

    def node(self, instruction: Instruction) -> int:
        return int(self.schedule.order[self.first[instruction.name]])

    def after(self, position: int, duration: int) -> int:
        """The position that the main stream has reached so much later, or earlier."""
        return max(int(np.searchsorted(self.clock, self.clock[position] + duration, "right")) - 1, 0)

    def earliest_after(self, names: Iterable[str]) -> int:
        """The position that the main stream would have reached, had it run only these and what they depend on."""
        needed, time = set(names), 0
        for each in reversed(self.source.computation.instructions):
            if each.name in needed:
                needed.update(each.operands)
                if (position := self.last.get(each.name)) is not None:
                    time += int(self.clock[position + 1] - self.clock[position])
        return self.after(0, time) if time else 0

    @cached_property
    def clock(self) -> Integers:
        """When the main stream reaches each position, and the end."""
        schedule = self.schedule
        held = np.where(schedule.problem.arrays.role == KERNEL, schedule.end - schedule.begin, schedule.wait)
        return np.concatenate(([0], np.cumsum(held[schedule.order])))

    def link_use(self, stream: str) -> tuple[Integers, list[int]]:
        """How long a side stream has worked by each moment of `clock`, and how long idled as each transfer begins.

        A pause that is shorter than the mean transfer counts as work, since little fits into it.
        """
        schedule, arrays = self.schedule, self.schedule.problem.arrays
        if stream not in self.source.streams:
            return np.zeros_like(self.clock), []
        queued = schedule.order[(arrays.stream == self.source.streams.index(stream))[schedule.order]]
        begin, end = schedule.begin[queued], schedule.end[queued]
        end[:-1] = np.where(begin[1:] - end[:-1] < (end - begin).mean(), begin[1:], end[:-1])
        worked = np.concatenate(([0], np.cumsum(end - begin)))
        begun = np.searchsorted(begin, self.clock)
        busy = worked[begun] - (np.concatenate(([0], end))[begun] - self.clock).clip(0)
        return busy, np.unique(begin - worked[:-1]).tolist()


class _Life(NamedTuple):
    value: Value
    made: Read
    reads: tuple[Read, ...]

    @property
    def end(self) -> int:
        return max(read.last for read in (self.made, *self.reads))


class Survey:
    """Arrays under `least_bytes` are left where they are, and holding one for longer is taken to be free."""

    def __init__(self, places: Places, dependencies: Dependencies, goal: Goal, least_bytes: int) -> None:
        self.places, self.dependencies, self.goal, self.least_bytes = places, dependencies, goal, least_bytes
        self.module, self.computation = dependencies.traits.module, dependencies.computation
        self.arrays: list[Array] = []
        self.works: list[Work] = []
        self.values: list[Value] = []  # by array
        self.makers: list[Instruction] = []  # by work; of an async pair, the done
        self.in_storage: dict[Storage, list[int]] = defaultdict(list)
        self.refusals: list[Refusal] = []
        self.flow = Values(self.computation)
        self._addends = {storage.place for storage in dependencies.addends}
        self._number: dict[Value, int] = {}
        self._kept_until: dict[Value, int] = {}  # large temporaries that no clone may hold beyond this position
        self._work_of: dict[str, tuple[int, str]] = {}  # by maker: its work, or why it has none
        for life, storage in self._movable_lives():
            self._add_array(life, storage)

    def storage(self, value: Value) -> Storage:
        return dict(leaves(self.dependencies.storages.values[value.maker]))[value.path]

    def names_of(self, work: int) -> tuple[str, str]:
        """Its start and its done, or its one instruction twice."""
        return self.flow.work_of(self.makers[work].name).name, self.makers[work].name

    def _movable_lives(self) -> Iterator[tuple[_Life, Storage]]:
        """In the order of their making. A value can leave only if no other that shares its storage is alive."""
        sharing: dict[Storage, list[_Life]] = defaultdict(list)
        for maker in self.computation.instructions:
            if (
                maker.opcode in opcodes.VIEWS
                or maker.shape.size_bytes < self.least_bytes
                or maker.name in self.places.dones
            ):
                continue
            made = self.places.span(self.flow.work_of(maker.name))
            for path, storage in leaves(self.dependencies.storages.values[maker.name]):
                readers = self.flow.readers[value := Value(maker.name, path)]
                if storage.is_temporary and storage.size >= self.least_bytes and (readers or value in self.flow.bound):
                    sharing[storage].append(_Life(value, made, tuple(sorted(map(self.places.span, readers)))))
        movable = []
        for storage, lives in sharing.items():
            lives.sort(key=lambda life: life.made)
            is_one_at_a_time = all(a.end <= b.made.last for a, b in pairwise(lives))
            for life in lives:
                if life is not lives[-1] or life.value in self.flow.bound or not is_one_at_a_time:
                    self._kept_until[life.value] = life.end
                if is_one_at_a_time and life.value not in self.flow.bound:
                    movable.append((life, storage))
        return iter(sorted(movable, key=lambda each: each[0].made.last))

    def _add_array(self, life: _Life, storage: Storage) -> None:
        maker = self.computation.by_name[life.value.maker]
        if maker.name not in self._work_of:
            self._work_of[maker.name] = self._new_work(maker)
        work, why_not = self._work_of[maker.name]
        reasons = {OFFLOAD: why_not_offloaded(maker.shape.at(life.value.path)), RECOMPUTE: why_not}
        flow = flow_of(self.computation)
        if stays := _ADDEND if storage.place in self._addends else why_not_copied(flow, *life.value):
            work, reasons = NONE, dict.fromkeys(reasons, stays)
        peak = int(self.places.schedule.memory.argmax())
        if life.made.last < peak < life.end:
            refused = (kind for kind, reason in reasons.items() if reason and kind in self.goal.rewrite)
            self.refusals += [Refusal(k, self.computation.name, maker.name, storage.size, reasons[k]) for k in refused]
        self._number[life.value] = len(self.arrays)
        self.in_storage[storage].append(len(self.arrays))
        may_offload = OFFLOAD in self.goal.rewrite and not reasons[OFFLOAD]
        self.arrays.append(Array(storage.size, life.made, life.reads, work, may_offload))
        self.values.append(life.value)

    def _new_work(self, maker: Instruction) -> tuple[int, str]:
        if RECOMPUTE not in self.goal.rewrite:
            return NONE, ""
        start = self.flow.work_of(maker.name)
        inputs = self.flow.read_by(start)
        if reason := why_not_recomputed(self.module, start) or self._why_not_here(start, maker, inputs):
            return NONE, reason
        position, node = self.places.first[start.name], self.places.schedule.problem.nodes[self.places.node(start)]
        latest = min((self._unchanged_until(value, position) for value in inputs), default=UNLIMITED)
        cost, lead = round(node.duration * self._kernel_slowdown), 0
        if node.role == START and not node.blocks:
            cost, lead = round(node.duration * max(self._network_share, _LEAST_GATHER_COST)), node.duration
        arrays = tuple(self._number[value] for value in inputs if value in self._number)
        self.works.append(Work(position, cost, arrays, latest, lead))
        self.makers.append(maker)
        return len(self.works) - 1, ""

    def _why_not_here(self, start: Instruction, maker: Instruction, inputs: list[Value]) -> str:
        storages = [self.storage(value) for value in inputs]
        if any(storage.maker is not start for _, storage in leaves(self.dependencies.storages.values[maker.name])):
            return "it overwrites an operand"
        if any(storage.shape.on_host for storage in storages):
            return "it reads host memory"
        if any(storage.place in self._addends for storage in storages):
            return "it reads the addend of a GEMM, whose rounding depends on what reads it last"
        is_order_fixed = (
            self.dependencies.target.keep_collective_order or self.computation.opcodes & opcodes.POINT_TO_POINT
        )
        if is_order_fixed and opcodes.kind(self.module, start) in opcodes.COLLECTIVES:
            return "other ranks may rely on the order of the collectives here"
        return ""

    def _unchanged_until(self, value: Value, position: int) -> int:
        """The first position after this one at which a clone could no longer read the value."""
        writes = (self.places.first[t.first.name] for t in self.dependencies.touches(self.storage(value)) if t.writes)
        return min([self._kept_until.get(value, UNLIMITED), *(at for at in writes if at > position)])

    @cached_property
    def exposed_share(self) -> float:
        """Of the time of its collectives, the share in which the main stream waits."""
        schedule = self.places.schedule
        collectives = schedule.problem.collectives
        dones = [done for start in collectives if (done := schedule.problem.nodes[start].partner) != NONE]
        return min(int(schedule.wait[collectives + dones].sum()) / max(self._network_time, 1), 1.0)

    @cached_property
    def _kernel_slowdown(self) -> float:
        """The mean factor by which kernels here are slowed by the collectives beside them."""
        schedule = self.places.schedule
        kernels = schedule.problem.arrays.role == KERNEL
        kernels[[call.node for call in schedule.problem.calls]] = False
        work = int(schedule.problem.durations[kernels].sum())
        return int((schedule.end - schedule.begin)[kernels].sum()) / work if work else 1.0

    @cached_property
    def _network_time(self) -> int:
        schedule = self.places.schedule
        return int((schedule.end - schedule.begin)[schedule.problem.collectives].sum())

    @cached_property
    def _network_share(self) -> float:
        """Of the time outside loops, the share in which the network works."""
        schedule = self.places.schedule
        in_calls = int((schedule.end - schedule.begin)[[call.node for call in schedule.problem.calls]].sum())
        return min(self._network_time / max(schedule.time - in_calls, 1), 1.0)
