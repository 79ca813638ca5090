"""How often loops turn, and so how often each computation runs in one step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.scalars import scalars_of

_MOST_RUNS = 1 << 100  # keeps the counts of absurdly nested loops within a float's range
_LOOPS_SHOWN = 8


def trip_count(module: Module, computation: Computation, caller: Instruction) -> int | None:
    """How often one run of `caller` runs its body: 1 unless it is a loop, and None if nothing tells.

    The user's count comes first, then XLA's, then what the loop's counter shows. This is for times only: a rewrite
    that depends on a count for its values must take XLA's own, from `opcodes.trip_count`.
    """
    loop = opcodes.wrapped(module, caller)
    if loop.opcode != "while":
        return 1
    known = opcodes.trip_count(module, loop)
    given = [module.trip_counts[name] for name in _names(module, caller) if name in module.trip_counts]
    if given:
        return given[0]
    return scalars_of(module).trips.get((computation.name, loop.name)) if known is None else known


def assumed_trips(module: Module, computation: Computation, caller: Instruction) -> int:
    """`trip_count`, with one iteration where nothing tells."""
    trips = trip_count(module, computation, caller)
    return 1 if trips is None else trips


def blocks_host(module: Module, caller: Instruction) -> bool:
    """Whether the host must read a predicate back from the GPU before it can enqueue more work.

    That holds for a conditional, and for a loop whose count XLA does not know, whatever we know of it.
    """
    work = opcodes.wrapped(module, caller)
    return work.opcode == "conditional" or (work.opcode == "while" and opcodes.trip_count(module, work) is None)


def callee_runs(module: Module, computation: Computation, caller: Instruction) -> list[tuple[Computation, int]]:
    """Each sequence that `caller` names, and how often one run of `caller` runs it. Every branch counts as taken.

    XLA never runs the condition of a loop whose count it knows. Any other runs once more than the body.
    """
    callees = opcodes.sequences_run_by(module, caller)
    if opcodes.kind(module, caller) != "while":
        return [(callee, 1) for callee in callees]
    trips = assumed_trips(module, computation, caller)
    condition, body = callees
    return [(condition, trips + 1 if blocks_host(module, caller) else 0), (body, trips)]


def run_counts(module: Module, is_taken: Callable[[Instruction, Computation], bool] | None = None) -> dict[str, int]:
    """How often each sequence runs in one step, by name. `is_taken(caller, callee)` may leave some calls out."""
    counts: dict[str, int] = defaultdict(int, {module.entry_name: 1})
    for computation, caller in _callers(module):
        for callee, runs in callee_runs(module, computation, caller):
            taken = runs if is_taken is None or is_taken(caller, callee) else 0
            counts[callee.name] = min(counts[callee.name] + counts[computation.name] * taken, _MOST_RUNS)
    return dict(counts)


def with_trip_counts(module: Module, counts: Mapping[str, int], *, must_match: bool = True) -> Module:
    """The module with the user's counts, by the name of each loop or of its body. They are never written out.

    Without `must_match`, names that the module lacks are ignored: a job's options apply to all of its modules.
    """
    if not counts:
        return module
    loops = [caller for _, caller in _callers(module) if opcodes.kind(module, caller) == "while"]
    names = {name for loop in loops for name in _names(module, loop)}
    given = {name.removeprefix("%"): count for name, count in counts.items()}
    if must_match and (missing := [name for name in given if name not in names]):
        listed = ", ".join(loop.name for loop in loops[:_LOOPS_SHOWN]) + (", ..." if len(loops) > _LOOPS_SHOWN else "")
        has = f"its loops are {listed}" if loops else "it has no loops"
        raise InputError(f"{module.source}: a trip count is given for {missing[0]}, which is not a loop; {has}")
    return replace(module, trip_counts={**module.trip_counts, **given})


def _names(module: Module, caller: Instruction) -> list[str]:
    loop = opcodes.wrapped(module, caller)
    return [caller.name, *caller.aliases, loop.name, loop.called[1]]


def _callers(module: Module) -> Iterator[tuple[Computation, Instruction]]:
    """Those that run sequences, the entry's first."""
    for computation in reversed(opcodes.sequences(module)):
        yield from ((computation, each) for each in computation.callers if opcodes.sequences_run_by(module, each))
