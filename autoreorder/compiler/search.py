"""Searches, or replays a plan, for the module that the compiler shows, and says what came of it."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from logging import INFO, WARNING
from pathlib import Path

from autoreorder import search, verify
from autoreorder.allocation.device_memory import device_memory, host_state_bytes
from autoreorder.allocation.rules import AGREEMENT
from autoreorder.compiler import wording
from autoreorder.compiler.collective_order import collective_order
from autoreorder.compiler.situation import Situation
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.job.dispatch import KEPT, REORDERED, REPLAYED, Answer, Fields
from autoreorder.job.releases import is_before_0_12
from autoreorder.model.overlap import step_bound
from autoreorder.report.describe import describe
from autoreorder.report.explain.compute import remat_hint
from autoreorder.report.results import Result
from autoreorder.rewrites.barriers import count_barriers
from autoreorder.rewrites.stacks import with_copy_streams
from autoreorder.search.baseline import prepare
from autoreorder.search.loop import search as search_from
from autoreorder.search.plans.plan import Plan, format_plan, parse_plan
from autoreorder.target import Target

_NONE_BETTER = "none better was found"
_WORTH_TELLING = 0.99  # of the step time
# These follow from the module alone, so every host meets them. A job that runs without us must not fail for them.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def solve(
    data: bytes,
    name: str,
    situation: Situation,
    plans: list[Plan],
    strict: bool,
    is_shared: bool,
    progress: Callable[[float], None] | None,
) -> tuple[Answer, Module | None]:
    """With the new module, if there is one. An error that every host meets alike leaves XLA's order."""
    refusal = ""
    try:
        module = _scheduled(data, name)
        if plans:
            try:
                return _finished(*_replay(module, situation, plans), is_shared)
            except (InputError, NoLegalOrderError) as error:
                if strict:
                    raise
                refusal = f"{name} is searched instead: {error}"
        answer, result = _search(module, situation, progress)
        answer, new = _finished(answer, result, is_shared) if result else (answer, None)
        return answer.with_warning(refusal) if refusal else answer, new
    except (InputError, NoLegalOrderError) as error:
        why = str(error)
    except _BUGS as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        why = f"a fault in autoreorder ({error!r:.200} at {Path(place.filename).name}:{place.lineno}); please report it"
    return Answer(KEPT, why, messages=[(WARNING, f"{name} keeps XLA's order: {why}")], shortfall=why), None


def adopt(data: bytes, name: str, situation: Situation, agreed: Fields) -> Answer | None:
    """Another host's result, as a result for this module. None if that cannot be had without a search."""
    theirs = Answer.from_json({key: value for key, value in agreed.items() if key != "process"})
    if theirs.outcome == KEPT or not theirs.plan:
        return theirs if theirs.outcome == KEPT else None
    unlimited = replace(situation, goal=replace(situation.goal, memory_limit=None))  # or the order might be adjusted
    try:
        plan = parse_plan(theirs.plan, f"the result of process {agreed['process']}")
        ours, _ = _finished(*_replay(_scheduled(data, name), unlimited, [plan]), is_shared=False)
    except (InputError, NoLegalOrderError, *_BUGS):
        return None
    if ours.collectives != theirs.collectives:
        return None
    reason = f"{plan.source}: {theirs.gist}"
    return replace(theirs, outcome=REPLAYED, reason=reason, module=ours.module, input=ours.input, output=ours.output)


def _scheduled(data: bytes, name: str) -> Module:
    module = parse_proto(data, name)
    if not module.is_scheduled:
        raise InputError("it has no schedule yet; the pass belongs after XLA's scheduler")
    return module


def _target_for(module: Module, target: Target) -> Target:
    """The step's own arrays on the host lie in the pinned pool too."""
    if target.host_pool_bytes is None:
        return target
    return replace(target, host_pool_bytes=max(target.host_pool_bytes - host_state_bytes(module), 0))


def _replay(module: Module, situation: Situation, plans: list[Plan]) -> tuple[Answer, Result]:
    from autoreorder.search.plans.matching import choose_plan

    plan = choose_plan(module, plans)
    target = _target_for(module, situation.target)
    result = describe(search.run(module, situation.goal, target, situation.profile, plan=plan))
    return Answer(REPLAYED, f"{plan.source}: {wording.change(result, situation.has_figures)}"), result


