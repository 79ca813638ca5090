"""The note on a loop that says which of its collectives were moved across its back edge, for the verifier to prove."""

from __future__ import annotations

from autoreorder.hlo.module import Instruction
from autoreorder.hlo.syntax import parse_attributes

AHEAD, LATE = "ahead", "late"
_ATTRIBUTE = "autoreorder_pipelined"


def moves_of(loop: Instruction) -> list[tuple[str, str]]:
    """Each direction, and the name that the collective had, in the order in which they were moved."""
    words = (each.partition(":") for each in loop.frontend_attributes.get(_ATTRIBUTE, "").split())
    return [(direction, name) for direction, _, name in words]


def with_move(loop: Instruction, direction: str, name: str) -> Instruction:
    note = " ".join(map(":".join, [*moves_of(loop), (direction, name)]))
    listed = parse_attributes(loop.attribute("frontend_attributes")[1:-1]) | {_ATTRIBUTE: f'"{note}"'}
    text = ",".join(f"{key}={value}" for key, value in listed.items())
    return loop.edited(attributes=loop.attributes | {"frontend_attributes": f"{{{text}}}"})
