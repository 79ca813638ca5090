"""The order in which a module issues its collectives, as a digest that hosts can compare."""

from __future__ import annotations

from collections.abc import Iterable

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.streams import Streams
from autoreorder.hlo.structure import digest


def collective_order(before: Module, after: Module, collective_calls: Iterable[str] = ()) -> str:
    """Of each collective's kind, shape and groups, and of its rank in XLA's order, which tells twins apart.

    A part or a copy that a rewrite made has the rank of the collective that it came from.
    """
    ranks = {each.origin or each.name: rank for rank, each in enumerate(_collectives(before, collective_calls))}
    issued = _collectives(after, collective_calls)
    return digest([(ranks.get(each.origin or each.name), *_signature(after, each)) for each in issued])


def _collectives(module: Module, collective_calls: Iterable[str]) -> list[Instruction]:
    """Loops, calls and fusions count too, for the collectives inside them."""
    meets_peers = Streams(module, collective_calls=collective_calls).meets_peers
    listed = (each for computation in opcodes.sequences(module) for each in computation.instructions)
    return [each for each in listed if meets_peers(each) and not opcodes.launches_nothing(each)]


def _signature(module: Module, instruction: Instruction) -> tuple[object, ...]:
    """The first array stands for the shape: a last one may be a workspace, which autotuning sizes."""
    work = opcodes.wrapped(module, instruction)
    groups = work.attribute("replica_groups") or work.attribute("source_target_pairs")
    first = next((leaf.text for _, leaf in opcodes.result_shape(instruction).leaves()), "")
    return opcodes.kind(module, instruction), first, groups