def _search(
    module: Module, situation: Situation, progress: Callable[[float], None] | None
) -> tuple[Answer, Result | None]:
    target = _target_for(module, situation.target)
    outcome = search.run(module, situation.goal, target, situation.profile, progress=progress)
    baseline, goal = outcome.baseline, outcome.goal
    try:
        result = describe(outcome, uses_nearest=isinstance(goal.memory_limit, int), hints=True)
    except NoLegalOrderError as error:
        own = asdict(baseline.figures)
        kept = _with_limits(Answer(KEPT, _NONE_BETTER, None, own, own), module, goal, target, outcome.limit_bytes)
        if goal.memory_limit == "input" and target.correction_bytes:  # XLA's own order meets that limit as it is
            return kept, None
        kept = replace(kept, reason="nothing was found within the limits", shortfall=str(error), misses_limit=True)
        return kept.with_warning(f"{module.name} keeps XLA's order: {error}"), None
    messages = [(WARNING, warning) for warning in result.warnings]
    is_for_time = goal.minimize == "time" and goal.memory_limit == "input"
    if is_for_time and not (situation.has_figures or situation.profile):
        return Answer(KEPT, wording.NO_FIGURES), result
    if situation.has_figures and situation.machine and (dear := wording.dear_fit(result)):
        messages.append((WARNING, f"{module.name}: {dear}"))
    if is_for_time and not (target.lift_barriers or goal.rewrite) and count_barriers(module):
        messages += [(INFO, hint) for hint in _gain_without_barriers(result)]
    if situation.has_figures and situation.stores_as_written and (hint := _gain_by_remat(result)):
        messages.append((INFO, f"{module.name}: {hint}"))
    is_better = outcome.is_better
    reason = wording.change(result, situation.has_figures) if is_better else _NONE_BETTER
    answer = Answer(REORDERED if is_better else KEPT, reason, messages=messages)
    return _with_shortfall(answer, result, situation, outcome.missed is not None), result


def _finished(answer: Answer, result: Result, is_shared: bool) -> tuple[Answer, Module | None]:
    source, calls = result.source, result.target.collective_call
    answer = _with_limits(answer, source, result.goal, result.target, result.memory_limit_bytes)
    answer = replace(answer, input=asdict(result.input), output=asdict(result.input))
    if answer.outcome == KEPT:
        return answer, None
    collectives, has_slice_copies = collective_order(source, result.module, calls), _copies_slices(result.module)
    needs_plan = is_shared or (has_slice_copies and is_before_0_12(result.target.jax_version))  # to compile again
    answer = replace(
        answer,
        module=_written(result),
        output=asdict(result.output),
        has_slice_copies=has_slice_copies,
        plan=format_plan(result.plan) if needs_plan else "",
        collectives="" if collectives == collective_order(source, source, calls) else collectives,
    )
    return answer, result.module


def _with_limits(answer: Answer, module: Module, goal: Goal, target: Target, limit_bytes: int | None) -> Answer:
    limit = "size" if isinstance(goal.memory_limit, int) else goal.memory_limit or "none"
    return replace(
        answer, limit=limit, limit_bytes=limit_bytes, held_bytes=device_memory(module, target).needed_bytes(0)
    )


def _written(result: Result) -> bytes:
    """A rewrite has the writer make new instructions, so the very bytes that XLA gets are verified too."""
    module = (
        with_copy_streams(result.source, result.module, result.target.jax_version) if result.stages else result.module
    )
    data, rules = format_proto(module), verify.Rules.of(result.target, result.goal.rewrite)
    if result.stages and (found := verify.find_faults(result.source, parse_proto(data), rules)):
        raise NoLegalOrderError(f"the rewritten module fails the legality check: {found[0]}")
    return data


def _copies_slices(module: Module) -> bool:
    """Whether a loop moves slices to or from the host beside its kernels, by a rewrite of ours or as it came."""
    starts = (each for part in opcodes.sequences(module) for each in part.instructions if each.opcode == "async-start")
    return any(leaf.on_host for each in starts for _, leaf in each.shape.leaves())


def _with_shortfall(answer: Answer, result: Result, situation: Situation, misses_limit: bool) -> Answer:
    """In a job, XLA's own figure shows a limit that only this host's workspaces break. PGLE's profile has holes."""
    limit, reached, coverage = result.memory_limit_bytes, result.output.temporary_bytes, result.coverage
    tolerance = AGREEMENT if result.goal.memory_limit == "input" else 0
    if limit is not None and reached > limit * (1 + tolerance) and (misses_limit or not situation.sources):
        missed = f"the memory limit of {limit:,} bytes is not met: the smallest order found needs {reached:,}"
        return replace(answer, shortfall=missed, misses_limit=True)
    if situation.is_profile_stated and coverage and coverage.profiled < coverage.priced:
        holes = f"the profile covers only {coverage.profiled:,} of {coverage.priced:,} instructions"
        return replace(answer, shortfall=holes)
    return answer


def _gain_by_remat(result: Result) -> str:
    free_bytes = result.device.room_bytes - result.output.temporary_bytes
    return remat_hint(result.explanations[0].lowered, result.target.cluster, free_bytes, result.output.step_us)


def _gain_without_barriers(result: Result) -> list[str]:
    """A quick second search, and only if the bound leaves room for a gain."""
    worth_telling_us = _WORTH_TELLING * result.output.step_us
    goal, target = replace(result.goal, effort="low"), replace(result.target, lift_barriers=True)
    try:
        baseline = prepare(result.source, target, result.explanations[0].profile)
        if step_bound(baseline.lowered.step) / 1e3 >= worth_telling_us:
            return []
        lifted = describe(search_from(baseline, goal))
    except NoLegalOrderError:
        return []
    if lifted.output.step_us >= worth_telling_us:
        return []
    return [
        f"{result.source.name}: lift_barriers=True would gain more: a step of {lifted.output.step_us / 1e3:.3f} ms, "
        f"against {result.output.step_us / 1e3:.3f} ms (simulated)"
    ]
