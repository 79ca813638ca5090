"""Decides who belongs to each scheduling group, as XLA's `legalize_scheduling_annotations.cc` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.hlo.scheduling_groups import group_id, is_triton_gemm
from autoreorder.lowering.graph import Graph
from autoreorder.model.problem import DONE, NONE, START, VIEW
from autoreorder.rewrites.async_pairs import is_stream_call

Groups = dict[int, list[int]]  # the nodes of each id, in the input's order


def ids_with_async_work(module: Module) -> set[int | None]:
    """A group that has none, in any computation, is dissolved."""
    return {
        group_id(module, each)
        for computation in opcodes.sequences(module)
        for each in computation.instructions
        if opcodes.is_start(each) or opcodes.is_done(each) or each.opcode in opcodes.COLLECTIVES or is_stream_call(each)
    }


def legalize(graph: Graph, active_ids: Callable[[], set[int | None]], warnings: list[str]) -> Groups:
    launches = np.flatnonzero(graph.problem.table["role"] != VIEW).tolist()
    ids = {node: found for node in launches if (found := group_id(graph.module, graph.instructions[node])) is not None}
    if not ids:
        return {}
    _check_dones(graph, ids)
    annotated: Groups = {}
    for node, found in ids.items():
        annotated.setdefault(found, []).append(node)
    legalizer = _Legalizer(graph, ids)
    groups: Groups = {}
    for found, nodes in annotated.items():
        if legalizer.is_one_block(nodes):  # the input has it so, and it stays so: nothing is stripped
            members = nodes
        else:
            members = [node for node in nodes if found in active_ids() and _keeps_id(graph, node)]
        if legalizer.is_lone_collective(members):
            lone = graph.instructions[members[0]]
            warnings.append(
                f"{graph.module.place(lone)}: {lone.name} is alone in scheduling group {found}, so it is free to "
                "overlap; XLA strips the id from cuBLASLt calls and loop fusions"
            )
        elif len(members) > 1:
            groups[found] = members
    taken = {node for members in groups.values() for node in members}
    groups = {found: legalizer.without_gaps(found, members, taken) for found, members in groups.items()}
    legalizer.check_cycles(groups)
    return groups


def _keeps_id(graph: Graph, node: int) -> bool:
    """Before fusion, a dot or a convolution stands for the library call that it will become."""
    instruction = graph.instructions[
        graph.problem.nodes[node].partner if graph.problem.nodes[node].role == DONE else node
    ]
    if opcodes.is_start(instruction) or opcodes.is_done(instruction):
        return opcodes.kind(graph.module, instruction) != "copy"
    if instruction.opcode == "custom-call":
        return instruction.attribute("custom_call_target") == "__cublas$gemm"
    is_product = instruction.opcode in ("dot", "convolution")
    may_become_pair = instruction.opcode in opcodes.COLLECTIVES or is_stream_call(instruction)
    return is_product or may_become_pair or is_triton_gemm(instruction)


def _check_dones(graph: Graph, ids: dict[int, int]) -> None:
    for node, found in ids.items():
        start = graph.problem.nodes[node].partner
        if graph.problem.nodes[node].role == DONE and ids.get(start) != found:
            where = f"group {ids[start]}" if start in ids else "no group"
            cause = f"it is in scheduling group {found}, but its start {graph.instructions[start].name} is in {where}"
            raise graph.module.error(graph.instructions[node], cause)


class _Legalizer:
    def __init__(self, graph: Graph, ids: dict[int, int]) -> None:
        self.graph, self.ids = graph, ids
        self.successors = graph.problem.successors

    def is_one_block(self, nodes: list[int]) -> bool:
        return int((self.graph.problem.table["role"][nodes[0] : nodes[-1] + 1] != VIEW).sum()) == len(nodes)

    def is_lone_collective(self, members: list[int]) -> bool:
        if (
            not members
            or opcodes.kind(self.graph.module, self.graph.instructions[members[0]]) not in opcodes.COLLECTIVES
        ):
            return False
        start = self.graph.problem.nodes[members[0]]
        return start.role == START and members[1:] in ([], [start.partner])

    def without_gaps(self, group: int, members: list[int], taken: set[int]) -> list[int]:
        """What lies on a path between two members joins them if it can, and is an error if it cannot."""
        inside, nodes = set(members), self.graph.problem.nodes
        came_from: dict[int, int] = {}
        for node in range(members[0], members[-1]):
            if node not in inside:
                source = next((p for p in nodes[node].predecessors if p in inside or p in came_from), NONE)
                came_from |= {node: source} if source != NONE else {}
        leads_to: dict[int, int] = {}
        for node in reversed(came_from):
            target = next((s for s in self.successors[node] if s in inside or s in leads_to), NONE)
            leads_to |= {node: target} if target != NONE else {}
        between = [node for node in reversed(leads_to) if nodes[node].role != VIEW]
        for node in between:
            if node in taken or not (self.ids.get(node) == group or self.is_chain_link(node)):
                path = [*reversed(_follow(node, came_from)), *_follow(node, leads_to)[1:]]
                cause = f"scheduling group {group} has a gap: the path {self.spelled(path)} leaves it and comes back"
                raise self.graph.module.error(self.graph.instructions[node], cause)
        between += self.graph.last[self.graph.position[between]].tolist()  # both halves of a split
        taken.update(between)
        return sorted(inside.union(between))

    def is_chain_link(self, node: int) -> bool:
        users = [s for s in self.successors[node] if (node, s) not in self.graph.reasons]
        return len(self.graph.instructions[node].operands) == 1 and len(users) == 1

    def check_cycles(self, groups: Groups) -> None:
        """Each group is contracted to its first member."""
        unit = {node: members[0] for members in groups.values() for node in members}
        real: list[set[int]] = []  # by node: its predecessors, seen through views
        needs: dict[int, dict[int, tuple[int, int]]] = {}
        for later, node in enumerate(self.graph.problem.nodes):
            real.append(
                {r for p in node.predecessors for r in (real[p] if self.graph.problem.nodes[p].role == VIEW else (p,))}
            )
            for earlier in sorted(real[later]) if node.role != VIEW else ():
                if unit.get(earlier, earlier) != unit.get(later, later):
                    needs.setdefault(unit.get(later, later), {})[unit.get(earlier, earlier)] = (earlier, later)
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            cycle = error.args[1]
            path = [node for earlier, later in pairwise(cycle) for node in needs[later][earlier]]
            ids = " and ".join(str(found) for found, members in groups.items() if members[0] in cycle)
            cause = f"scheduling groups {ids} form a cycle, each waiting for the other: {self.spelled(path)}"
            raise self.graph.module.error(self.graph.instructions[path[0]], cause) from None

    def spelled(self, path: Iterable[int]) -> str:
        return " -> ".join(dict.fromkeys(self.graph.instructions[node].name for node in path))


def _follow(node: int, links: dict[int, int]) -> list[int]:
    path = [node]
    while path[-1] in links:
        path.append(links[path[-1]])
    return path
