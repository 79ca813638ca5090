"""Spells the fields of an `HloInstructionProto` as HLO text spells its attributes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from autoreorder.hlo import proto_schema
from autoreorder.hlo.opcodes import COLLECTIVES
from autoreorder.hlo.proto_schema import MESSAGES
from autoreorder.hlo.syntax import BRACKETED, NAME, quote

Attributes = dict[str, str]

_IS_BRACKETED = re.compile(BRACKETED).fullmatch
_IS_NAME = re.compile(NAME).fullmatch
_TILED_SHARDING = 3

# A proto leaves out zeros and empty lists that text spells.
_DEFAULTS: dict[str, Attributes] = {
    "get-tuple-element": {"index": "0"},
    "fft": {"fft_type": "FFT"},
    "broadcast": {"dimensions": "{}"},
    "reduce": {"dimensions": "{}"},
    "gather": {"offset_dims": "{}", "collapsed_slice_dims": "{}", "start_index_map": "{}", "index_vector_dim": "0"},
    "scatter": {
        "update_window_dims": "{}",
        "inserted_window_dims": "{}",
        "scatter_dims_to_operand_dims": "{}",
        "index_vector_dim": "0",
    },
    **{
        opcode + suffix: {"source_target_pairs" if opcode == "collective-permute" else "replica_groups": "{}"}
        for opcode in COLLECTIVES
        for suffix in ("", "-start")
    },
}
# Values that a proto spells and text leaves out.
_UNSPOKEN = {
    ("api_version", "API_VERSION_ORIGINAL"),
    ("async_execution_thread", '"main"'),
    ("batch_group_count", "1"),
    ("feature_group_count", "1"),
}
_RENAMED = {
    ("iota", "dimensions"): "iota_dimension",
    ("collective-permute", "dynamic_slice_sizes"): "slice_sizes",
    ("collective-permute-start", "dynamic_slice_sizes"): "slice_sizes",
}


def attributes_of(message: Any, payloads: Sequence[bytes]) -> Attributes:
    """All but callees and control edges. Raises ValueError or DecodeError."""
    opcode = message.opcode
    found = dict(_DEFAULTS.get(opcode, ()))
    for field, value in message.ListFields():
        if not (name := _SPELLED_FIELDS.get(field)):
            continue
        if spell := _VALUES.get(name):
            spelled = spell(value)
            if spelled and (name, spelled) not in _UNSPOKEN:
                key = _RENAMED.get((opcode, name), name)
                found[key] = spelled.strip("{}") if key == "iota_dimension" else spelled
        elif spell_several := _SEVERAL.get(name):
            found.update(spell_several(value))
        elif name == "backend_config_payload" and (config := _backend_config(_payload(value, payloads))):
            found["backend_config"] = config
    return found


def string_map(message: Any) -> str:
    """Sorted, because a proto's map has no order."""
    if not message.entries:
        return ""
    entries = sorted((entry.key, entry.value) for entry in message.entries if _IS_NAME(entry.key))
    return _braced(f"{key}={_bare_or_quoted(value)}" for key, value in entries) if entries else ""


def aliasing(entries: Iterable[Any]) -> str:
    kinds = {1: ", may-alias", 2: ", must-alias"}
    pairs = (f"{_braced(e.output_index)}: ({e.number}, {_braced(e.index)}{kinds.get(e.kind, '')})" for e in entries)
    return _braced(pairs, ", ")


def _braced(items: Iterable[object], separator: str = ",") -> str:
    return f"{{{separator.join(map(str, items))}}}"


def _bare_or_quoted(value: str) -> str:
    return value if value.startswith("{") and _IS_BRACKETED(value) else quote(value)


def _word(value: str) -> str:
    return value if _IS_NAME(value) else quote(value)


def _flag(value: bool) -> str:
    return "true" if value else ""


def _enum(names: Sequence[str]) -> Callable[[int], str]:
    return lambda number: names[number] if 0 <= number < len(names) else str(number)


