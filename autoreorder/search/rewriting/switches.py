"""What a stack in host memory, or a collective taken apart, is expected to do to memory and time."""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.hlo.values import Value
from autoreorder.lowering.storage import leaves
from autoreorder.rewrites.candidates import OFFLOAD, Candidate, Transfer
from autoreorder.search.rewriting.question import StepSurvey
from autoreorder.solvers.choice.timeline import FROM_HOST, TO_HOST, Span, Switch, Traffic


def switch_of(candidate: Candidate, step: StepSurvey, offered: Sequence[Candidate]) -> Switch:
    if candidate.computation not in step.timeline_of:
        return Switch(time=1)
    return _stack(candidate, step, offered) if candidate.kind == OFFLOAD else _split(candidate, step)


def _stack(stack: Candidate, step: StepSurvey, offered: Sequence[Candidate]) -> Switch:
    """It is gone for its whole life, unless parked. Each loop that slices it holds a window for each direction."""
    home = step.timeline_of[stack.computation]
    survey = step.surveys[home]
    values = survey.dependencies.storages.values
    storages = [storage for name in (stack.instruction, *stack.copies) for _, storage in leaves(values[name])]
    lives, time = [], 0
    for storage in (each for each in storages if each.is_temporary):
        touched = [survey.places.span(touch.first) for touch in storage.touches]
        life = Span(home, min(touched).first, max(each.last for each in touched) + 1, -storage.size)
        if stack.loop:
            life, time = _parked(stack, step, life, offered)
        lives.append(life)
    transfers = tuple(_traffic(each, step, home) for each in stack.transfers if each.computation in step.timeline_of)
    windows = [
        Span(loop, 0, len(step.surveys[loop].places.instructions), size)
        for loop, _, size in sorted({each[:3] for each in transfers})
        if loop != home
    ]
    excluded = tuple((home, array) for storage in storages for array in survey.in_storage.get(storage, ()))
    return Switch((*lives, *windows) if lives else (), time, stack.size_bytes, transfers, excluded)


def _traffic(transfer: Transfer, step: StepSurvey, home: int) -> Traffic:
    """A slice is stored in the iteration that makes it, so one that is made late has little time to hide."""
    timeline = step.timeline_of[transfer.computation]
    release = step.surveys[timeline].places.earliest_after(transfer.after) if timeline != home else 0
    return Traffic(timeline, TO_HOST if transfer.to_host else FROM_HOST, transfer.size_bytes, release)


def _parked(stack: Candidate, step: StepSurvey, life: Span, offered: Sequence[Candidate]) -> tuple[Span, int]:
    """Also the time that it adds. Its load is waited for. Its store shares the time since the last loop with others."""
    places = step.surveys[life.timeline].places
    loop, problem = places.first[stack.loop], places.schedule.problem
    loads = stack.transfers.count(Transfer(stack.computation, stack.size_bytes, False))
    store, load = (link.duration(stack.size_bytes) for link in step.links)
    calls = (int(places.position[call.node]) for call in problem.calls)
    room = int(places.clock[loop] - places.clock[max((at + 1 for at in calls if at < loop), default=0)])
    stores = step.links[TO_HOST].duration(sum(each.size_bytes for each in offered if each.loop == stack.loop))
    is_freed = loads or life.stop == loop + 1  # or else something reads the original later
    time = loads * load + round(store * max(1 - room / stores, 0))
    return life._replace(first=loop, stop=loop + 1 if is_freed else loop), time * problem.runs


def _split(split: Candidate, step: StepSurvey) -> Switch:
    """A part can start once its own operand is ready, and need only end before its own first reader.

    What that gains is for the search to find out. It is put at the time by which the parts could draw apart, in the
    share in which the sequence's transfers are exposed; and each part costs a launch in the same share.
    """
    home = step.timeline_of[split.computation]
    survey = step.surveys[home]
    places, start = survey.places, survey.computation.by_name[split.instruction]
    whole, done = places.span(start), places.dones.get(start.name, start)
    node = places.node(start)
    duration = int(places.schedule.end[node] - places.schedule.begin[node])
    spans, ready, needed = [], [], []
    for number, operand in enumerate(start.operands):
        given, result = next(survey.flow.held_by(operand)), Value(done.name, (number,))
        ready.append(places.last.get(given.maker, 0))
        needed.append(min((places.first[each.name] for each in survey.flow.readers[result]), default=whole.last))
        before, after = survey.storage(given), survey.storage(result)
        if before.is_temporary and before is not after and survey.flow.readers[given][-1] is start:
            spans.append(Span(home, places.after(ready[-1], duration), whole.last + 1, after.size - before.size))
        if after.is_temporary and after.size > before.size:
            spans.append(Span(home, whole.first, places.after(needed[-1], -duration), before.size - after.size))
    spread = max(int(places.clock[max(each)] - places.clock[min(each)]) for each in (ready, needed))
    parts = len(start.operands)
    launches = (parts - 1) * round(1000 * step.lowered.target.cluster.collective_launch_us)
    gain = min(spread, duration - duration // parts) - launches
    time = -round(gain * survey.exposed_share) * places.schedule.problem.runs
    return Switch(tuple(each for each in spans if each.first < each.stop and each.size < 0), time or 1)
