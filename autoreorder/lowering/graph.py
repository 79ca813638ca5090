"""One computation as nodes, edges and buffers, before scheduling groups are applied."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction
from autoreorder.hlo.streams import NETWORK_STREAM, is_network
from autoreorder.lowering.edges import Dependencies, Reason
from autoreorder.lowering.lanes import with_lanes
from autoreorder.model.lists import Lists
from autoreorder.model.problem import (
    DONE,
    EARLY,
    KERNEL,
    LATE,
    START,
    UNLIMITED,
    VIEW,
    Buffers,
    Node,
    Nodes,
    Problem,
    Records,
    table_of,
)
from autoreorder.model.vectors import columns, identity, integers
from autoreorder.rewrites.async_pairs import is_stream_call

_HINTS = {"SCHEDULE_EARLIEST": EARLY, "SCHEDULE_LATEST": LATE}
# XLA schedules from the end backwards, so these names read backwards.
_LEANINGS = {"force_delay": EARLY, "force_early": LATE, "force_delay_async": EARLY}
_ON_MAIN_STREAM = ("fusion", "custom-call")

Timed = Callable[["Graph", Records], None]  # fills in the durations


class Graph:
    """Nodes are numbered in the input's order. A collective that may be split is two nodes, `first` and `last`."""

    def __init__(self, dependencies: Dependencies, timed: Timed) -> None:
        self.dependencies, self.module, self.flow = dependencies, dependencies.traits.module, dependencies.flow
        self.computation, self.streams = self.flow.computation, [NETWORK_STREAM]
        self._communicating = set(dependencies.communicating)
        self.special: dict[int, Node] = {}  # the nodes that are more than a view or a plain kernel
        halves = np.ones(len(self.flow.instructions), np.int64)
        halves[self._add_special_nodes()] = 2
        self.last = np.cumsum(halves) - 1  # by position
        self.first = self.last - halves + 1
        self.position = np.repeat(identity(len(halves)), halves)  # by node
        self.instructions = [self.flow.instructions[at] for at in self.position.tolist()]
        self.special = with_lanes(self.special, self.instructions, dependencies.traits)
        self.reasons: dict[tuple[int, int], Reason] = {}  # of the edges that are no operands
        self.optional: set[tuple[int, int]] = set()  # those of them that `check` does not demand
        callers = (each for each in self.computation.callers_but_fusions if opcodes.sequences_run_by(self.module, each))
        self.callers = self.first[[self.flow.position[each.name] for each in callers]].tolist()
        self.storages, buffers = self._buffers()  # by buffer, but for the last, which are the callees' temporaries
        self.problem = self._problem(timed, buffers)

    def _problem(self, timed: Timed, buffers: Buffers) -> Problem:
        table = np.repeat(table_of([Node(VIEW, is_work=False)]), len(self.instructions))
        table[self.first[self.dependencies.storages.launched]] = table_of([Node(KERNEL)])
        table["is_work"][[node for node, each in enumerate(self.instructions) if each.opcode == "tuple"]] = True
        table[list(self.special)] = table_of(self.special.values())
        timed(self, table)
        max_in_flight = min(self.dependencies.target.max_in_flight or UNLIMITED, UNLIMITED)
        return Problem(Nodes(table, self._edges(), {}), buffers, max_in_flight)

    def _add_special_nodes(self) -> list[int]:
        """Returns the positions that have two nodes."""
        flow, special = self.flow, self.special
        split: list[int] = []
        starts: dict[int, int] = {}  # by position
        for at in self.dependencies.storages.launched:
            node, instruction = at + len(split), flow.instructions[at]
            if flow.start[at] != at:
                start = starts[flow.start[at]]
                special[start] = special[start]._replace(partner=node)
                is_pushed = _scheduler_hint(flow.instructions[flow.start[at]]) == "force_delay_async"
                leaning = LATE if is_pushed else _leaning(instruction)
                special[node] = Node(DONE, partner=start, is_work=special[start].is_work, leaning=leaning)
            elif launch := self._launch(at, instruction):
                special[node], starts[at] = launch, node
                if launch.role == START and not (launch.blocks or opcodes.is_start(instruction)):
                    special[node] = launch._replace(partner=node + 1)
                    special[node + 1] = Node(DONE, partner=node, is_work=launch.is_work)
                    split.append(at)
        return split

    def _launch(self, at: int, instruction: Instruction) -> Node | None:
        """None for a plain kernel."""
        traits, target = self.dependencies.traits, self.dependencies.target
        stream = None if instruction.opcode in _ON_MAIN_STREAM else traits.stream(instruction)
        hint = self._hint(at, instruction) if instruction.opcode == "custom-call" else 0
        leaning = _leaning(instruction)
        if stream is None and at not in self._communicating:
            return Node(KERNEL, hint=hint, leaning=leaning) if hint or leaning else None
        is_work = not is_network(stream)  # XLA makes no kernel synchronous, whatever it sends
        stream = stream or NETWORK_STREAM  # a loop or a kernel that communicates holds the network, and runs alone
        if stream not in self.streams:
            self.streams.append(stream)
        is_start = opcodes.is_start(instruction)
        is_sync = not is_start or opcodes.is_marked_sync(instruction)
        may_split = instruction.opcode in opcodes.COLLECTIVES or is_stream_call(instruction)
        may_overlap = not target.keeps_forms and (is_start or may_split)
        return Node(
            START,
            stream=self.streams.index(stream),
            blocks=opcodes.kind(self.module, instruction) in target.force_sync or (is_sync and not may_overlap),
            was_sync=is_sync,
            communicates=not is_work or at in self._communicating,
            stays_async=instruction.opcode in opcodes.POINT_TO_POINT,
            is_work=is_work,
            hint=hint,
            leaning=leaning,
        )

    def _hint(self, at: int, call: Instruction) -> int:
        """XLA moves a hinted call towards a neighbour, so one that has none on that side stays where it is."""
        hint = _HINTS.get(call.attribute("schedule"), 0) if "schedule=" in call.attribute_text else 0
        if hint == LATE:
            return hint if self.flow.users[at] or at in self._controlling else 0
        return hint if call.operands or call.control_predecessors else 0

    @cached_property
    def _controlling(self) -> set[int]:
        return {edge.earlier for edge in self.dependencies.control_edges()}

    def _edges(self) -> Lists:
        operands, dones = Lists.of(self.flow.operands), [i for i, node in self.special.items() if node.role == DONE]
        earlier = np.append(self.last[operands.values], integers([self.special[done].partner for done in dones]))
        later = np.append(self.first[operands.owners], integers(dones))
        given = set((earlier * len(self.instructions) + later).tolist())
        first, last = self.first.tolist(), self.last.tolist()
        for source, target, reason, from_start, is_optional in self.dependencies.edges():
            # A collective that is split reads until its done.
            edge = (first if from_start else last)[source], (last if reason is Reason.ROUNDING else first)[target]
            if edge[0] * len(self.instructions) + edge[1] not in given and edge not in self.reasons:
                self.reasons[edge] = reason
                self.optional.add(edge)
            if not is_optional:
                self.optional.discard(edge)
        ruled = columns(self.reasons)
        return Lists.of_distinct(np.append(later, ruled[1]), np.append(earlier, ruled[0]), len(self.instructions))

    def _buffers(self) -> tuple[list[int], Buffers]:
        storages, callers = self.dependencies.storages, integers(self.callers)
        chosen, ends = storages.last_touches()
        makers = np.append(self.first[integers(self.flow.values.maker)[chosen]], callers)
        users = self.last[np.append(ends.values, integers(self.flow.done)[self.position[callers]])]
        offsets = np.append(ends.offsets, ends.offsets[-1] + 1 + identity(len(callers)))
        sizes = np.append(integers(storages.size)[chosen], np.zeros_like(callers))
        return chosen.tolist(), Buffers(sizes, makers, Lists(offsets, users))


def _leaning(instruction: Instruction) -> int:
    text = instruction.attribute_text
    if 'force_earliest_schedule":false' not in text and "force_earliest_schedule" in text:
        return EARLY if instruction.backend_config.get("force_earliest_schedule") is True else 0
    return _LEANINGS.get(_scheduler_hint(instruction), 0) if "scheduler_hint" in text else 0


def _scheduler_hint(instruction: Instruction) -> str:
    is_hinted = "scheduler_hint" in instruction.attribute_text
    return instruction.frontend_attributes.get("scheduler_hint", "") if is_hinted else ""
