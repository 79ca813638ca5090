"""Builds profiles and traces in their binary forms."""

from autoreorder.durations import pgle
from autoreorder.durations.traces import xplane
from autoreorder.protobuf import message_classes

PGLE, XPLANE = message_classes(pgle._SCHEMA), message_classes(xplane._SCHEMA)
_STATS = {"hlo_op": 1, "hlo_module": 2, "scope_range_id": 3}


def binary_profile(**costs_us):
    return PGLE["Profile"](costs=[{"name": name, "cost_us": us} for name, us in costs_us.items()]).SerializeToString()


def plane(name, events, line="Stream #1"):
    """Each event is (module, instruction, kernel, scope or None, microseconds), and maybe its start."""
    kernels = sorted({event[2] for event in events})
    return {
        "name": name,
        "stats": [{"key": key, "value": {"name": stat.encode()}} for stat, key in _STATS.items()],
        "events": [{"key": key, "value": {"name": kernel.encode()}} for key, kernel in enumerate(kernels)],
        "lines": [{"name": line, "events": [_event(kernels.index(event[2]), *event) for event in events]}],
    }


def _event(key, module, instruction, _, scope, us, start_us=0):
    stats = [{"id": 1, "text": instruction.encode()}, {"id": 2, "text": module.encode()}]
    stats += [{"id": 3, "signed": scope}] * (scope is not None)
    return {"id": key, "offset_ps": round(start_us * 10**6), "duration_ps": round(us * 10**6), "stats": stats}


def metadata_plane(module, start, inner):
    computations = [
        {"id": 1, "root_id": 5, "instructions": [{"name": inner, "id": 5}]},
        {"id": 2, "instructions": [{"name": start, "opcode": "async-start", "id": 6, "called": [1]}]},
    ]
    data = XPLANE["Hlo"](module={"name": module, "computations": computations}).SerializeToString()
    return {"name": "/host:metadata", "events": [{"key": 1, "value": {"stats": [{"data": data}]}}]}


def xspace(*planes):
    return XPLANE["Space"](planes=planes).SerializeToString()
