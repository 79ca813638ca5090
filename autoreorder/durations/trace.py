"""Reads the profiler's `.xplane.pb`: the mean time of one execution of each instruction, over steps and devices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from autoreorder.durations.pgle import MAX_DURATION_US
from autoreorder.errors import InputError
from autoreorder.protobuf import DecodeError, message_classes

# From xplane.proto and hlo.proto.
_SCHEMA = {
    "Space": "repeated Plane planes = 1",
    "Plane": "string name = 2; repeated Line lines = 3; repeated Entry events = 4; repeated Entry stats = 5",
    "Entry": "int64 key = 1; Metadata value = 2",
    "Metadata": "bytes name = 2; repeated Stat stats = 5",
    "Line": "string name = 2; repeated Event events = 4",
    "Event": "int64 id = 1; int64 duration_ps = 3; repeated Stat stats = 4",
    "Stat": "int64 id = 1; uint64 unsigned = 3; int64 signed = 4; bytes text = 5; bytes data = 6; uint64 reference = 7",
    "Hlo": "Module module = 1",
    "Module": "string name = 1; repeated Computation computations = 3",
    "Computation": "repeated Instruction instructions = 2; int64 id = 5; int64 root_id = 6",
    "Instruction": "string name = 1; string opcode = 2; int64 id = 35; repeated int64 called = 38",
}
_WANTED_STATS = ("hlo_op", "hlo_module", "program_id", "scope_range_id", "cuda_graph_id")

Program = tuple[str, dict[str, float], dict[str, str]]  # the fields of a Recording


@dataclass
class _Launches:
    total_ps: int = 0
    scopes: set[tuple[str, object]] = field(default_factory=set)  # one for each time that XLA ran the instruction
    kernels: Counter[str] = field(default_factory=Counter)

    @property
    def mean_us(self) -> float:
        """Without scopes, its rarest kernel is taken to run once in each execution."""
        is_scoped = all(scope is not None for _, scope in self.scopes)
        return self.total_ps / (len(self.scopes) if is_scoped else min(self.kernels.values())) / 1e6


@cache
def _classes() -> dict[str, Any]:
    return message_classes(_SCHEMA)


def traced_programs(data: bytes, source: str) -> list[Program]:
    try:
        planes = _classes()["Space"].FromString(data).planes
    except DecodeError:
        planes = []
    if not any(plane.name.startswith(("/device:", "/host:")) for plane in planes):
        raise InputError(f"{source}: neither a PGLE profile nor an .xplane.pb trace, or else truncated or damaged")
    if any(plane.name.startswith("/device:TPU") for plane in planes):
        raise InputError(f"{source}: a TPU trace; a trace from a GPU is needed")
    # The host's events also name instructions, but beside a GPU they time only the launch.
    timed = [plane for plane in planes if plane.name.startswith("/device:GPU")] or planes
    programs: dict[tuple[str, object], dict[str, _Launches]] = defaultdict(lambda: defaultdict(_Launches))
    for plane in timed:
        for kernel, duration_ps, stats in _events(plane):
            name = str(stats["hlo_op"])
            if not 0 <= duration_ps <= MAX_DURATION_US * 1e6:
                cause = "negative" if duration_ps < 0 else f"above the limit of {MAX_DURATION_US:g} us"
                raise InputError(f"{source}: {plane.name}: {name}: the duration {duration_ps} ps is {cause}")
            in_graph = name.startswith("command_buffer")  # then only the kernel's own name tells which it is
            launches = programs[str(stats.get("hlo_module", "")), stats.get("program_id")][kernel if in_graph else name]
            launches.total_ps += duration_ps
            launches.kernels[kernel] += 1
            launches.scopes.add(
                (plane.name, None if in_graph or stats.get("cuda_graph_id") else stats.get("scope_range_id"))
            )
    if not programs:
        raise InputError(f"{source}: the trace holds no XLA kernel; trace a whole step, and wait for its result")
    starts = _async_starts(planes)
    return [
        (module, {name: launches.mean_us for name, launches in by_name.items()}, starts.get(module, {}))
        for (module, _), by_name in programs.items()
    ]


def _events(plane: Any) -> Iterator[tuple[str, int, dict[str, object]]]:
    strings = {entry.key: entry.value.name.decode(errors="replace") for entry in plane.stats}
    wanted = {key: name for key, name in strings.items() if name in _WANTED_STATS}

    def values(stats: Any) -> dict[str, object]:
        return {wanted[stat.id]: _value(stat, strings) for stat in stats if stat.id in wanted}

    kinds = {
        entry.key: (entry.value.name.decode(errors="replace"), values(entry.value.stats)) for entry in plane.events
    }
    # Viewers add summary lines, which repeat the streams' events.
    for line in [line for line in plane.lines if line.name.startswith("Stream")] or plane.lines:
        for event in line.events:
            kernel, shared = kinds.get(event.id, ("", {}))
            stats = shared | values(event.stats)
            if "hlo_op" in stats:
                yield kernel, event.duration_ps, stats


def _value(stat: Any, strings: dict[int, str]) -> object:
    if stat.HasField("reference"):
        return strings.get(stat.reference, "")
    return stat.text.decode(errors="replace") if stat.HasField("text") else stat.unsigned or stat.signed


def _async_starts(planes: Any) -> dict[str, dict[str, str]]:
    """For each module that the trace embeds, the start around each wrapped instruction, which sugared text hides."""
    starts: dict[str, dict[str, str]] = defaultdict(dict)
    embedded = (entry.value.stats for plane in planes if plane.name == "/host:metadata" for entry in plane.events)
    for stat in (stat for stats in embedded for stat in stats if stat.data):
        try:
            module = _classes()["Hlo"].FromString(stat.data).module
        except DecodeError:
            continue
        roots = {c.id: each.name for c in module.computations for each in c.instructions if each.id == c.root_id}
        for each in (each for computation in module.computations for each in computation.instructions):
            if each.opcode == "async-start" and each.called and each.called[0] in roots:
                starts[module.name][roots[each.called[0]]] = each.name
    return starts
