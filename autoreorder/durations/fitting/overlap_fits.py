"""Fits the overlap factors: the time spent side by side, over the work that was done in it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median
from typing import NamedTuple

from autoreorder.durations.fitting.fits import SHORTEST_NS, Fit, ratio_with_interval
from autoreorder.durations.fitting.traced import Key, Traced
from autoreorder.durations.table import Work, WorkKind
from autoreorder.durations.traces.measurement import Sample
from autoreorder.durations.traces.steps import TraceLane
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from cost_models import Cluster
from cost_models.overlap import NETWORK, NVLINK, link_overlap

BY_TWINS = "against the same work alone"
_ALONE, _OVERLAPPED = 0.02, 0.2  # the shares of a run, spent beside the other side, below and above which it is so
_LARGE_BYTES = 8 << 20  # the model of smaller collectives is too rough to serve as a baseline
_FEW_INSTRUCTIONS = 3
_MOST_FACTOR = 1000.0  # as in a cluster file
_WORKSPACE = re.compile(r", [su]8\[\d+\](?:\{0\})?\)$")


class _Observation(NamedTuple):
    sample: Sample
    instruction: tuple[int, Key]  # with the number of its trace
    twin: Hashable  # the same for instructions that do the same work
    work: Work


def overlap_fits(runs: Sequence[Traced], cluster: Cluster) -> list[Fit]:
    """For each kind of link, and each side, of which the traces have overlapped runs."""
    found = [each for at, run in enumerate(runs) for each in _runs(at, run)]
    fits = []
    for lane, side in ((TraceLane.KERNEL, "kernel"), (TraceLane.COLLECTIVE, "collective")):
        own = [each for each in found if each.sample.lane is lane]
        for link in (NVLINK, NETWORK):
            fit = _fit(f"{link}_overlap_{side}", getattr(link_overlap(cluster, link), side), link, own)
            fits += [fit] if fit else []
    return fits


def _runs(number: int, run: Traced) -> list[_Observation]:
    """A scatter's time depends on its data, so no other run of it says what it would have taken alone."""
    roles, works = run.measured.roles, run.modelled.works
    twins = {key: _twin(run.module, key, works[key]) for key in run.runs if works[key].kind is not WorkKind.SCATTER}
    return [
        _Observation(sample, (number, key), twins[key], works[key])
        for sample in run.measured.samples
        if (key := roles[sample.name].key) is not None and key in twins and sample.ns
    ]


def _twin(module: Module, key: Key, work: Work) -> Hashable:
    if work.transfer:
        return work.transfer
    computation = module.computations[key[0]]
    instruction = computation.by_name[key[1]]
    shapes = [_WORKSPACE.sub(")", each.shape.text) for each in (instruction, *computation.operands_of(instruction))]
    inside = [(each.opcode, each.shape.text) for callee in module.callees(instruction) for each in callee.instructions]
    settings = (instruction.attribute(name) for name in ("custom_call_target", "backend_config"))
    return opcodes.kind(module, instruction), *shapes, *inside, *settings


def _fit(key: str, before: float, link: str, runs: list[_Observation]) -> Fit | None:
    """Against runs of the same work alone. Where few instructions have any, against the cost model."""
    alone = [each for each in runs if each.sample.beside_ns <= _ALONE * each.sample.ns]
    overlapped = [
        each
        for each in runs
        if each.sample.beside_ns >= _OVERLAPPED * each.sample.ns
        if each.sample.collective and each.sample.collective.link == link
    ]
    twins_ns = defaultdict(list)
    for each in alone:
        twins_ns[each.twin].append(each.sample.ns)
    medians_ns = {twin: median(times) for twin, times in twins_ns.items()}
    by_twins = [(each, medians_ns[each.twin]) for each in overlapped if each.twin in medians_ns]
    fit = _against(key, before, by_twins, BY_TWINS)
    if fit and fit.instructions >= _FEW_INSTRUCTIONS:
        return fit
    by_model = _against(key, before, _modelled(overlapped, alone), "against the cost model")
    return fit if fit and (not by_model or by_model.instructions < _FEW_INSTRUCTIONS) else by_model


def _modelled(overlapped: list[_Observation], alone: list[_Observation]) -> list[tuple[_Observation, float]]:
    """A modelled time is scaled by how its kind of work compares with the model when it runs alone."""
    alone_by_kind = defaultdict(list)
    for each in filter(_has_a_fair_model, alone):
        alone_by_kind[each.work.kind].append(each)
    scales = {
        kind: sum(each.sample.ns for each in own) / sum(each.work.duration_ns for each in own)
        for kind, own in alone_by_kind.items()
        if len({each.instruction for each in own}) >= _FEW_INSTRUCTIONS
    }
    return [
        (each, each.work.duration_ns * scales.get(each.work.kind, 1)) for each in filter(_has_a_fair_model, overlapped)
    ]


def _has_a_fair_model(run: _Observation) -> bool:
    if run.work.transfer:
        return run.work.transfer.size_bytes >= _LARGE_BYTES
    return run.work.kind is not WorkKind.OTHER and run.work.duration_ns >= SHORTEST_NS


def _against(key: str, before: float, baselines: list[tuple[_Observation, float]], basis: str) -> Fit | None:
    """What a run did beside the other side is its baseline, less the time that it had to itself."""
    kept = [(run, ns) for run, ns in baselines if ns >= SHORTEST_NS]
    parts: dict[object, tuple[float, float]] = {}
    for run, baseline_ns in kept:
        beside_ns, work_ns = parts.get(run.instruction, (0, 0))
        own_ns = run.sample.ns - run.sample.beside_ns
        parts[run.instruction] = beside_ns + run.sample.beside_ns, work_ns + baseline_ns - own_ns
    if sum(work_ns for _, work_ns in parts.values()) <= 0:
        return None
    ratio, interval = ratio_with_interval(list(parts.values()))
    ends = interval and (_factor(interval[0]), _factor(interval[1]))
    time_us = sum(beside_ns for beside_ns, _ in parts.values()) / 1000
    return Fit(key, _factor(ratio), before, ends, len(parts), len(kept), time_us, basis)


def _factor(ratio: float) -> float:
    return round(min(max(ratio, 1.0), _MOST_FACTOR), 2)
