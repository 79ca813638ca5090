"""Puts the work of a computation on the machine: what each node takes, what it slows, and how calls add up."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autoreorder.durations.table import Durations
from autoreorder.errors import InputError
from autoreorder.hlo import loops, opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.streams import FROM_HOST, TO_HOST
from autoreorder.lowering.graph import Graph
from autoreorder.model.calls import Call
from autoreorder.model.problem import FREE, KERNEL, NO_DUPLEX, Duplex, Records, Slowdown
from autoreorder.model.vectors import Integers
from autoreorder.target import Target

MAX_STEP_NS = 1 << 52  # 52 days; it keeps every sum far from overflow


def too_long(module: Module) -> InputError:
    return InputError(f"{module.source}: a step would take more than the limit of {MAX_STEP_NS // 10**9:,} seconds")


class Timing:
    """What a cluster adds to the work of the instructions, in nanoseconds. With a stated overlap, it adds nothing."""

    def __init__(self, target: Target, durations: Durations) -> None:
        cluster, is_measured = target.cluster, durations.holds_contention
        self.durations, self.is_plain = durations, target.overlap is not None
        gap_us = cluster.kernel_gap_us if durations.kernel_gap_us is None else durations.kernel_gap_us
        added_us = gap_us, 0 if is_measured else cluster.rank_wait_us, cluster.host_sync_us
        # After each kernel; before each collective, until the last rank has come; and for each predicate that the
        # host reads back.
        self.kernel_gap, self.rank_wait, self.host_sync = (0 if self.is_plain else round(us * 1000) for us in added_us)
        self.duplex_factor = 1.0 if self.is_plain else 1 / cluster.host_duplex_efficiency
        # Of every collective. With None, each has that of its link.
        self.slowdown = Slowdown(*target.overlap) if target.overlap is not None else FREE if is_measured else None

    def fill(self, graph: Graph, table: Records) -> None:
        """Gives the nodes their durations and slowdowns."""
        name, works = graph.computation.name, self.durations.works
        launches = graph.first[graph.dependencies.storages.launched]
        found = [works.get((name, graph.instructions[node].name)) for node in launches.tolist()]
        times = [work.duration_ns if work else 0 for work in found]
        if max(times, default=0) > MAX_STEP_NS:
            raise too_long(graph.module)
        duration = table["duration"]
        duration[launches] = times
        duration[(table["role"] == KERNEL) & (duration > 0)] += self.kernel_gap
        duration[graph.callers] = [self._measured(graph, graph.instructions[node]) or 0 for node in graph.callers]
        # A loop or a kernel with a collective inside is no transfer.
        for node in np.flatnonzero(table["communicates"] & ~table["is_work"]).tolist():
            transfer = self.durations.transfer(graph.computation, graph.instructions[node])
            table["slowdown"][node] = slowdown = self.slowdown or Slowdown(*transfer.overlap if transfer else ())
            duration[node] += self.rank_wait if duration[node] and transfer else 0
            table["blocks"][node] |= not (slowdown.pays or table["stays_async"][node])
        if sum(duration.tolist()) > MAX_STEP_NS:
            raise too_long(graph.module)

    def duplex(self, graph: Graph) -> Duplex:
        """Copies that were all recorded in a job hold their slowdown already."""
        if self.duplex_factor == 1 or TO_HOST not in graph.streams or FROM_HOST not in graph.streams:
            return NO_DUPLEX
        found = Duplex(graph.streams.index(TO_HOST), graph.streams.index(FROM_HOST), self.duplex_factor)
        copies = (graph.instructions[at] for at, node in graph.special.items() if node.stream in found[:2])
        recorded = (self.durations.profiled_ns(graph.computation, each) is not None for each in copies)
        return NO_DUPLEX if self.durations.holds_contention and all(recorded) else found

    def _measured(self, graph: Graph, caller: Instruction) -> int | None:
        """A caller is priced by its contents, unless it runs on a side stream and a profile or the user timed it."""
        if not graph.dependencies.traits.stream(caller):
            return None
        if opcodes.LATENCY_ATTRIBUTE in caller.frontend_attributes:
            return self.durations.duration_ns(graph.computation, caller)
        return self.durations.profiled_ns(graph.computation, caller)

    def calls(self, graph: Graph, numbers: Integers, index: dict[str, int]) -> Iterator[Call]:
        """`numbers` has each graph node's number in the problem, and `index` each callee's in the step."""
        module = graph.module
        for buffer, node in enumerate(graph.callers, len(graph.storages)):
            caller = graph.instructions[node]
            callees, runs = zip(*loops.callee_runs(module, graph.computation, caller), strict=True)
            yield Call(
                int(numbers[node]),
                buffer,
                tuple(index[callee.name] for callee in callees),
                (runs[-1],) * len(runs) if self.is_plain else runs,  # XLA skips the condition of a counted loop
                overhead=self.host_sync * runs[0] if loops.blocks_host(module, caller) else 0,
                is_choice=opcodes.kind(module, caller) == "conditional",
                is_measured=self._measured(graph, caller) is not None,
            )
