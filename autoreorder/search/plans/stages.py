"""A plan's rewrites. Names change from one compile to the next, so each stage goes by the structure before it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.structure import Structure, numbered, structures
from autoreorder.rewrites.barriers import without_barriers
from autoreorder.rewrites.candidates import PARTS, Edit
from autoreorder.rewrites.copies import Copy, Reader, why_not_applied
from autoreorder.rewrites.kinds import KINDS
from autoreorder.rewrites.stages import Stage
from autoreorder.target import Target

_DIGITS = 10
_Path = tuple[NonNegativeInt, ...]


@dataclass(frozen=True)
class PlannedCandidate:
    kind: str
    sequence: str
    instruction: str
    variant: str = ""
    parts: Annotated[int, Field(ge=1, le=PARTS)] = PARTS


@dataclass(frozen=True)
class PlannedCopy:
    kind: Literal["offload", "recompute"]
    sequence: str
    instruction: str
    readers: Annotated[tuple[tuple[_Path, str | NonNegativeInt], ...], Field(min_length=1)]


@dataclass(frozen=True)
class PlannedStage:
    candidates: tuple[PlannedCandidate, ...] = ()
    copies: tuple[PlannedCopy, ...] = ()


def planned_stages(module: Module, stages: Sequence[Stage], target: Target) -> Iterator[PlannedStage]:
    """`module` is the one that the search began with."""
    module = without_barriers(module)
    for stage in stages:
        names = _Identities(module)
        candidates = (
            PlannedCandidate(each.kind, *names.of(each.computation, each.instruction), each.variant, each.parts)
            for each in stage.candidates
        )
        yield PlannedStage(tuple(candidates), tuple(_planned_copy(each, names) for each in stage.copies))
        module, _ = stage.applied_to(module, target)


def _planned_copy(copy: Copy, names: _Identities) -> PlannedCopy:
    readers = tuple(
        (path, reader if isinstance(reader, int) else names.of(copy.computation, reader)[1])
        for path, reader in copy.readers
    )
    return PlannedCopy(copy.kind, *names.of(copy.computation, copy.instruction), readers)  # type: ignore[arg-type]


def rewritten(module: Module, planned: Sequence[PlannedStage], target: Target) -> tuple[Module, tuple[Stage, ...]]:
    """Raises InputError if a rewrite does not fit this module."""
    module, stages = without_barriers(module), []
    for each in planned:
        if each.candidates and each.copies:
            raise InputError("a stage has both candidates and copies")
        names = _Identities(module)
        stage = Stage(
            _candidates(module, each.candidates, names, target), tuple(_copy(one, names) for one in each.copies)
        )
        if reason := why_not_applied(module, stage.copies):
            raise InputError(reason)
        module, _ = stage.applied_to(module, target)
        stages.append(stage)
    return module, tuple(stages)


def _candidates(
    module: Module, planned: Sequence[PlannedCandidate], names: _Identities, target: Target
) -> tuple[Edit, ...]:
    kinds = [kind for name, kind in KINDS.items() if any(each.kind == name for each in planned)]
    offered = (each for kind in kinds for each in kind.find(module, target).candidates)
    lesser = (each for kind in kinds for each in kind.find_lesser(module))
    wanted = {(each.kind, each.sequence, each.instruction, each.variant) for each in planned}
    found: dict[tuple[str, str, str, str], Edit] = {}
    for edit in chain(offered, lesser):
        found.setdefault((edit.kind, *names.of(edit.computation, edit.instruction), edit.variant), edit)
        if wanted <= found.keys():
            break
    chosen = {}
    for each in planned:
        candidate = found.get((each.kind, each.sequence, each.instruction, each.variant))
        if candidate is None or (each.parts < PARTS and not candidate.is_divisible):
            raise InputError(f"what it would {each.kind.partition('-')[0]:.40} is not here, or cannot be proven safe")
        chosen[candidate.place] = replace(candidate, parts=each.parts)
    return tuple(chosen.values())


def _copy(planned: PlannedCopy, names: _Identities) -> Copy:
    def name(identity: str) -> str:
        return names.named(planned.sequence, identity)[1]

    computation, start = names.named(planned.sequence, planned.instruction)
    readers: list[tuple[_Path, Reader]] = [(p, r if isinstance(r, int) else name(r)) for p, r in planned.readers]
    return Copy(planned.kind, computation, names.done_of(computation, start), tuple(readers))


class _Identities:
    """Of sequences and their instructions."""

    def __init__(self, module: Module) -> None:
        self._module, found = module, structures(module)
        self._sequences = dict(
            zip((each.computation.name for each in found), _numbered(e.key for e in found), strict=True)
        )
        self._computations = {identity: name for name, identity in self._sequences.items()}
        self._instructions = {each.computation.name: _instruction_identities(each) for each in found}
        self._names = {name: {i: n for n, i in each.items()} for name, each in self._instructions.items()}
        self._dones = {each.computation.name: opcodes.dones_by_start(each.computation) for each in found}

    def of(self, computation: str, name: str) -> tuple[str, str]:
        """A done goes by its start, and an element of a tuple by what makes that."""
        instruction: Instruction = self._module.computations[computation].by_name[name]
        if name in self._instructions[computation]:
            return self._sequences[computation], self._instructions[computation][name]
        sequence, maker = self.of(computation, instruction.operands[0])
        return sequence, f"{maker}#{instruction.number}" if instruction.opcode == "get-tuple-element" else maker

    def named(self, sequence: str, identity: str) -> tuple[str, str]:
        computation = self._computations.get(sequence, "")
        if identity not in self._names.get(computation, ()):
            raise InputError("it rewrites an instruction that this module lacks, or that has other readers here")
        return computation, self._names[computation][identity]

    def done_of(self, computation: str, start: str) -> str:
        done = self._dones[computation].get(start)
        return done.name if done else start


def _instruction_identities(structure: Structure) -> dict[str, str]:
    found = dict(zip(structure.sources, _numbered(structure.uses[name] for name in structure.sources), strict=True))
    return {each.name: f"parameter.{each.number}" for each in structure.computation.parameters} | found


def _numbered(digests: Iterable[str]) -> Iterator[str]:
    return numbered(each[:_DIGITS] for each in digests)
