"""Reads the trace in `nsys-jax` archives: XLA's NVTX ranges, with the times of the GPU work that each launched."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from autoreorder.durations.pgle import MAX_DURATION_US
from autoreorder.durations.recording import Recording, TraceEvent, Track, after_warm_up, mean_costs_us
from autoreorder.errors import InputError
from autoreorder.files import expecting
from autoreorder.hlo.archives import TRACE_FOLDER, Archive

_IS_PARQUET, _IS_TARGET = expecting("a Parquet table", "PAR1"), expecting("a GPU's description", "gpu_device_info")
MAX_RANGES = 20_000_000  # in one table
# Nsight Systems renamed the columns in release 2024.5, and gives an end where it gave a duration.
_OLD_COLUMNS = ("Name", "Projected Start", "Projected Duration", "PID", "TID", "RangeId", "ParentId")
_NEW_COLUMNS = ("Text", "Start", "End", "PID", "TID", "Range ID", "Parent ID")
_MODULE = re.compile(r"(?:TSL:)?XlaModule:.*\bhlo_module=([^,#]+)(?:,program_id=(\d+))?")
_THUNK = re.compile(r"(?:TSL:)?Thunk:.*\bhlo_op=([^,#]+)")

ProgramKey = tuple[str, str]  # a module's name and number


class _Range(NamedTuple):
    start_ns: int
    end_ns: int
    text: str
    id: object
    parent_id: object


def recordings(archives: Sequence[Archive]) -> list[Recording]:
    """Each thread that launches a program drives one GPU."""
    tracks: dict[ProgramKey, list[Track]] = defaultdict(list)
    for archive in archives:
        tables = archive.members(rf"{TRACE_FOLDER}/(?:[^/]+/)*trace\.parquet(?:/[^/]+)?$")
        if not tables:
            raise InputError(
                f"{archive.path}: not an archive of nsys-jax: it has no {TRACE_FOLDER}/trace.parquet. "
                "If it holds another kind of trace, unpack it"
            )
        threads = (_threads(archive.read(table, _IS_PARQUET), archive.place(table)) for table in tables)
        for ranges in chain.from_iterable(threads):
            for program, steps in _steps(ranges).items():
                tracks[program].append(Track(tuple(steps), is_split=True))
    if not tracks:
        raise InputError(f"{archives[0].path}: the trace holds no XLA kernel; trace a few whole steps")
    return [
        Recording(name, mean_costs_us(after_warm_up(found)), tracks=tuple(found), program_id=number, is_in_place=True)
        for (name, number), found in tracks.items()
    ]


def gpu_name(archive: Archive) -> str:
    for member in archive.members(r"gpu_target_config\.pbtxt")[:1]:
        if found := re.search(rb'device_description_str: "([ -!#-~]+)"', archive.read(member, _IS_TARGET)):
            return found[1].decode()
    return ""


def _threads(data: bytes, place: str) -> list[list[_Range]]:
    """Each thread's ranges, by their starts."""
    threads: dict[object, list[_Range]] = defaultdict(list)
    for text, start, end, process, thread, own_id, parent_id in _rows(data, place):
        if text is None or start is None or end is None:
            continue
        if not 0 <= end - start <= MAX_DURATION_US * 1000:
            raise InputError(f"{place}: {text[:200]}: the duration {end - start} ns is negative or above the limit")
        threads[process, thread].append(_Range(start, end, text, own_id, parent_id))
    return [sorted(ranges, key=lambda each: (each.start_ns, -each.end_ns)) for ranges in threads.values()]


def _rows(data: bytes, place: str) -> Iterator[tuple[Any, ...]]:
    try:
        import pyarrow
        from pyarrow import compute, parquet
    except ImportError as error:
        raise InputError(f"{place}: reading it needs pyarrow; install the extra nsys: pip install '.[nsys]'") from error

    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        present = set(file.schema_arrow.names)
        names = _NEW_COLUMNS if _NEW_COLUMNS[0] in present else _OLD_COLUMNS
        if missing := [name for name in names if name not in present]:
            raise InputError(f"{place}: the table has no column `{missing[0]}`")
        if file.metadata.num_rows > MAX_RANGES:
            raise InputError(f"{place}: more than the limit of {MAX_RANGES:,} ranges; trace fewer steps")
        table = file.read(columns=list(names), use_threads=False)
        start, end = (table[name].cast(pyarrow.int64(), safe=False) for name in names[1:3])
        end = compute.add(start, end) if names is _OLD_COLUMNS else end
        columns = (table[names[0]].cast(pyarrow.string()), start, end, *(table[name] for name in names[3:]))
        return zip(*(column.to_pylist() for column in columns), strict=True)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{place}: the Parquet table is truncated or damaged ({error})") from error


def _steps(ranges: list[_Range]) -> dict[ProgramKey, list[tuple[TraceEvent, ...]]]:
    """Only the innermost thunks count: the others are loops, CUDA graphs and fusions around a library call."""
    runs: list[tuple[_Range, ProgramKey]] = []
    for each in ranges:
        is_nested = runs and each.end_ns <= runs[-1][0].end_ns  # a CUDA graph repeats the range of its module
        if (module := _MODULE.match(each.text)) and not is_nested:
            runs.append((each, (module[1], module[2] or "")))
    thunks = [(each, thunk[1]) for each in ranges if (thunk := _THUNK.match(each.text))]
    parents = {each.parent_id for each in ranges if _THUNK.match(each.text) or _MODULE.match(each.text)} - {None}
    starts, events = [run.start_ns for run, _ in runs], [list[TraceEvent]() for _ in runs]
    for each, name in thunks:
        at = bisect_right(starts, each.start_ns) - 1
        if at >= 0 and each.start_ns <= runs[at][0].end_ns and each.id not in parents:
            events[at].append(TraceEvent(each.start_ns, each.end_ns, name, each.end_ns - each.start_ns))
    steps: dict[ProgramKey, list[tuple[TraceEvent, ...]]] = defaultdict(list)
    for (_, program), inside in zip(runs, events, strict=True):
        if inside:
            steps[program].append(tuple(inside))
    return steps
