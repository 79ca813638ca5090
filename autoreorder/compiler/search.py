"""Searches, or replays a plan, for the module that the compiler shows, and says what came of it."""

from __future__ import annotations

from dataclasses import asdict, replace
from logging import INFO, WARNING

from autoreorder import verify
from autoreorder.allocation.allocator import footprint_of
from autoreorder.allocation.rematerialization import rematerialization_limit
from autoreorder.compiler.collective_order import collective_order
from autoreorder.durations.profile import Profile
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.hlo.module import Module
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.job.dispatch import KEPT, REORDERED, REPLAYED, Answer
from autoreorder.model.overlap import step_bound
from autoreorder.report.explain.memory_limit import AGREEMENT
from autoreorder.report.results import Result
from autoreorder.rewrites.barriers import count_barriers
from autoreorder.search import pipeline
from autoreorder.search.plans.matching import choose_plan
from autoreorder.search.plans.plan import Plan
from autoreorder.search.rewriting.search import rewriting_hint, search, with_rewriting_hint
from autoreorder.sizes import format_size
from autoreorder.target import Target

_WORTH_TELLING = 0.99  # of the step time


def solve(
    data: bytes,
    name: str,
    goal: Goal,
    target: Target,
    profile: Profile | None,
    plans: list[Plan],
    progress: pipeline.Progress | None,
) -> tuple[Answer, Module | None]:
    """With the new module, if there is one. An error that every host meets alike leaves XLA's order."""
    try:
        module = parse_proto(data, name)
        if not module.is_scheduled:
            raise InputError("it has no schedule yet; the pass belongs after XLA's scheduler")
        baseline = pipeline.prepare(module, target, profile)
        goal = baseline.memory.settled(goal)
        answer, result = _replay(baseline, goal, plans) if plans else _search(baseline, goal, progress)
        written = None if answer.outcome == KEPT else _written(result, goal)
    except (InputError, NoLegalOrderError) as error:
        message = f"{name} keeps XLA's order: {error}"
        return Answer(KEPT, str(error), messages=[(WARNING, message)], shortfall=str(error)), None
    is_kept = answer.outcome == KEPT
    calls = target.collective_call
    as_it_came = collective_order(module, module, calls)
    collectives = as_it_came if is_kept else collective_order(module, result.module, calls)
    answer = replace(
        answer,
        module=written,
        input=asdict(result.input),
        output=asdict(result.input if is_kept else result.output),
        collectives=collectives,
        moves_collectives=collectives != as_it_came,
    )
    return answer, None if is_kept else result.module


def _written(result: Result, goal: Goal) -> bytes:
    """A rewrite has the writer make new instructions, so the very bytes that XLA gets are verified too."""
    data = format_proto(result.module)
    if result.stages and (
        found := verify.find_faults(result.source, parse_proto(data), verify.Rules.of(result.target, goal.rewrite))
    ):
        raise NoLegalOrderError(f"the rewritten module fails the legality check: {found[0]}")
    return data


def _replay(baseline: pipeline.Baseline, goal: Goal, plans: list[Plan]) -> tuple[Answer, Result]:
    module = baseline.source
    plan = choose_plan(module, plans)
    result = pipeline.replay(baseline, goal, plan)
    reason = f"replayed {plan.source}, made for {plan.time_ratio:.3f} of XLA's step time (simulated)"
    return Answer(REPLAYED, reason, messages=[(INFO, f"{module.name}: {reason}")]), result


def _search(baseline: pipeline.Baseline, goal: Goal, progress: pipeline.Progress | None) -> tuple[Answer, Result]:
    from autoreorder.solvers.anneal.precompile import annealer_compiled_meanwhile  # a replay needs no solver

    module = baseline.source
    with annealer_compiled_meanwhile():
        try:
            result = search(baseline, goal, progress)
        except NoLegalOrderError as error:
            raise with_rewriting_hint(error, baseline, goal) from None
    messages = [(WARNING, warning) for warning in result.warnings]
    if hint := rewriting_hint(baseline, goal, result.output.temporary_bytes):
        messages.append((WARNING, f"{module.name}: {hint}"))
    if _is_better(result):
        outcome, reason = REORDERED, _gain(result)
        messages.append((INFO, f"{module.name}: reordered; {reason}"))
    else:
        outcome, reason = KEPT, "none better was found"
        messages.append((INFO, f"{module.name} keeps XLA's order: {reason}"))
    if goal.minimize == "time" and not (result.target.lift_barriers or goal.rewrite) and count_barriers(module):
        messages += [(INFO, hint) for hint in _gain_without_barriers(result)]
    return Answer(outcome, reason, messages=messages, shortfall=_shortfall(result)), result


def _is_better(result: Result) -> bool:
    """By the workspace sizes that hosts agree on. The result's figures have this host's own."""
    if result.output.step_us < result.input.step_us:
        return True
    before, after = (
        footprint_of(each, result.target, agreed_workspaces=True) for each in (result.source, result.module)
    )
    if after.temporary_bytes < before.temporary_bytes:
        return True
    limit = rematerialization_limit(result.source, result.target)
    return result.target.rematerializes and after.counted_bytes <= limit < before.counted_bytes


def _gain(result: Result) -> str:
    before, after = result.input, result.output
    return (
        f"step {before.step_us / 1e3:.3f} -> {after.step_us / 1e3:.3f} ms, lower bound "
        f"{result.lower_bound_us / 1e3:.3f} ms, temporaries {format_size(before.temporary_bytes)} -> "
        f"{format_size(after.temporary_bytes)} (simulated)"
    )


def _shortfall(result: Result) -> str:
    limit, reached, coverage = result.memory_limit_bytes, result.output.temporary_bytes, result.coverage
    tolerance = AGREEMENT if result.goal.memory_limit == "input" else 0
    if limit is not None and reached > limit * (1 + tolerance):
        return f"the memory limit of {limit:,} bytes is not met: the smallest order found needs {reached:,}"
    if coverage and coverage.profiled < coverage.priced:
        return f"the profile covers only {coverage.profiled:,} of {coverage.priced:,} instructions"
    return ""


def _gain_without_barriers(result: Result) -> list[str]:
    """A quick second search, and only if the bound leaves room for a gain."""
    worth_telling_us = _WORTH_TELLING * result.output.step_us
    goal, target = replace(result.goal, effort="low"), replace(result.target, lift_barriers=True)
    try:
        baseline = pipeline.prepare(result.source, target, result.explanations[0].lowered.profile)
        if step_bound(baseline.lowered.step) / 1e3 >= worth_telling_us:
            return []
        lifted = pipeline.search(baseline, goal)
    except NoLegalOrderError:
        return []
    if lifted.output.step_us >= worth_telling_us:
        return []
    return [
        f"{result.source.name}: lift_barriers=True would gain more: a step of {lifted.output.step_us / 1e3:.3f} ms, "
        f"against {result.output.step_us / 1e3:.3f} ms (simulated)"
    ]
