"""From XLA's values to the plain arrays that `model/allocation.py` takes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import count

import numpy as np

from autoreorder.allocation.assignment import DONATED, RESULT, Form, Ragged, Values
from autoreorder.allocation.call_sites import CallSites, Site
from autoreorder.allocation.rules import Rules
from autoreorder.allocation.values import Dataflow, Value
from autoreorder.hlo import opcodes, workspaces
from autoreorder.hlo.module import Instruction, Module
from autoreorder.model.problem import NONE, Integers, integers, positions

POINTER_BYTES = 8
_POSITIONS = 1 << 32  # more than any computation has instructions


def value_bytes(module: Module, value: Value, agreed_workspaces: bool) -> int:
    if value.shape.is_tuple:
        return POINTER_BYTES * len(value.elements)
    return workspaces.agreed_bytes(module, value.maker, value.shape) if agreed_workspaces else value.shape.size_bytes


def as_arrays(flow: Dataflow, sites: CallSites, agreed_workspaces: bool, rules: Rules) -> Values:
    kept = [value for value in flow.values if not value.same_as]
    number = {value: at for at, value in enumerate(kept)}
    uses = [list(value.uses) for value in kept]
    for value in (each for each in flow.values if each.same_as):
        number[value] = number[value.original]
        uses[number[value]] += value.uses
    role, space = np.zeros((2, len(kept)), np.int64)
    np.maximum.at(role, [number[value] for value in flow.values], [value.role for value in flow.values])
    np.maximum.at(space, [number[value] for value in flow.values], [_space(value) for value in flow.values])
    return Values(
        *_forms(flow, sites, kept, agreed_workspaces),
        pair=integers([value.site.pairs.get(value.maker.name, NONE) for value in kept]),
        buffer=integers([number[value.buffer] for value in kept]),
        role=role,
        space=space,
        is_table=np.array([value.shape.is_tuple for value in kept], np.bool_),
        uses=ragged(uses),
        operands=ragged([[number[operand] for operand in value.operands] for value in kept]),
        victims=ragged([[number[victim] for victim, _ in value.victims] for value in kept]),
        is_direct=np.array([_is_direct(*victim) for value in kept for victim in value.victims], np.bool_),
        in_place=integers([number[each] for pair in flow.in_place for each in pair]).reshape(-1, 2),
        has_reducers=_has_reducers(sites.module),
        hosts=(RESULT,) * rules.fills_results + (DONATED,) * rules.fills_donated,
    )


def reusable_bytes(flow: Dataflow, entry: Site) -> int:
    """The most by which any order's live bytes can exceed XLA's allocation, so that a floor of one bounds the other.

    XLA may keep temporaries in results, write over an operand, and use what a call holds while it stands empty.
    """

    def idle(site: Site) -> int:
        found = [0]
        for name, callees in site.callees.items():
            caller = site.computation.by_name[name]
            held = flow.refilled.get(caller)
            if held is None:
                held = sum(each.shape.size_bytes for each in (caller, *site.computation.operands_of(caller)))
            found.append(held + max(map(idle, callees)))
        has_async_callers = any(name in site.dones or name in site.pairs for name in site.callees)
        return sum(found) if has_async_callers else max(found)

    overwritten: Counter[Instruction] = Counter()
    for value in flow.values:
        overwritten[value.maker] += value.shape.size_bytes if value.victims else 0
    results = sum(leaf.size_bytes for _, leaf in entry.computation.root.shape.leaves() if not leaf.on_host)
    return results + idle(entry) + max(overwritten.values())


def _is_direct(victim: Value, is_adjacent: bool) -> bool:
    """A done is a view of what its start made, unless the two become one synchronous collective."""
    return is_adjacent and (victim.maker.name in victim.site.pairs or not opcodes.is_start(victim.maker))


def _forms(flow: Dataflow, sites: CallSites, kept: list[Value], agreed_workspaces: bool) -> tuple[Form, Form]:
    ranks = _computation_ranks(flow, sites.sites[0])
    rows = []
    for value in kept:
        site, maker = value.site, value.maker
        size = value_bytes(sites.module, value, agreed_workspaces)
        position, own = flow.graph(site.computation).position, ranks[site, ""]
        rank = ranks[site, maker.name] if value.is_wrapped else own
        row = size, value.birth, int(value.is_wrapped), rank, position[maker.name]
        if maker.name in site.pairs:
            done = site.dones.get(maker.name, maker).name
            rows.append((*row, 0 if value.is_async_only else size, site.last[done], 0, own, position[done]))
        else:
            rows.append(row * 2)
    sizes, births, leads, owners, places = np.array(rows, np.int64).reshape(-1, 2, 5).transpose(2, 1, 0)
    number = positions(np.argsort(owners * _POSITIONS + places, axis=None, kind="stable")).reshape(2, -1)
    columns = sizes, births, leads, places - owners * _POSITIONS, number
    return Form(*(column[0] for column in columns)), Form(*(column[1] for column in columns))


def _computation_ranks(flow: Dataflow, entry: Site) -> dict[tuple[Site, str], int]:
    """Callees before their callers. A site stands under "", and what an async start wraps under that start."""
    ranks: dict[tuple[Site, str], int] = {}
    numbers = count()

    def visit(site: Site) -> None:
        names = flow.graph(site.computation).position
        for name in names:
            for callee in site.callees.get(name, ()):
                visit(callee)
            ranks[site, name] = next(numbers)
        # What XLA or a rewrite has wrapped since the collectives stands right before its caller, after the loops.
        ranks.update({(site, name): next(numbers) for name in (*names, "") if name not in site.pairs})

    visit(entry)
    return ranks


def _space(value: Value) -> int:
    return 0 if value.shape.is_tuple else value.space or _layout_space(value.shape.text)


@lru_cache(maxsize=1 << 12)
def _layout_space(shape_text: str) -> int:
    stated = re.search(r"S\((\d{1,9})\)", shape_text)
    return int(stated[1]) if stated else 0


def _has_reducers(module: Module) -> bool:
    callers = (caller.opcode for computation in module.computations.values() for caller in computation.callers)
    return any(opcode.split("-")[0] not in {*opcodes.CONTROL_FLOW, "async", "fusion"} for opcode in callers)


def ragged(rows: Sequence[Sequence[int]]) -> Ragged:
    offsets: Integers = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return Ragged(offsets, integers([each for row in rows for each in row]))
