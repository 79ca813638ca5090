"""What a collective that crosses its loop's back edge is expected to do to memory and time."""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.hlo import opcodes
from autoreorder.rewrites.candidates import Edit
from autoreorder.rewrites.effects import Effect, OrderedStep, Span
from autoreorder.rewrites.pipelining.moves import Shift

_LEAST_GAIN = 0.002  # of a trip; less is not worth a search


def pipeline_effect(move: Edit, step: OrderedStep, _offered: Sequence[Edit]) -> Effect:
    """Its wait goes, as far as the network has room elsewhere in the trip, but it runs once more outside the loop."""
    assert isinstance(move, Shift)
    body = step[move.computation]
    trip, duration = body.time_at(len(body)), body.duration(move.instruction)
    starts = (each for each in body.computation.instructions if each.opcode != "copy-start" and opcodes.is_start(each))
    bare = (each for each in body.computation.instructions if each.opcode in opcodes.COLLECTIVES)
    waiting = sum(body.wait(each.name) for each in (*starts, *bare))
    busy = round(waiting / body.exposed_share) if body.exposed_share else 0
    gain, extra = min(body.wait(move.instruction), trip - busy), duration * body.runs // move.trips
    carried = Span(move.computation, 0, len(body), move.carried_bytes)
    return Effect((carried,), extra - gain * body.runs if gain > _LEAST_GAIN * trip else 1, cost=extra)
