"""A sweep's points, each with the search that gives its result."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autoreorder import api
from autoreorder.durations.profile import read_profile
from autoreorder.errors import InputError, as_input_error
from autoreorder.hlo.text_writer import format_module
from autoreorder.options import Options
from autoreorder.options.values import parse_memory_limit
from autoreorder.studies.rows import Cell, distinct_names
from autoreorder.studies.runner import Runner, key_of
from autoreorder.studies.sweep.settings import SweepSettings
from autoreorder.studies.sweep.worker import Search, Searched, Subject
from cost_models import load_cluster

MAX_POINTS = 100_000


@dataclass(frozen=True)
class SweepPoint:
    coordinates: dict[str, Cell]  # module, cluster, each varied key, memory_limit
    search: Search


@as_input_error()
def plan(settings: SweepSettings, options: Options) -> tuple[list[SweepPoint], dict[str, Subject]]:
    """A point's anchor is its own cluster with nothing varied, so no row depends on which other points there are.

    With rewrites there are no anchors, as each point ends with a module of its own.
    """
    _check_counts(settings)
    bases = [load_cluster(name) for name in settings.clusters]
    combinations = [dict(zip(settings.vary, v, strict=True)) for v in itertools.product(*settings.vary.values())]
    variants = [
        (name, base, values, base.with_values(values))
        for name, base in zip(distinct_names([base.name for base in bases]), bases, strict=True)
        for values in combinations
    ]
    profiled_on = None
    if settings.profiles and not settings.keep_kernel_times:
        profiled_on = load_cluster(settings.profile_cluster or bases[0])
    target = replace(options.target, reprice_collectives=True, profile_cluster=profiled_on)
    subjects = [_subject(*paths) for paths in itertools.zip_longest(settings.modules, settings.profiles)]
    points = []
    for label, subject in zip(_module_labels(settings.modules), subjects, strict=True):
        for (name, base, values, cluster), limit in itertools.product(variants, settings.memory_limits):
            goal = replace(options.goal, memory_limit=parse_memory_limit(limit))
            unvaried = replace(target, cluster=base)
            anchor = None if cluster == base or options.rewrite else Search(subject.digest, goal, unvaried)
            search = Search(subject.digest, goal, replace(unvaried, cluster=cluster), anchor)
            points.append(SweepPoint({"module": label, "cluster": name, **values, "memory_limit": limit}, search))
    return points, {subject.digest: subject for subject in subjects}


def complete(
    searches: Sequence[Search], subjects: Mapping[str, Subject], runner: Runner[Searched], found: dict[str, Searched]
) -> None:
    """Adds what is missing to `found`: the anchors first, and then those that start from them."""
    missing = [each for each in searches if each.key not in found]
    found |= runner.saved(each.anchor for each in missing if each.anchor)
    first = [each.anchor or each for each in missing if (each.anchor or each).key not in found]
    found |= runner.compute(first, lambda digest: subjects[digest].packed)
    followers = []
    for each, start in ((each, found[each.anchor.key]) for each in missing if each.anchor):
        if start.orders is None:  # a cold start would give another row
            found[each.key] = Searched(error=f"the point it starts from failed: {start.error}")
        else:
            followers.append(replace(each, warm_start=start.orders))
    found |= runner.compute(followers, lambda digest: subjects[digest].packed)


def _check_counts(settings: SweepSettings) -> None:
    if not settings.modules:
        raise InputError('a sweep needs a module: name one in the command, or as modules = ["FILE"] in the sweep file')
    if settings.profiles and len(settings.profiles) != len(settings.modules):
        counts = f"{len(settings.profiles)} for {len(settings.modules)}"
        raise InputError(f"give one profile for each module, in the same order, or none; there are {counts}")
    axes = settings.modules, settings.clusters, settings.memory_limits, *settings.vary.values()
    if (count := math.prod(map(len, axes))) > MAX_POINTS:
        raise InputError(f"the sweep has {count:,} points, more than the limit of {MAX_POINTS:,}")


def _subject(module_path: str, profile_path: str | None) -> Subject:
    module = api.load(module_path)
    module = replace(module, source=os.path.basename(module.source))
    profile = None if profile_path is None else read_profile(profile_path)
    profile = profile and replace(profile, source=os.path.basename(profile.source))
    times = profile and [profile.is_trace, [vars(each) for each in profile.recordings]]
    return Subject(module, profile, key_of(module.source, module.multi_streaming, format_module(module), times))


def _module_labels(paths: Sequence[str]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    depth = next(n for n in itertools.count(1) if len({each[-n:] for each in parts}) == len(set(parts)))
    return distinct_names([Path(*each[-depth:]).as_posix() for each in parts])
