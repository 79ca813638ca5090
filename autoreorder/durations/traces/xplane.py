"""Reads the profiler's `.xplane.pb`: when each instruction ran on each GPU."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from autoreorder.durations.pgle import MAX_DURATION_US
from autoreorder.durations.recording import Recording, TraceEvent, Track, mean_costs_us
from autoreorder.errors import InputError
from autoreorder.protobuf import DecodeError, message_classes

# From xplane.proto and hlo.proto.
_SCHEMA = {
    "Space": "repeated Plane planes = 1",
    "Plane": """
        string name = 2; repeated Line lines = 3; repeated Entry events = 4; repeated Entry stats = 5;
        repeated Stat facts = 6""",
    "Entry": "int64 key = 1; Metadata value = 2",
    "Metadata": "bytes name = 2; repeated Stat stats = 5",
    "Line": "string name = 2; int64 timestamp_ns = 3; repeated Event events = 4",
    "Event": "int64 id = 1; int64 offset_ps = 2; int64 duration_ps = 3; repeated Stat stats = 4",
    "Stat": "int64 id = 1; uint64 unsigned = 3; int64 signed = 4; bytes text = 5; bytes data = 6; uint64 reference = 7",
    "Hlo": "Module module = 1",
    "Module": "string name = 1; repeated Computation computations = 3; int64 id = 5",
    "Computation": "repeated Instruction instructions = 2; int64 id = 5; int64 root_id = 6",
    "Instruction": "string name = 1; string opcode = 2; int64 id = 35; repeated int64 called = 38",
}
_WANTED_STATS = ("hlo_op", "hlo_module", "program_id", "scope_range_id", "cuda_graph_id", "run_id", "device_ordinal")

Planes = Any


class _Kernel(NamedTuple):
    start_ns: int
    duration_ps: int
    name: str
    instruction: str
    scope: object  # the same for the kernels of one run of an instruction; None if the trace does not say
    step: object  # the same for one run of the program; None likewise


@cache
def _classes() -> dict[str, Any]:
    return message_classes(_SCHEMA)


def parse_planes(data: bytes, source: str) -> Planes:
    try:
        planes = _classes()["Space"].FromString(data).planes
    except DecodeError:
        planes = []
    if not any(plane.name.startswith(("/device:", "/host:")) for plane in planes):
        raise InputError(f"{source}: neither a PGLE profile nor an .xplane.pb trace, or else truncated or damaged")
    if any(plane.name.startswith("/device:TPU") for plane in planes):
        raise InputError(f"{source}: a TPU trace; a trace from a GPU is needed")
    return planes


def recordings(planes: Planes, source: str) -> list[Recording]:
    """`planes` may come from several hosts of one job."""
    # The host's events also name instructions, but beside a GPU they time only the launch.
    timed = [plane for plane in planes if plane.name.startswith("/device:GPU")] or planes
    programs: dict[tuple[str, str], dict[object, list[_Kernel]]] = defaultdict(lambda: defaultdict(list))
    for number, plane in enumerate(timed):
        for kernel, stats in _kernels(plane, source):
            program = str(stats.get("hlo_module", "")), str(stats.get("program_id", ""))
            programs[program][number, stats.get("device_ordinal")].append(kernel)
    if not programs:
        raise InputError(f"{source}: the trace holds no XLA kernel; trace a whole step, and wait for its result")
    starts, found = _async_starts(planes), []
    for (module, program_id), devices in programs.items():
        tracks = tuple(map(_track, devices.values()))
        events = [event for track in tracks for part in track.parts for event in part]
        has_times = len({event.start_ns for event in events}) > 1 or len(events) == 1
        costs_us, timed_tracks = mean_costs_us(events), tracks if has_times else ()
        found.append(Recording(module, costs_us, starts.get(module, {}), timed_tracks, program_id, is_in_place=True))
    return found


def gpu_name(planes: Planes) -> str:
    for plane in planes:
        strings = _strings(plane)
        for fact in plane.facts:
            if strings.get(fact.id) == "gpu_device_name":
                return str(_value(fact, strings))
    return ""


def embedded_module(planes: Planes, recording: Recording) -> bytes | None:
    """The proto of the module that ran. Of several with its name, the one with its number."""
    named = [(module, data) for module, data in _embedded(planes) if module.name == recording.owner]
    return max(named, key=lambda each: str(each[0].id) == recording.program_id)[1] if named else None


def _track(kernels: list[_Kernel]) -> Track:
    steps = defaultdict(list)
    for kernel in sorted(kernels, key=lambda each: each.start_ns):
        steps[kernel.step].append(kernel)
    return Track(tuple(tuple(sorted(map(_event, _runs(step)))) for step in steps.values()), None not in steps)


def _runs(kernels: list[_Kernel]) -> Iterator[list[_Kernel]]:
    """The kernels of each run of each instruction."""
    by_instruction = defaultdict(list)
    for kernel in kernels:
        by_instruction[kernel.instruction].append(kernel)
    for own in by_instruction.values():
        yield from _by_scope(own) if all(each.scope is not None for each in own) else _by_repetition(own)


def _by_scope(kernels: list[_Kernel]) -> Iterable[list[_Kernel]]:
    scopes = defaultdict(list)
    for kernel in kernels:
        scopes[kernel.scope].append(kernel)
    return scopes.values()


def _by_repetition(kernels: list[_Kernel]) -> Iterable[list[_Kernel]]:
    """An instruction's rarest kernel is taken to run once in each of its runs."""
    runs = min(Counter(each.name for each in kernels).values())
    return [kernels[len(kernels) * at // runs : len(kernels) * (at + 1) // runs] for at in range(runs)]


def _event(kernels: list[_Kernel]) -> TraceEvent:
    end_ns = max(each.start_ns + each.duration_ps // 1000 for each in kernels)
    return TraceEvent(
        kernels[0].start_ns, end_ns, kernels[0].instruction, sum(each.duration_ps for each in kernels) / 1000
    )


def _kernels(plane: Any, source: str) -> Iterator[tuple[_Kernel, dict[str, object]]]:
    for start_ns, duration_ps, kernel, stats in _events(plane):
        name = str(stats["hlo_op"])
        if not 0 <= duration_ps <= MAX_DURATION_US * 1e6:
            cause = "negative" if duration_ps < 0 else f"above the limit of {MAX_DURATION_US:g} us"
            raise InputError(f"{source}: {plane.name}: {name}: the duration {duration_ps} ps is {cause}")
        in_graph = name.startswith("command_buffer")  # then only the kernel's own name tells which it is
        scope = None if in_graph or stats.get("cuda_graph_id") else stats.get("scope_range_id")
        yield _Kernel(start_ns, duration_ps, kernel, kernel if in_graph else name, scope, stats.get("run_id")), stats


def _events(plane: Any) -> Iterator[tuple[int, int, str, dict[str, object]]]:
    strings = _strings(plane)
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
                yield line.timestamp_ns + event.offset_ps // 1000, event.duration_ps, kernel, stats


def _strings(plane: Any) -> dict[int, str]:
    return {entry.key: entry.value.name.decode(errors="replace") for entry in plane.stats}


def _value(stat: Any, strings: dict[int, str]) -> object:
    if stat.HasField("reference"):
        return strings.get(stat.reference, "")
    return stat.text.decode(errors="replace") if stat.HasField("text") else stat.unsigned or stat.signed


def _embedded(planes: Planes) -> Iterator[tuple[Any, bytes]]:
    stats = (entry.value.stats for plane in planes if plane.name == "/host:metadata" for entry in plane.events)
    for data in dict.fromkeys(stat.data for each in stats for stat in each if stat.data):
        try:
            yield _classes()["Hlo"].FromString(data).module, data
        except DecodeError:
            continue


def _async_starts(planes: Planes) -> dict[str, dict[str, str]]:
    """For each module that the trace embeds, the start around each wrapped instruction, which sugared text hides."""
    starts: dict[str, dict[str, str]] = defaultdict(dict)
    for module, _ in _embedded(planes):
        roots = {c.id: each.name for c in module.computations for each in c.instructions if each.id == c.root_id}
        for each in (each for computation in module.computations for each in computation.instructions):
            if each.opcode == "async-start" and each.called and each.called[0] in roots:
                starts[module.name][roots[each.called[0]]] = each.name
    return starts
