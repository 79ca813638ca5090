"""One sequence as nodes and edges, before its scheduling groups are applied."""

from __future__ import annotations

from dataclasses import dataclass, field

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.streams import NETWORK_STREAM, is_network
from autoreorder.lowering.edges import Dependencies, Reason
from autoreorder.lowering.lanes import with_lanes
from autoreorder.lowering.storage import Storage
from autoreorder.lowering.traits import Traits
from autoreorder.model.problem import DONE, EARLY, KERNEL, LATE, NONE, START, VIEW, Buffer, Node
from autoreorder.rewrites.async_pairs import is_stream_call
from autoreorder.target import Target

_HINTS = {"SCHEDULE_EARLIEST": EARLY, "SCHEDULE_LATEST": LATE}
# XLA schedules from the end backwards, so these names read backwards.
_LEANINGS = {"force_delay": EARLY, "force_early": LATE, "force_delay_async": EARLY}


@dataclass(eq=False)
class Graph:
    """Nodes are numbered in the input's order. A collective that may be split is two nodes, `first` and `last`."""

    module: Module
    computation: Computation
    dependencies: Dependencies
    nodes: list[Node] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)  # by node
    first: dict[str, int] = field(default_factory=dict)
    last: dict[str, int] = field(default_factory=dict)
    reasons: dict[tuple[int, int], Reason] = field(default_factory=dict)  # of the edges that are no operands
    optional: set[tuple[int, int]] = field(default_factory=set)  # those of them that `check` does not demand
    streams: list[str] = field(default_factory=lambda: [NETWORK_STREAM])
    buffers: list[Buffer] = field(default_factory=list)
    storages: list[Storage | None] = field(default_factory=list)  # by buffer; None for a callee's temporaries
    callee_buffers: dict[int, int] = field(default_factory=dict)  # by the node that calls


def build_graph(module: Module, dependencies: Dependencies) -> Graph:
    computation = dependencies.computation
    graph = Graph(module, computation, dependencies)
    dones = opcodes.dones_by_start(computation)
    starts = {done.name: name for name, done in dones.items()}
    for instruction in computation.instructions:
        graph.first[instruction.name] = at = len(graph.nodes)
        if instruction.opcode in opcodes.VIEWS:
            added = [Node(VIEW, is_work=instruction.opcode == "tuple")]
        elif instruction.name in starts:
            added = [_done(graph, graph.first[starts[instruction.name]], at, instruction)]
        else:
            added = _launch(graph, instruction, dependencies.traits, dependencies.target)
        graph.nodes += added
        graph.instructions += [instruction] * len(added)
        graph.last[instruction.name] = len(graph.nodes) - 1
    graph.nodes = with_lanes(graph.nodes, graph.instructions, dependencies.traits)
    _add_edges(graph)
    _drop_hints_with_no_anchor(graph)
    _add_buffers(graph)
    return graph


def _done(graph: Graph, start: int, done: int, instruction: Instruction) -> Node:
    graph.nodes[start] = graph.nodes[start]._replace(partner=done)
    pushed = graph.instructions[start].frontend_attributes.get("scheduler_hint") == "force_delay_async"
    leaning = LATE if pushed else _leaning(instruction)
    return Node(DONE, partner=start, is_work=graph.nodes[start].is_work, leaning=leaning)


def _launch(graph: Graph, instruction: Instruction, traits: Traits, target: Target) -> list[Node]:
    stream = traits.stream(instruction)
    communicates = is_network(stream) or traits.communicates(instruction)
    hint = _HINTS.get(instruction.attribute("schedule"), 0) if instruction.opcode == "custom-call" else 0
    if stream is None and not communicates:
        return [Node(KERNEL, hint=hint, leaning=_leaning(instruction))]
    is_work = not is_network(stream)  # XLA makes no kernel synchronous, whatever it sends
    stream = stream or NETWORK_STREAM  # a loop or a kernel that communicates holds the network, and runs alone
    if stream not in graph.streams:
        graph.streams.append(stream)
    is_start = opcodes.is_start(instruction)
    is_sync = not is_start or opcodes.is_marked_sync(instruction)
    may_split = instruction.opcode in opcodes.COLLECTIVES or is_stream_call(instruction)
    may_overlap = not target.keeps_forms and (is_start or may_split)
    blocks = opcodes.kind(graph.module, instruction) in target.force_sync or (is_sync and not may_overlap)
    start = Node(
        START,
        stream=graph.streams.index(stream),
        blocks=blocks,
        was_sync=is_sync,
        communicates=communicates,
        stays_async=instruction.opcode in opcodes.POINT_TO_POINT,
        is_work=is_work,
        hint=hint,
        leaning=_leaning(instruction),
    )
    if is_start or blocks:
        return [start]
    at = len(graph.nodes)
    return [start._replace(partner=at + 1), Node(DONE, partner=at, is_work=is_work)]


def _leaning(instruction: Instruction) -> int:
    text = instruction.attribute_text
    if "force_earliest_schedule" in text and 'force_earliest_schedule":false' not in text:
        return EARLY if instruction.backend_config.get("force_earliest_schedule") is True else 0
    if "scheduler_hint" not in text:
        return 0
    return _LEANINGS.get(instruction.frontend_attributes.get("scheduler_hint", ""), 0)


def _add_edges(graph: Graph) -> None:
    first, last = graph.first, graph.last
    before = [
        {last[name] for name in instruction.operands} if first[instruction.name] == node else set()
        for node, instruction in enumerate(graph.instructions)
    ]
    for done, node in enumerate(graph.nodes):
        if node.role == DONE:
            before[done].add(node.partner)
    for earlier, later, reason, from_start, is_optional in graph.dependencies.edges():
        source, target = (first if from_start else last)[earlier.name], first[later.name]
        if reason is Reason.ROUNDING:  # one that is split reads until its done
            target = last[later.name]
        if source not in before[target]:
            before[target].add(source)
            graph.reasons[source, target] = reason
            graph.optional.add((source, target))
        if not is_optional:
            graph.optional.discard((source, target))
    graph.nodes = [node._replace(predecessors=tuple(sorted(p))) for node, p in zip(graph.nodes, before, strict=True)]


def _drop_hints_with_no_anchor(graph: Graph) -> None:
    """XLA moves a hinted call towards a neighbour, so one that has none on that side stays where it is."""
    hinted = [at for at, node in enumerate(graph.nodes) if node.hint]
    needed = {name for each in graph.instructions if hinted for name in (*each.operands, *each.control_predecessors)}
    for at in hinted:
        node, call = graph.nodes[at], graph.instructions[at]
        if not (call.operands or call.control_predecessors if node.hint == EARLY else call.name in needed):
            graph.nodes[at] = node._replace(hint=0)


def _add_buffers(graph: Graph) -> None:
    for storage in graph.dependencies.storages.all:
        if storage.is_temporary and storage.size:
            users = tuple({graph.last[touch.last.name]: None for touch in storage.touches})
            graph.buffers.append(Buffer(storage.size, graph.first[storage.maker.name], users))
            graph.storages.append(storage)
    for caller, instruction in enumerate(graph.instructions):
        if graph.first[instruction.name] == caller and opcodes.sequences_run_by(graph.module, instruction):
            done = graph.nodes[caller].partner
            graph.callee_buffers[caller] = len(graph.buffers)
            graph.buffers.append(Buffer(0, caller, (caller if done == NONE else done,)))
            graph.storages.append(None)
