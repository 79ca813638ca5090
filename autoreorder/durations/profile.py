"""Measured durations, from a PGLE profile or a profiler trace."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autoreorder import files
from autoreorder.durations import pgle
from autoreorder.errors import InputError
from autoreorder.hlo.syntax import quote

_NAMED_BY_FINGERPRINT = re.compile(r"[0-9a-f]{32}\.pb(?:txt)?(?:\.[gx]z)?")


@dataclass(frozen=True, repr=False)
class Recording:
    """The durations of one program, by instruction name."""

    owner: str  # a module's name in a trace, a fingerprint in a PGLE profile; empty if it does not say
    costs_us: Mapping[str, float]
    starts: Mapping[str, str] = field(default_factory=dict)  # the async start around each inner instruction


@dataclass(frozen=True, repr=False)
class Profile:
    """Get one from `read_profile`."""

    source: str
    recordings: tuple[Recording, ...]
    is_trace: bool = False
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Profile from {self.source}>"


def read_profile(path: files.PathLike) -> Profile:
    """PGLE text or binary, an `.xplane.pb`, or a folder with one trace or with PGLE profiles. Compressed or not."""
    if os.fspath(path) != "-" and os.path.isdir(path):
        if profiles := sorted(each for each in Path(path).glob("*") if _NAMED_BY_FINGERPRINT.fullmatch(each.name)):
            return _by_fingerprint(profiles, os.fspath(path))
        path = _only_trace(Path(path))
    source, data = files.display_name(path), files.read_bytes(path)
    if not files.is_proto(data):
        return _from_entries(pgle.text_entries(files.decode(data, source), source), source)
    if entries := pgle.binary_entries(data, source):
        return _from_entries(entries, source)
    from autoreorder.durations.trace import traced_programs

    return Profile(source, tuple(Recording(*program) for program in traced_programs(data, source)), is_trace=True)


def format_profile(costs_us: Mapping[str, float]) -> str:
    """PGLE text, for `--xla_gpu_pgle_profile_file_or_directory_path`."""
    return "".join(f"costs {{ name: {quote(name)} cost_us: {float(us)!r} }}\n" for name, us in costs_us.items())


def _by_fingerprint(paths: list[Path], source: str) -> Profile:
    """The folder that XLA takes and nsys-jax writes: each file is named after the module that it is for."""
    recordings, warnings = [], list[str]()
    for path in paths:
        fingerprint, profile = path.name.partition(".")[0], read_profile(path)
        costs_us = {each.owner: each.costs_us for each in profile.recordings}
        recordings.append(Recording(fingerprint, {**costs_us.get("", {}), **costs_us.get(fingerprint, {})}))
        warnings += profile.warnings
    return Profile(source, tuple(recordings), warnings=tuple(warnings))


def _only_trace(folder: Path) -> Path:
    traces = sorted(folder.glob("**/*.xplane.pb*"))
    if len(traces) != 1:
        found = f"{len(traces)} traces, such as {traces[-1]}" if traces else "no .xplane.pb or FINGERPRINT.pbtxt"
        raise InputError(f"{folder}: a folder that holds {found}; name one profile or trace")
    return traces[0]


def _from_entries(entries: list[tuple[str, float]], source: str) -> Profile:
    """Neighbouring entries of one name are the kernels of one instruction. Others are separate runs of it."""
    totals: dict[str, float] = {}
    runs: dict[str, int] = {}
    previous = None
    for name, us in entries:
        if name in totals:
            totals[name] += us
            runs[name] = runs.get(name, 1) + (name != previous)
        else:
            totals[name] = us
        previous = name
    by_fingerprint: dict[str, dict[str, float]] = {}
    for name, us in totals.items():
        fingerprint, _, bare = name.rpartition("::")
        by_fingerprint.setdefault(fingerprint, {})[bare] = us / runs.get(name, 1)
    recordings = tuple(Recording(*each) for each in by_fingerprint.items())
    if not runs:
        return Profile(source, recordings)
    repeats = (
        f"{source}: {len(runs)} names are repeated, such as {next(iter(runs))}; neighbouring entries are added as the "
        "kernels of one instruction, and others are averaged"
    )
    return Profile(source, recordings, warnings=(repeats,))
