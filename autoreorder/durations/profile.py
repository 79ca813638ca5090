"""Measured durations, from a PGLE profile or a profiler trace."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autoreorder import files
from autoreorder.durations import pgle
from autoreorder.durations.recording import Recording
from autoreorder.errors import InputError
from autoreorder.hlo.archives import find_archives, refuse_packed
from autoreorder.hlo.syntax import quote

# Of PGLE text, of the names in a binary profile, and of a trace's planes.
HAS_MARKS = files.expecting("a profile or a trace", "cost_us", "fusion", "/device:", "/host:")
_NAMED_BY_FINGERPRINT = re.compile(r"[0-9a-f]{32}\.pb(?:txt)?(?:\.[gx]z)?")
_TIMES_ALONE = "# times alone"
_MISTAKEN = {  # what the same profilers write beside the files that are read
    r"trace\.json(?:\.gz)?$": "the trace for a viewer; name the .xplane.pb beside it",
    r"\.nsys-rep$": "the report of Nsight Systems; record with nsys-jax, and name its archive",
    r"\.parquet$": "one table of an nsys-jax archive; name the whole archive, zipped or unpacked",
}


@dataclass(frozen=True, repr=False)
class Profile:
    """Get one from `read_profile`."""

    source: str
    recordings: tuple[Recording, ...]
    is_trace: bool = False
    warnings: tuple[str, ...] = ()
    gpu: str = ""  # as its driver names it, if a trace says

    def __repr__(self) -> str:
        return f"<Profile from {self.source}>"


def read_profile(path: files.PathLike) -> Profile:
    """PGLE text or binary, an `.xplane.pb`, an archive of nsys-jax, or a folder of any of these. Compressed or not."""
    source = files.display_name(path)
    if archives := find_archives(path):
        from autoreorder.durations.traces import nsys

        return Profile(source, tuple(nsys.recordings(archives)), is_trace=True, gpu=nsys.gpu_name(archives[0]))
    if os.fspath(path) != "-" and os.path.isdir(path):
        if profiles := sorted(each for each in Path(path).glob("*") if _NAMED_BY_FINGERPRINT.fullmatch(each.name)):
            return _by_fingerprint(profiles, source)
        traces = traces_of_one_run(Path(path))
        return _from_xplanes({str(each): files.read_bytes(each, HAS_MARKS) for each in traces})
    return parse_profile(files.read_bytes(path, _check_head), source)


def parse_profile(data: bytes, source: str) -> Profile:
    """PGLE text or binary, or an `.xplane.pb`."""
    _refuse_mistaken(data, source)
    if not files.is_proto(data):
        text = files.decode(data, source)
        return _from_entries(pgle.text_entries(text, source), source, are_alone=_TIMES_ALONE in text)
    if entries := pgle.binary_entries(data, source):
        return _from_entries(entries, source, are_alone=False)
    return _from_xplanes({source: data})


def _check_head(head: bytes, source: str) -> None:
    _refuse_mistaken(head, source)
    HAS_MARKS(head, source)


def _refuse_mistaken(data: bytes, source: str) -> None:
    refuse_packed(data, source)
    if mistaken := next((what for name, what in _MISTAKEN.items() if re.search(name, source)), None):
        raise InputError(f"{source}: this is {mistaken}")


def format_profile(costs_us: Mapping[str, float], *, are_alone: bool = False) -> str:
    """PGLE text, for `--xla_gpu_pgle_profile_file_or_directory_path`. A comment tells us of times that `are_alone`."""
    entries = "".join(f"costs {{ name: {quote(name)} cost_us: {float(us)!r} }}\n" for name, us in costs_us.items())
    return f"{entries}{_TIMES_ALONE}\n" if are_alone else entries


def traces_of_one_run(folder: Path) -> list[Path]:
    """The profiler writes a folder for each run, and in it a trace for each host."""
    traces = sorted(folder.glob("**/[!.]*.xplane.pb*"))
    if not traces:
        raise InputError(f"{folder}: a folder that holds no .xplane.pb, nsys-jax archive or FINGERPRINT.pbtxt")
    if len(runs := {each.parent for each in traces}) > 1:
        raise InputError(f"{folder}: a folder that holds the traces of {len(runs)} runs; name one, such as {max(runs)}")
    return traces


def _from_xplanes(data_by_source: Mapping[str, bytes]) -> Profile:
    from autoreorder.durations.traces import xplane

    planes = [plane for source, data in data_by_source.items() for plane in xplane.parse_planes(data, source)]
    source = os.path.commonpath(data_by_source) if len(data_by_source) > 1 else next(iter(data_by_source))
    return Profile(source, tuple(xplane.recordings(planes, source)), is_trace=True, gpu=xplane.gpu_name(planes))


def _by_fingerprint(paths: list[Path], source: str) -> Profile:
    """The folder that XLA takes and nsys-jax writes: each file is named after the module that it is for."""
    recordings, warnings = [], list[str]()
    for path in paths:
        fingerprint, profile = path.name.partition(".")[0], read_profile(path)
        costs_us = {each.owner: each.costs_us for each in profile.recordings}
        own = {**costs_us.get("", {}), **costs_us.get(fingerprint, {})}
        recordings.append(Recording(fingerprint, own, is_in_place=profile.recordings[0].is_in_place))
        warnings += profile.warnings
    return Profile(source, tuple(recordings), warnings=tuple(warnings))


def _from_entries(entries: list[tuple[str, float]], source: str, are_alone: bool) -> Profile:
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
    is_in_place = not are_alone and _is_from_a_profiler(entries)
    recordings = tuple(Recording(*each, is_in_place=is_in_place) for each in by_fingerprint.items())
    if not runs:
        return Profile(source, recordings)
    repeats = (
        f"{source}: {len(runs)} names are repeated, such as {next(iter(runs))}; neighbouring entries are added as the "
        "kernels of one instruction, and others are averaged"
    )
    return Profile(source, recordings, warnings=(repeats,))


def _is_from_a_profiler(entries: list[tuple[str, float]]) -> bool:
    """A profiler counts nanoseconds. Times in whole tenths of a microsecond were typed, or put together by a script."""
    return 2 * sum(round(us * 1000) % 100 != 0 for _, us in entries) > len(entries)
