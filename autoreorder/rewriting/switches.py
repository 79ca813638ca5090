"""What a stack in host memory, or a collective taken apart, is expected to do to memory and time."""

from __future__ import annotations

from autoreorder.lowering.storage import leaves
from autoreorder.rewrites.candidates import OFFLOAD, Candidate, Transfer
from autoreorder.rewrites.values import Value
from autoreorder.rewriting.question import StepSurvey
from autoreorder.solvers.choice.timeline import FROM_HOST, TO_HOST, Read, Span, Switch

_ROOM_TO_HIDE = 8  # a loop hides a store if it is so many times as long; a model has about as many stacks of weights


def switch_of(candidate: Candidate, step: StepSurvey) -> Switch:
    if candidate.computation not in step.timeline_of:
        return Switch(time=1)
    return _stack(candidate, step) if candidate.kind == OFFLOAD else _split(candidate, step)


def _stack(stack: Candidate, step: StepSurvey) -> Switch:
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
            life, time = _parked(stack, step, life, touched)
        lives.append(life)
    transfers = tuple(
        (step.timeline_of[name], TO_HOST if to_host else FROM_HOST, size)
        for name, size, to_host in stack.transfers
        if name in step.timeline_of
    )
    windows = [
        Span(loop, 0, len(step.surveys[loop].places.instructions), size)
        for loop, _, size in sorted(set(transfers))
        if loop != home
    ]
    excluded = tuple((home, array) for storage in storages for array in survey.in_storage.get(storage, ()))
    return Switch((*lives, *windows) if lives else (), time, stack.size_bytes, transfers, excluded)


def _parked(stack: Candidate, step: StepSurvey, life: Span, touched: list[Read]) -> tuple[Span, int]:
    """Also the time that it adds. Its load is waited for, and so is its store, unless a longer loop can hide that."""
    places = step.surveys[life.timeline].places
    loop, problem = places.first[stack.loop], places.schedule.problem
    loads = stack.transfers.count(Transfer(stack.computation, stack.size_bytes, False))
    store, load = (link.duration(stack.size_bytes) for link in step.links)
    earlier = (call.node for call in problem.calls if places.position[call.node] < loop)
    is_hidden = any(problem.nodes[node].duration > _ROOM_TO_HIDE * store for node in earlier)
    first = max((each.last + 1 for each in touched if each.last < loop), default=loop)
    stop = loop + 1 if loads or life.stop == loop + 1 else first
    return life._replace(first=first, stop=stop), (loads * load + (0 if is_hidden else store)) * problem.runs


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
    launches = (parts - 1) * round(1000 * step.options.cluster.collective_launch_us)
    gain = min(spread, duration - duration // parts) - launches
    time = -round(gain * survey.exposed_share) * places.schedule.problem.runs
    return Switch(tuple(each for each in spans if each.first < each.stop and each.size < 0), time or 1)
