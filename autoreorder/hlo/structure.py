"""Identifies instructions by what they compute, because names change from one compile to the next.

An identity is the same before and after XLA's last passes, which wrap lone instructions in fusions, drop barriers and
turn async pairs into synchronous collectives. It ignores what autotuning picks: algorithms and workspace sizes.
Plans store these identities, so any change here calls for a new plan version.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Shape
from autoreorder.hlo.workspaces import useful_arrays


@dataclass(frozen=True, eq=False)
class Structure:
    """Of one sequence. Views have no identity, and a done goes by its start's."""

    computation: Computation
    sources: dict[str, str]  # by instruction: a digest of it and of all that it depends on
    readers: dict[str, list[tuple[int, str]]]  # by instruction: (operand number, reader); the root's reader is ""

    @cached_property
    def key(self) -> str:
        """Of the set, so that the copies that rematerialization adds do not count."""
        return digest(*sorted(set(self.sources.values())))

    @cached_property
    def uses(self) -> dict[str, str]:
        """By instruction: a digest of all that depends on it. It tells apart those that compute the same."""
        found = {"": ""}
        for name in reversed(self.sources):
            readers = sorted(f"{number} {found[reader]}" for number, reader in self.readers.get(name, ()))
            found[name] = digest(self.sources[name], *readers)
        return found


def structures(module: Module) -> list[Structure]:
    """One for each sequence, callees first."""
    found: dict[str, Structure] = {}
    for computation in opcodes.sequences(module):
        found[computation.name] = _Tracer(module, found).trace(computation)
    return list(found.values())


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def numbered(identities: Iterable[str], mark: str = ".") -> Iterator[str]:
    """Tells exact twins apart by their order in the text. The first has no number."""
    seen = Counter[str]()
    for each in identities:
        yield f"{each}{mark}{seen[each]}" if seen[each] else each
        seen[each] += 1


@dataclass(frozen=True, slots=True)
class _Value:
    identity: str
    maker: str = ""
    elements: tuple[_Value, ...] = ()  # of a `tuple` instruction


class _Tracer:
    def __init__(self, module: Module, callees: dict[str, Structure]) -> None:
        self.module, self.callees = module, callees
        self.sources: dict[str, str] = {}
        self.readers: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def trace(self, computation: Computation) -> Structure:
        paired = set(opcodes.dones_by_start(computation).values())
        values: dict[str, _Value] = {}
        for each in computation.instructions:
            operands = [values[name] for name in each.operands]
            is_forwarded = each in paired or each.opcode in opcodes.FORWARDERS or opcodes.is_update(each)
            values[each.name] = operands[0] if is_forwarded else self.value(each, operands)
        self.note_reader("", [values[computation.root_name]])
        return Structure(computation, self.sources, self.readers)

    def value(self, instruction: Instruction, operands: list[_Value]) -> _Value:
        identities = [operand.identity for operand in operands]
        if instruction.opcode == "tuple":
            return _Value(digest("tuple", identities), elements=tuple(operands))
        if instruction.opcode == "get-tuple-element":
            whole, index = operands[0], instruction.number
            return (
                whole.elements[index] if index < len(whole.elements) else _Value(digest(identities, index), whole.maker)
            )
        if instruction.opcode in ("parameter", "constant"):  # text may elide a constant's value
            number = instruction.number if instruction.opcode == "parameter" else None
            return _Value(digest(number, _arrays(instruction.shape)))
        self.sources[instruction.name] = digest(self.label(instruction), identities)
        self.note_reader(instruction.name, operands)
        return _Value(self.sources[instruction.name], instruction.name)

    def note_reader(self, reader: str, operands: list[_Value]) -> None:
        spread = (part for operand in operands for part in operand.elements or (operand,))
        for number, part in enumerate(spread):
            self.readers[part.maker].append((number, reader))

    def label(self, instruction: Instruction) -> tuple[object, ...]:
        work = opcodes.wrapped(self.module, instruction)
        arrays = _arrays(opcodes.result_shape(instruction))
        callees = [self.callees[each.name].key for each in opcodes.sequences_run_by(self.module, instruction)]
        return sorted(self.operations(work)), arrays, callees

    def operations(self, work: Instruction) -> set[str]:
        """A fusion of one operation is the same as that operation."""
        kind = work.opcode.removesuffix("-start")
        if kind == "fusion" and work.called:
            inside = self.module.callees(work)[0].instructions
            return {each.attribute("custom_call_target") or each.opcode for each in inside} - opcodes.VIEWS
        return {work.attribute("custom_call_target") or kind}


def _arrays(shape: Shape) -> list[tuple[str, tuple[int, ...]]]:
    return [(array.element_type, array.dimensions) for array in useful_arrays(shape)]
