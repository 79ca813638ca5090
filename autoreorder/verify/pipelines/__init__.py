"""Proves collectives that run a trip ahead or a trip late, whatever the number of trips.

The output's loop says which collectives were moved. That is only a claim. Here the premises of one of two laws are
checked on the *input*, and the law is applied to it in the plainest way, with a copy wherever a buffer could be shared.
The output is then compared with that module as with any input: values, hazards, order and all further rewrites.

Ahead. Let c = C(s) be a pure function of the state s, in a body B(s, c). Then
    loop: s = B(s, C(s))        equals        c = C(s);  loop: s = B(s, c), c = C(s)
since c = C(s) holds before every trip.

Late. Let a be elements of the state that only the pure A reads, and x what A takes from the rest of the trip. Then
    loop: s, x = B(s); a = A(a, x)        equals        loop: a = A(a, x) unless first; s, x = B(s)   and then A(a, x)
if the loop runs at all. Where A only overwrites slices of a, the first trip may write anything to the slices that the
second writes again, so it needs no test.

All ranks run the same module, so they agree on the one more run of the collective.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.pipelined import AHEAD, LATE, moves_of
from autoreorder.verify.pipelines.laws import run_ahead, run_late
from autoreorder.verify.pipelines.reference import FalsePremiseError, Reference, require

__all__ = ["FalsePremiseError", "with_claimed_moves"]

_LAWS = {AHEAD: run_ahead, LATE: run_late}


def with_claimed_moves(before: Module, after: Module, keeps_collective_order: bool) -> Module:
    """A module that gives the values of `before`, with its collectives moved as `after` says that its own are."""
    fresh = count()
    for body, claimed in {loop.called[1]: moves_of(loop) for _, loop in _loops(after)}.items():
        known = [moves_of(loop) for _, loop in _loops(before, body)] if claimed else []
        for direction, name in claimed[len(known[0]) if known else 0 :]:
            try:
                require(len(known) == 1 and direction in _LAWS, "the input has no such loop")
                sends = any(each.opcodes & opcodes.POINT_TO_POINT for each in opcodes.sequences(before))
                require(not (sends or keeps_collective_order), "other ranks rely on the order of collectives")
                reference = Reference(before, *next(_loops(before, body)), name, fresh)
                _LAWS[direction](reference)
            except FalsePremiseError as error:
                raise FalsePremiseError(f"{name} cannot run a trip {direction}: {error}") from None
            before = reference.finished(direction)
    return before


def _loops(module: Module, body: str = "") -> Iterator[tuple[Computation, Instruction]]:
    for home in opcodes.sequences(module):
        loops = (each for each in home.callers_but_fusions if each.opcode == "while")
        yield from ((home, each) for each in loops if body in ("", each.called[1]))
