"""A step that admits every order that `check` accepts, and is no slower under any. Reported bounds are for this."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from autoreorder.model.problem import NETWORK, NONE, START, Node, Nodes, Problem
from autoreorder.model.step import Step


def relaxed(step: Step) -> Step:
    return tuple(map(_relaxed, step))


def _relaxed(problem: Problem) -> Problem:
    nodes = problem.nodes
    needed = {
        i: tuple(each for each in nodes.predecessors[i] if each not in extra) for i, extra in nodes.optional.items()
    }
    freed = replace(problem, nodes=Nodes(nodes.table, nodes.predecessors.with_lists(needed), {})) if needed else problem
    freed = freed.with_fields(nodes.table["is_excused"], exempt=True, lane=NONE, clashes=0, is_excused=False)
    return freed.with_nodes(_on_any_stream(freed))


def _on_any_stream(problem: Problem) -> dict[int, Node]:
    """Where XLA deals streams out, only the collectives of one lane are sure not to run at once."""
    dealt = {i: problem.nodes[i] for i in problem.table["is_dealt"].nonzero()[0].tolist()}
    if not dealt:
        return {}
    queues = {i: (node.lane, NONE if node.clashes_with(node) else i) for i, node in dealt.items()}
    work: Counter[tuple[int, int]] = Counter()
    for i, queue in queues.items():
        work[queue] += dealt[i].duration
    others = [node for node in problem.nodes if node.role == START and not node.is_dealt]
    unused = max((node.stream for node in others), default=NETWORK) + 1
    streams = {queue: unused + number for number, queue in enumerate(work)}
    if all(node.stream != NETWORK or node.blocks for node in others):
        streams[work.most_common(1)[0][0]] = NETWORK  # the stream on which bounds know what overlap costs
    return {i: node._replace(stream=streams[queues[i]], is_dealt=False) for i, node in dealt.items()}