def _payload(payload: Any, payloads: Sequence[bytes]) -> bytes:
    if not payload.HasField("id"):
        return bytes(payload.value)
    if not 0 <= payload.id < len(payloads):
        raise ValueError(f"its backend config is payload {payload.id}, but the module has {len(payloads)}")
    return payloads[int(payload.id)]


@lru_cache(maxsize=1 << 10)
def _backend_config(data: bytes) -> str:
    return _bare_or_quoted(data.decode(errors="replace")) if data else ""


def _metadata(message: Any) -> str:
    fields = [f"{_METADATA_KEYS[f]}={quote(v) if type(v) is str else v}" for f, v in message.ListFields()]
    return f"{{{' '.join(fields)}}}" if fields else ""


def _sharding(message: Any) -> str:
    """Only whether and how an array is cut, which tells a module that is not yet partitioned."""
    if message.HasField("named"):
        mesh = message.named.mesh
        return f"{{{_mesh(mesh)}, [{', '.join(_axes(mesh, each.axes) for each in message.named.dimensions)}]}}"
    return f"{{devices=[{','.join(map(str, message.tiles))}]}}" if message.type == _TILED_SHARDING else ""


def _slices(slices: Iterable[Any]) -> str:
    is_strided = any(each.stride != 1 for each in slices)
    return _braced((f"[{s.start}:{s.limit}" + (f":{s.stride}]" if is_strided else "]") for s in slices), ", ")


def _padding(message: Any) -> str:
    has_interior = any(each.interior for each in message.dimensions)
    return "x".join(f"{d.low}_{d.high}" + (f"_{d.interior}" if has_interior else "") for d in message.dimensions)


def _window(message: Any) -> str:
    parts = []
    for key, usual in (("size", ""), ("stride", "1"), ("pad", "0_0"), ("lhs_dilate", "1"), ("rhs_dilate", "1"),
                       ("rhs_reversal", "0")):  # fmt: skip
        values = [
            f"{each.padding_low}_{each.padding_high}" if key == "pad" else str(int(getattr(each, key)))
            for each in message.dimensions
        ]
        if any(value != usual for value in values):
            parts.append(f"{key}={'x'.join(values)}")
    return _braced(parts, " ") if parts else ""


def _dimension_labels(numbers: Any) -> str:
    def labels(letters: str, first: int, second: int, spatial: Sequence[int]) -> str:
        places = [(first, letters[0]), (second, letters[1]), *((axis, str(i)) for i, axis in enumerate(spatial))]
        return "".join(label for _, label in sorted(places))

    given = labels("bf", numbers.input_batch, numbers.input_feature, numbers.input_spatial)
    kernel = labels("io", numbers.kernel_input, numbers.kernel_output, numbers.kernel_spatial)
    return f"{given}_{kernel}->{labels('bf', numbers.output_batch, numbers.output_feature, numbers.output_spatial)}"


def _explicit_groups(groups: Iterable[Any]) -> str:
    return _braced(_braced(group.ids) for group in groups)


def _iota(message: Any) -> str:
    is_transposed = list(message.transpose) != sorted(message.transpose)
    return f"[{','.join(map(str, message.reshape))}]" + f"T({','.join(map(str, message.transpose))})" * is_transposed


def _iota_groups(message: Any) -> str:
    return f"[{message.group_count},{message.group_size}]<={_iota(message)}"


@lru_cache(maxsize=256)
def _listed_groups(data: bytes) -> str:
    listed = MESSAGES["ListedGroups"].FromString(data)
    return _iota_groups(listed.iota) if listed.HasField("iota") else _explicit_groups(listed.groups)


def _mesh(mesh: Any) -> str:
    axes = ",".join(f"'{name}'={axis.size}" for name, axis in zip(_axis_names(mesh), mesh.axes, strict=True))
    ids = _iota(mesh.iota) if mesh.iota.reshape else ",".join(map(str, mesh.device_ids))
    return f"mesh[{axes}], device_ids=({ids})" if ids else f"mesh[{axes}]"


