"""What a collective that is taken apart is expected to do to memory and time."""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.hlo.flow import flow_of
from autoreorder.rewrites.candidates import Candidate
from autoreorder.rewrites.effects import Effect, OrderedStep, Span


def split_effect(split: Candidate, step: OrderedStep, _offered: Sequence[Candidate]) -> Effect:
    """A part can start once its own operand is ready, and need only end before its own first reader.

    What that gains is for the search to find out. It is put at the time by which the parts could draw apart, in the
    share in which the sequence's transfers are exposed; and each part costs a launch in the same share.
    """
    home = step[split.computation]
    flow, (first, last), duration = (
        flow_of(home.computation),
        home.span(split.instruction),
        home.duration(split.instruction),
    )
    start, values, names = flow.position[split.instruction], flow.values, list(flow.position)
    results = home.lives(names[flow.done[start]])
    spans, ready, needed = [], [], []
    for number, (operand, result) in enumerate(
        zip(flow.operands[start], values.held_by(flow.done[start]), strict=False)
    ):
        given = values.held_by(operand)[0]
        maker = names[values.maker[given]]
        ready.append(home.span(maker)[1])
        needed.append(min((home.span(names[each])[0] for each in values.readers[result]), default=last))
        before, after = home.lives(maker).get(values.path[given]), results.get((number,))
        growth = values.shape[result].size_bytes - values.shape[given].size_bytes
        if before and before != after and values.readers[given][-1] == start:
            spans.append(Span(split.computation, home.after(ready[-1], duration), last + 1, growth))
        if after and growth > 0:
            spans.append(Span(split.computation, first, home.after(needed[-1], -duration), -growth))
    spread = max(home.time_at(max(each)) - home.time_at(min(each)) for each in (ready, needed))
    launches = (len(ready) - 1) * step.launch_time
    gain = min(spread, duration - duration // len(ready)) - launches
    freed = tuple(each for each in spans if each.first < each.stop and each.size_bytes < 0)
    return Effect(freed, -round(gain * home.exposed_share) * home.runs or 1, cost=launches * home.runs)
