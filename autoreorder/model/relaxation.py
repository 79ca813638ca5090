"""A step that admits every order that `check` accepts, and is no slower under any. Reported bounds are for this."""

from __future__ import annotations

from collections import Counter

from autoreorder.model.problem import NETWORK, NONE, START, Node, Problem
from autoreorder.model.step import Step


def relaxed(step: Step) -> Step:
    return tuple(map(_relaxed, step))


def _relaxed(problem: Problem) -> Problem:
    freed = problem.with_nodes({i: _freed(n) for i, n in enumerate(problem.nodes) if n.optional or n.is_excused})
    return freed.with_nodes(_on_any_stream(freed))


def _freed(node: Node) -> Node:
    needed = tuple(each for each in node.predecessors if each not in node.optional)
    node = node._replace(predecessors=needed, optional=())
    return node._replace(exempt=True, lane=NONE, clashes=0, is_excused=False) if node.is_excused else node


def _on_any_stream(problem: Problem) -> dict[int, Node]:
    """Where XLA deals streams out, only the collectives of one lane are sure not to run at once."""
    dealt = {i: node for i, node in enumerate(problem.nodes) if node.is_dealt}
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
