"""Puts the work of a computation on the machine: what each node takes, what it slows, and how calls add up."""

from __future__ import annotations

from collections.abc import Iterator

from autoreorder.durations.table import Durations
from autoreorder.hlo import loops, opcodes
from autoreorder.hlo.module import Instruction
from autoreorder.lowering.graph import Graph
from autoreorder.model.machine import Machine
from autoreorder.model.problem import FREE, KERNEL, START, Call, Integers, Node, Slowdown
from autoreorder.target import Target


def machine_of(target: Target, durations: Durations) -> Machine:
    if target.overlap is not None:
        return Machine(slowdown=Slowdown(*target.overlap))
    cluster, is_measured = target.cluster, durations.holds_contention
    gap_us = cluster.kernel_gap_us if durations.kernel_gap_us is None else durations.kernel_gap_us
    return Machine(
        kernel_gap=round(gap_us * 1000),
        rank_wait=0 if is_measured else round(cluster.rank_wait_us * 1000),
        host_sync=round(cluster.host_sync_us * 1000),
        skips_conditions=True,
        slowdown=FREE if is_measured else None,
    )


def timed_nodes(graph: Graph, durations: Durations, machine: Machine) -> list[Node]:
    return [
        _timed(graph, durations, machine, node, instruction) if node.role in (KERNEL, START) else node
        for node, instruction in zip(graph.nodes, graph.instructions, strict=True)
    ]


def _timed(graph: Graph, durations: Durations, machine: Machine, node: Node, instruction: Instruction) -> Node:
    is_call = bool(opcodes.sequences_run_by(graph.module, instruction))
    duration = durations.duration_ns(graph.computation, instruction)
    if is_call:
        duration = _measured(graph, durations, instruction) or 0
    elif duration and node.role == KERNEL:
        duration += machine.kernel_gap
    if not node.communicates or node.is_work:  # also a loop or a kernel with a collective inside
        return node._replace(duration=duration)
    transfer = durations.transfer(graph.computation, instruction)
    slowdown = machine.slowdown or Slowdown(*transfer.overlap if transfer else ())
    return node._replace(
        duration=duration + machine.rank_wait if duration and transfer else duration,
        slowdown=slowdown,
        blocks=node.blocks or not (slowdown.pays or node.stays_async),
    )


def _measured(graph: Graph, durations: Durations, caller: Instruction) -> int | None:
    """A caller is priced by its contents, unless it runs on a side stream and a profile or the user has timed it."""
    if not graph.dependencies.traits.stream(caller):
        return None
    if opcodes.LATENCY_ATTRIBUTE in caller.frontend_attributes:
        return durations.duration_ns(graph.computation, caller)
    return durations.profiled_ns(graph.computation, caller)


def timed_calls(
    graph: Graph, numbers: Integers, index: dict[str, int], durations: Durations, machine: Machine
) -> Iterator[Call]:
    """`numbers` has each graph node's number in the problem, and `index` each callee's in the step."""
    module = graph.module
    for node, buffer in graph.callee_buffers.items():
        caller = graph.instructions[node]
        callees, runs = zip(*loops.callee_runs(module, graph.computation, caller), strict=True)
        yield Call(
            int(numbers[node]),
            buffer,
            tuple(index[callee.name] for callee in callees),
            runs if machine.skips_conditions else (runs[-1],) * len(runs),
            overhead=machine.host_sync * runs[0] if loops.blocks_host(module, caller) else 0,
            is_choice=opcodes.kind(module, caller) == "conditional",
            is_measured=_measured(graph, durations, caller) is not None,
        )
