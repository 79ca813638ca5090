"""A lowered step in its present order: where each instruction stands, and when."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.shapes import Index
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.problem import KERNEL, NONE
from autoreorder.model.simulator import Schedule
from autoreorder.model.step import StepSchedule
from autoreorder.model.vectors import Integers
from autoreorder.rewrites.effects import Span
from autoreorder.solvers.choice.timeline import FROM_HOST, TO_HOST, Link, Read
from cost_models import host_copy_us


class StepOrder:
    """An `OrderedStep`."""

    def __init__(self, lowered: Lowered, schedule: StepSchedule) -> None:
        self.lowered, self.schedule, cluster = lowered, schedule, lowered.target.cluster
        self.sequences = [SequenceOrder(self, *each) for each in zip(lowered.sources, schedule.schedules, strict=True)]
        self._by_name = {each.computation.name: each for each in self.sequences}
        self.launch_time = round(1000 * cluster.collective_launch_us)
        all_gpus = lowered.durations.device_count > 1
        to_host, from_host = (
            Link(
                cluster.host_copy_gb_per_s(to_host=to_host, all_gpus=all_gpus),
                round(1000 * host_copy_us(cluster, 0, to_host=to_host, all_gpus=all_gpus)),
            )
            for to_host in (True, False)
        )
        self.links = to_host, from_host

    def __getitem__(self, computation: str) -> SequenceOrder:
        return self._by_name[computation]

    def copy_time(self, size_bytes: int, to_host: bool) -> int:
        return self.links[TO_HOST if to_host else FROM_HOST].duration(size_bytes)


class SequenceOrder:
    """An `OrderedSequence`."""

    def __init__(self, step: StepOrder, source: SourceMap, schedule: Schedule) -> None:
        self.step, self.source, self.schedule = step, source, schedule
        self.computation, self.problem, self.runs = source.computation, schedule.problem, schedule.problem.runs

    def __len__(self) -> int:
        return len(self.problem)

    @cached_property
    def names(self) -> list[str]:
        """By position."""
        return [self.source.instructions[node].name for node in self.source.kept[self.schedule.order].tolist()]

    @cached_property
    def first(self) -> dict[str, int]:
        return dict(zip(reversed(self.names), reversed(range(len(self))), strict=True))

    @cached_property
    def last(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @cached_property
    def clock(self) -> Integers:
        """When the main stream reaches each position, and the end."""
        schedule = self.schedule
        held = np.where(self.problem.arrays.role == KERNEL, schedule.end - schedule.begin, schedule.wait)
        return np.concatenate(([0], np.cumsum(held[schedule.order])))

    @property
    def calls(self) -> list[int]:
        return sorted(int(self.schedule.position[call.node]) for call in self.problem.calls)

    def span(self, name: str) -> Read:
        flow = flow_of(self.computation)
        done = flow.instructions[flow.done[flow.position[name]]]
        return Read(self.first.get(name, 0), self.last.get(done.name, 0))

    def node(self, name: str) -> int:
        return int(self.schedule.order[self.first[name]])

    def time_at(self, position: int) -> int:
        return int(self.clock[position])

    def after(self, position: int, duration: int) -> int:
        return max(int(np.searchsorted(self.clock, self.clock[position] + duration, "right")) - 1, 0)

    def earliest_after(self, names: Iterable[str]) -> int:
        needed, time = set(names), 0
        for each in reversed(self.computation.instructions) if needed else ():
            if each.name in needed:
                needed.update(each.operands)
                if (position := self.last.get(each.name)) is not None:
                    time += int(self.clock[position + 1] - self.clock[position])
        return self.after(0, time) if time else 0

    def duration(self, name: str) -> int:
        return int(self.schedule.end[self.node(name)] - self.schedule.begin[self.node(name)])

    def wait(self, name: str) -> int:
        return int(self.schedule.wait[self.schedule.order[sorted(set(self.span(name)))]].sum())

    def lives(self, name: str) -> dict[Index, Span]:
        found, storages, flow = {}, self.source.dependencies.storages, flow_of(self.computation)
        at = flow.position[name]
        for (path, _), value in zip(flow.instructions[at].shape.leaves(), flow.values.held_by(at), strict=True):
            if storages.is_temporary[storage := storages.of[value]]:
                touched = [self.span(flow.instructions[touch.first].name) for touch in storages.touches(storage)]
                stop = max(each.last for each in touched) + 1
                found[path] = Span(self.computation.name, min(touched).first, stop, storages.size[storage])
        return found

    @cached_property
    def network_time(self) -> int:
        return int((self.schedule.end - self.schedule.begin)[self.problem.collectives].sum())

    @cached_property
    def exposed_share(self) -> float:
        collectives, partner = self.problem.collectives, self.problem.arrays.partner
        dones = [int(partner[start]) for start in collectives if partner[start] != NONE]
        return min(int(self.schedule.wait[[*collectives, *dones]].sum()) / max(self.network_time, 1), 1.0)

    def link_use(self, stream: str) -> tuple[Integers, list[int]]:
        """How long a side stream has worked by each moment of `clock`, and how long idled as each transfer begins.

        A pause that is shorter than the mean transfer counts as work, since little fits into it.
        """
        schedule, arrays = self.schedule, self.problem.arrays
        if stream not in self.source.streams:
            return np.zeros_like(self.clock), []
        queued = schedule.order[(arrays.stream == self.source.streams.index(stream))[schedule.order]]
        begin, end = schedule.begin[queued], schedule.end[queued]
        end[:-1] = np.where(begin[1:] - end[:-1] < (end - begin).mean(), begin[1:], end[:-1])
        worked = np.concatenate(([0], np.cumsum(end - begin)))
        begun = np.searchsorted(begin, self.clock)
        busy = worked[begun] - (np.concatenate(([0], end))[begun] - self.clock).clip(0)
        return busy, np.unique(begin - worked[:-1]).tolist()
