"""Checks the keys and values of a cluster that a user gave. Presets skip this, and so never import pydantic."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from cost_models._cluster import Cluster, Correction
from cost_models._hardware import GPUS, NICS, gpu_named, nic_named
from cost_models._numbers import BYTE_UNITS, parse_number
from cost_models._placement import OPS
from cost_models.errors import CostModelError

KEYS = {each.name: each for each in fields(Cluster)}
_FILE_KEYS = [*KEYS, "extends", "format_version"]
_CORRECTION_KEYS = [each.name for each in fields(Correction)]
_Microseconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


def checked_values(values: Mapping[str, object], place: str | Callable[[str], str]) -> dict[str, Any]:
    """Typed values under canonical keys. One error lists every fault; `place` says where a key stands."""
    checked: dict[str, Any] = {}
    faults = []
    for spelling, value in values.items():
        key = canonical_key(spelling)
        try:
            if key in checked:
                raise ValueError("is given twice")
            checked[key] = _checked(key, value)
        except ValueError as error:
            faults.append(f"{place if isinstance(place, str) else place(spelling)}: {spelling}: {_cause(error)}")
    if faults:
        raise CostModelError("\n".join(faults))
    return checked


def canonical_key(spelling: object) -> str:
    return re.sub(r"[\s-]+", "_", str(spelling).strip().lower())


def suggestion(word: str, choices: Iterable[str]) -> str:
    """`; did you mean X?`, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    word = word.lower()[:100]
    close = difflib.get_close_matches(word, by_lower_case, n=1) or [each for each in by_lower_case if word in each]
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""


def resembles_key(line: str) -> bool:
    """Whether the line begins with something like a key, or sets one, and so is no title or log line."""
    if line.lstrip().startswith("#"):
        return False
    words = re.findall(r"^\W*(\w[\w-]*)", line[:200]) + re.findall(r"(\w[\w-]*)\W?\s+=\s", line[:200])
    return any(difflib.get_close_matches(canonical_key(word), _FILE_KEYS, n=1, cutoff=0.8) for word in words)


def _checked(key: str, value: object) -> Any:
    if key not in KEYS:
        raise ValueError(f"not a key of a cluster{suggestion(key, _FILE_KEYS)}")
    if key == "gpu":
        return _named(value, gpu_named, GPUS)
    if key == "nic":
        return _named(value, nic_named, NICS)
    if key == "custom_call_us":
        return _custom_calls(value)
    if isinstance(value, bool) and KEYS[key].type != "bool":
        raise ValueError(f"cannot be {str(value).lower()}")
    if key == "memory_gib" and isinstance(value, str) and value.strip()[-1:].isalpha():
        value = parse_number(value, ".", BYTE_UNITS) / 2**30
    if key == "corrections":
        return _corrections(value)
    return _adapter(key).validate_python(value.strip() if isinstance(value, str) else value)


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    bounded: Any = Annotated[get_type_hints(Cluster)[key], Field(**KEYS[key].metadata)]
    return TypeAdapter(bounded)


def _named(value: object, recognize: Callable[[str], str | None], known: Iterable[str]) -> str:
    name = recognize(value) if isinstance(value, str) else None
    if name is None:
        raise ValueError(f"{value!r} is not one of {', '.join(known)}; name the nearest, and set the keys that differ")
    return name


def _custom_calls(value: object) -> tuple[tuple[str, float], ...]:
    for target in value if isinstance(value, dict) else ():
        if canonical_key(target) in _FILE_KEYS:
            raise ValueError(f"{target} is a key of the cluster; move it above [custom_call_us]")
    return tuple(TypeAdapter(dict[str, _Microseconds]).validate_python(value).items())


def _corrections(value: object) -> tuple[Correction, ...]:
    if isinstance(value, list):
        value = [{canonical_key(k): v for k, v in each.items()} if isinstance(each, dict) else each for each in value]
        for key in (key for each in value if isinstance(each, dict) for key in each if key not in _CORRECTION_KEYS):
            raise ValueError(f"{key} is not a key of a correction{suggestion(key, _CORRECTION_KEYS)}")
    corrections: tuple[Correction, ...] = _adapter("corrections").validate_python(value)
    for number, each in enumerate(corrections, 1):
        if each.op not in OPS:
            raise ValueError(f"entry {number}: op must be one of {', '.join(OPS)}")
        if not each.factors or len(each.factors) != len(each.size_bytes):
            raise ValueError(f"entry {number}: size_bytes and factors must have the same length, of at least 1")
        if not all(0 < low < high for low, high in pairwise((*each.size_bytes, 1 << 60))):
            raise ValueError(f"entry {number}: size_bytes must be positive and rising")
        if not all(1e-6 <= factor <= 1e6 for factor in each.factors):
            raise ValueError(f"entry {number}: factors must lie between 1e-6 and 1e6")
    return corrections


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    inside = "".join(f"entry {step + 1}: " if isinstance(step, int) else f"{step}: " for step in first["loc"])
    given = "" if first["type"] == "missing" else f" (given: {str(first['input'])[:60]})"
    return f"{inside}{first['msg'].removeprefix('Input ')}{given}"
