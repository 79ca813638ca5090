"""From the command's arguments to modules with their traces, and the cluster that these ran on."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autoreorder import files
from autoreorder.durations.profile import Profile, read_profile, traces_of_one_run
from autoreorder.durations.recording import Recording, after_warm_up
from autoreorder.durations.traces import xplane
from autoreorder.errors import InputError
from autoreorder.hlo.archives import find_archives
from autoreorder.hlo.dump_folder import final_modules_in
from autoreorder.hlo.module import Module
from autoreorder.hlo.reader import read_archived_module, read_module
from cost_models import Cluster, load_cluster, preset_names
from cost_models.hardware import gpu_named

_USAGE = "compare takes one run or two, each as MODULE TRACE, or as a trace that holds its module"
# A program that ran once may be the step, but more often it made the weights, and waited for NCCL's setup.
_SINGLE_RUN_WEIGHT = 0.02


class RunFiles(NamedTuple):
    module: Module
    trace: Profile


def read_pairs(paths: Sequence[str]) -> list[RunFiles]:
    grouped = _grouped(paths)
    if not 1 <= len(grouped) <= 2:
        advice = "; put the traces of one job's processes in a folder, and name that" if grouped else ""
        raise InputError(f"{_USAGE}, but {len(grouped)} are given{advice}")
    pairs = []
    for module_path, trace_path in grouped:
        trace = _read_trace(trace_path)
        pairs.append(RunFiles(read_module(module_path), trace) if module_path else _with_own_module(trace_path, trace))
    return pairs


def cluster_for(trace: Profile, default: Cluster) -> Cluster:
    """Where the user names none: one with the trace's GPU, and a DGX if there is such a preset."""
    gpu = gpu_named(trace.gpu)
    if gpu in (None, default.gpu):
        return default
    presets = [each for each in map(load_cluster, preset_names()) if each.gpu == gpu and each.name.startswith("dgx")]
    return presets[0] if presets else default.with_values({"gpu": gpu, "name": f"{default.name} with {gpu}"})


def _grouped(paths: Sequence[str]) -> list[tuple[str | None, str]]:
    grouped: list[tuple[str | None, str]] = []
    rest = list(paths)
    while rest:
        first = rest.pop(0)
        if _is_trace(first):
            grouped.append((None, first))
        elif rest:
            grouped.append((first, rest.pop(0)))
        else:
            grouped.append((None, _lone_trace(first)))
    return grouped


def _lone_trace(path: str) -> str:
    """A last argument that does not look like a trace. It may be one under another name."""
    if path == "-":  # it can be read only once
        raise InputError(f"a trace on standard input needs its module before it; {_USAGE}")
    try:
        read_module(path)
    except InputError:
        return path
    raise InputError(f"{files.display_name(path)}: a module with no trace after it; {_USAGE}")


def _is_trace(path: str) -> bool:
    if find_archives(path):
        return True
    if os.path.isdir(path):
        return not final_modules_in(Path(path)) and any(Path(path).glob("**/*.xplane.pb*"))
    return ".xplane.pb" in os.path.basename(path)


def _read_trace(path: str) -> Profile:
    trace = read_profile(path)
    if not trace.is_trace:
        raise InputError(
            f"{trace.source}: a PGLE profile has no timestamps; compare needs the .xplane.pb or the nsys-jax archive "
            "from which it was made"
        )
    return trace


def _with_own_module(path: str, trace: Profile) -> RunFiles:
    recording = max(trace.recordings, key=_importance)
    trace = replace(trace, recordings=(recording,))
    if archives := find_archives(path):
        return RunFiles(read_archived_module(archives[0], recording.program_id), trace)
    first = traces_of_one_run(Path(path))[0] if os.path.isdir(path) else path
    embedded = xplane.embedded_module(xplane.parse_planes(files.read_bytes(first), trace.source), recording)
    if embedded is None:
        raise InputError(
            f"{trace.source}: the trace does not hold its module {recording.owner}; name the dump before it"
        )
    return RunFiles(replace(read_module(embedded), source=trace.source), trace)


def _importance(recording: Recording) -> float:
    """The step is the program that keeps the GPUs busy for longest, once the job runs."""
    ran_once = all(track.is_split and len(track.parts) == 1 for track in recording.tracks)
    return sum(event.busy_ns for event in after_warm_up(recording.tracks)) * (_SINGLE_RUN_WEIGHT if ran_once else 1)
