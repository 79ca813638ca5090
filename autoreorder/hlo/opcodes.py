"""What an instruction is, whichever of XLA's spellings it has."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from weakref import WeakKeyDictionary

from autoreorder.hlo.limits import MAX_TRIP_COUNT
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index, Shape

POINT_TO_POINT = frozenset({"send", "recv"})
COLLECTIVES = frozenset({
    "all-gather", "all-reduce", "all-to-all", "collective-broadcast", "collective-permute", "ragged-all-to-all",
    "reduce-scatter",
})  # fmt: skip
COMMUNICATING = COLLECTIVES | POINT_TO_POINT
CONTROL_FLOW = frozenset({"call", "conditional", "while"})
CALLERS = CONTROL_FLOW | {"async-start", "call-start", "fusion-start"}  # each has computations of its own
VIEWS = frozenset({"bitcast", "constant", "get-tuple-element", "parameter", "tuple"})
FORWARDERS = frozenset({"add-dependency", "async-update", "bitcast", "domain", "opt-barrier"})  # yield operand 0
LAUNCH_NOTHING = VIEWS | FORWARDERS | {"after-all"}

STREAM_ATTRIBUTE = "_xla_stream_annotation"
GROUP_ATTRIBUTE = "_scheduling_group_id"
GROUP_LAUNCH_ATTRIBUTE = "_collectives_group"
LATENCY_ATTRIBUTE = "latency_metadata"
IS_SYNC = re.compile(r'(is_sync\\?"\s*:\s*)true')
_UPDATES = frozenset({"async-update", "call-update", "custom-call-update", "fusion-update"})
_NO_LAUNCH = LAUNCH_NOTHING | _UPDATES
_SEQUENCES = WeakKeyDictionary[Module, list[Computation]]()  # every pass asks, and a module has thousands of others


def is_start(instruction: Instruction) -> bool:
    return instruction.opcode.endswith("-start") or instruction.opcode in POINT_TO_POINT


def is_done(instruction: Instruction) -> bool:
    return instruction.opcode.endswith("-done")


def is_update(instruction: Instruction) -> bool:
    """Whether it stands between an async start and its done."""
    return instruction.opcode in _UPDATES


def launches_nothing(instruction: Instruction) -> bool:
    """An async pair's work belongs to its start."""
    return instruction.opcode in _NO_LAUNCH or instruction.opcode.endswith("-done")


def is_marked_sync(start: Instruction) -> bool:
    return "is_sync" in start.attribute_text and IS_SYNC.search(start.attributes.get("backend_config", "")) is not None


def wrapped(module: Module, instruction: Instruction) -> Instruction:
    """The instruction that carries the work's attributes: the root inside an `async-start`, else itself."""
    return module.computations[instruction.called[0]].root if instruction.opcode == "async-start" else instruction


def kind(module: Module, instruction: Instruction) -> str:
    """The opcode of the work: `all-gather` for a bare one, an `all-gather-start` and an `async-start` around one."""
    return wrapped(module, instruction).opcode.removesuffix("-start")


def result_index(instruction: Instruction) -> Index:
    """Where in a start's shape its result is. Empty for other instructions."""
    if not is_start(instruction):
        return ()
    if instruction.opcode == "all-reduce-start":  # the dedicated opcode has the result's own shape; sugar nests
        elements = instruction.shape.elements
        return (1,) if elements and elements[0].is_tuple else ()
    return (0,) if instruction.opcode in ("copy-start", "recv") else (1,)


def result_shape(instruction: Instruction) -> Shape:
    return instruction.shape.at(result_index(instruction))


def sequences_run_by(module: Module, instruction: Instruction) -> list[Computation]:
    """The computations that it runs instruction by instruction, on whichever stream."""
    if not instruction.called or instruction.opcode == "fusion":
        return []
    work = wrapped(module, instruction)
    return module.callees(work) if work.opcode.removesuffix("-start") in CONTROL_FLOW else []


def sequences(module: Module) -> list[Computation]:
    """Every computation whose order matters, callees first and the entry last."""
    if module not in _SEQUENCES:
        reached = {module.entry_name}
        for name in reversed(module.computations):
            for caller in module.computations[name].callers_but_fusions if name in reached else ():
                reached.update(callee.name for callee in sequences_run_by(module, caller))
        _SEQUENCES[module] = [each for name, each in module.computations.items() if name in reached]
    return list(_SEQUENCES[module])


def caller_order(module: Module) -> Callable[[Instruction], tuple[float, float]]:
    """A key for the order in which XLA stores the loops, calls and async starts of a computation, not their schedule.

    It is that of their ids in a proto. Text lists their callees in that order, and we write new ones so.
    """
    ids = module.origin.caller_ids if module.origin else {}
    rank = {name: number for number, name in enumerate(module.computations)}

    def key(each: Instruction) -> tuple[float, float]:
        return (
            (ids.get(each.origin, math.inf), rank[each.called[-1]]) if each.opcode in CALLERS else (math.inf, math.inf)
        )

    return key


def dones_by_start(computation: Computation) -> dict[str, Instruction]:
    """Each start's done, where both are in this computation. A pipelined send or recv has none."""
    found = {}
    for done in computation.dones:
        start = computation.by_name[done.operands[0]]
        while is_update(start):
            start = computation.by_name[start.operands[0]]
        if is_start(start):
            found[start.name] = done
    return found


def trip_count(module: Module, loop: Instruction) -> int | None:
    known = loop.backend_config.get("known_trip_count")
    if known is None:
        return None
    count = str(known.get("n", 0)) if isinstance(known, dict) else ""  # proto JSON leaves a zero out
    if not re.fullmatch(r"[0-9]{1,18}", count) or int(count) > MAX_TRIP_COUNT:
        raise module.error(loop, f"known_trip_count must be a whole number from 0 to {MAX_TRIP_COUNT:,}, not {known}")
    return int(count)