def _axis_names(mesh: Any) -> list[str]:
    return [axis.name if _IS_NAME(axis.name) else f"axis_{i}" for i, axis in enumerate(mesh.axes)]


def _axes(mesh: Any, axes: Sequence[Any]) -> str:
    names = _axis_names(mesh)
    if not all(0 <= axis.index < len(names) for axis in axes):
        raise ValueError("it names an axis that its mesh lacks")
    return _braced(
        f"'{names[axis.index]}'" + (f":({axis.part.pre_size}){axis.part.size}" if axis.HasField("part") else "")
        for axis in axes
    )


def _each_field(message: Any) -> Attributes:
    """For a message whose fields are attributes of their own."""
    found = {}
    for field, value in message.ListFields():
        if field.message_type:
            found.update(_each_field(value))
        else:
            found[field.name] = str(value).lower() if isinstance(value, int) else _braced(value)
    return found


def _precision(message: Any) -> Attributes:
    found = {}
    if any(message.operand_precision):
        found["operand_precision"] = _braced(map(_enum(proto_schema.PRECISIONS), message.operand_precision))
    if message.algorithm:
        found["algorithm"] = _enum(proto_schema.DOT_ALGORITHMS)(message.algorithm)
    return found


# Fields that are one attribute of the same name. The empty string leaves the attribute out.
_VALUES: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("batch_group_count", "exponent_bits", "feature_group_count", "index", "k", "mantissa_bits"), str),
    **dict.fromkeys(("dimensions", "dynamic_slice_sizes", "fft_length", "slice_sizes"), _braced),
    **dict.fromkeys(("async_execution_thread", "custom_call_target"), quote),
    **dict.fromkeys(("direction", "kind"), _word),
    **dict.fromkeys(("custom_call_has_side_effect", "indices_are_sorted", "is_composite"), _flag),
    **dict.fromkeys(("is_host_transfer", "is_stable", "largest", "unique_indices", "use_global_device_ids"), _flag),
    "api_version": _enum(proto_schema.API_VERSIONS),
    "backend_config": _backend_config,
    "channel_id": lambda channel: str(channel) if channel > 0 else "",
    "dim_labels": _dimension_labels,
    "fft_type": _enum(proto_schema.FFT_TYPES),
    "frontend_attributes": string_map,
    "metadata": _metadata,
    "output_to_operand_aliasing": aliasing,
    "padding": _padding,
    "replica_groups": _explicit_groups,
    "schedule": _enum(proto_schema.SCHEDULE_HINTS),
    "sharding": _sharding,
    "slice": _slices,
    "source_target_pairs": lambda pairs: _braced(f"{{{pair.source},{pair.target}}}" for pair in pairs),
    "window": _window,
}
_SEVERAL: dict[str, Callable[[Any], Attributes]] = {
    **dict.fromkeys(("cholesky", "dot", "gather", "ragged_dot", "scatter", "triangular_solve"), _each_field),
    "iota_groups": lambda groups: {"replica_groups": _iota_groups(groups)},
    "listed_groups": lambda groups: {"replica_groups": _listed_groups(groups)},
    "mesh_groups": lambda groups: {"replica_groups": f"{_mesh(groups.mesh)} {_axes(groups.mesh, groups.axes)}"},
    "precision": _precision,
}
# Asking protobuf for a field's name, or for a field that nothing holds, is slow.
_METADATA_KEYS = {field: field.name for field in MESSAGES["Metadata"].DESCRIPTOR.fields}
_SPELLED_FIELDS = {
    field: field.name if field.name in (*_VALUES, *_SEVERAL, "backend_config_payload") else ""
    for field in MESSAGES["Instruction"].DESCRIPTOR.fields
}
