"""What a sweep is asked to cover, and the TOML file that says so."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from importlib import resources
from pathlib import Path
from typing import Any

from autoreorder import files
from autoreorder.api import DEFAULT_CLUSTER
from autoreorder.errors import InputError, as_input_error
from autoreorder.pipeline import parse_memory_limit
from autoreorder.solvers.options import EFFORTS
from cost_models._cluster_files import _check_version, _parse, preset_names
from cost_models._cluster_validation import canonical_key, checked_values, suggestion

_NOT_AXES = ("name", "description", "custom_call_us", "corrections")
_SIZES_OF_A_JOB = ("nodes", "num_nodes", "gpus", "num_gpus", "devices", "num_devices")
_SINGULARS = {"module": "modules", "profile": "profiles", "cluster": "clusters", "memory_limit": "memory_limits"}

Value = str | float | bool


@dataclass(frozen=True)
class Settings:
    """Each field is a key of a sweep file."""

    modules: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()  # none, or one for each module
    profile_cluster: str = ""  # where they were recorded; empty: on the first cluster
    keep_kernel_times: bool = False
    clusters: tuple[str, ...] = (DEFAULT_CLUSTER,)
    vary: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    memory_limits: tuple[str, ...] = ("input",)
    effort: str = "normal"


_KEYS = ("format_version", *(each.name for each in fields(Settings)))


def preset_path(name: str) -> str:
    folder = Path(str(resources.files("autoreorder.configs"))) / "sweeps"
    presets = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    if name.strip().lower() not in presets:
        raise InputError(f"{name}: not a sweep preset; they are {', '.join(presets)}")
    return str(presets[name.strip().lower()])


def parse_vary(flags: Iterable[str]) -> dict[str, tuple[Value, ...]]:
    """Of `--vary KEY=V1,V2`."""
    pairs = []
    for flag in flags:
        key, equals, listed = flag.partition("=")
        if not equals:
            raise InputError(f"--vary {flag}: write KEY=V1,V2, such as nic_gbit_per_gpu=100,400")
        values = [each for each in listed.split("," if "," in listed else ";") if each.strip()]
        if any(re.match(r"0\d", each) for each in values):
            raise InputError(f"--vary {flag}: commas part the values, so write 1000 and not 1,000")
        pairs.append((key, values))
    return _axes(pairs, lambda _: "--vary")


def parse_memory_limits(flags: Iterable[str]) -> tuple[str, ...]:
    """A comma parts limits only where each ends in a unit or is a word: `37,5GB` is no list."""
    found = []
    for flag in flags:
        parts = flag.split(",")
        found += parts if all(re.search("[a-z]", each.lower()) for each in parts) else [flag]
    return _limits(found)


def _limits(limits: Iterable[str]) -> tuple[str, ...]:
    by_size: dict[int | None, str] = {}
    for limit in map(str.strip, limits):
        by_size.setdefault(parse_memory_limit(limit), limit.lower() if limit.isalpha() else limit)
    return tuple(by_size.values())


@as_input_error()
def _axes(pairs: Iterable[tuple[str, object]], place: Callable[[str], str]) -> dict[str, tuple[Value, ...]]:
    axes: dict[str, tuple[Value, ...]] = {}
    for spelling, given in pairs:
        key, values, where = canonical_key(spelling), given if isinstance(given, list) else [given], place(spelling)
        if key in axes:
            raise InputError(f"{where}: {key} is varied twice")
        if _SINGULARS.get(key, key) in _KEYS:
            raise InputError(f"{where}: {key} is no key of a cluster; give it as a flag of its own, or above [vary]")
        if key in _SIZES_OF_A_JOB:
            raise InputError(f"{where}: {key}: a dump fixes the device count, so give one module for each count")
        if key in _NOT_AXES or not values:
            raise InputError(f"{where}: {key} {'cannot be varied' if values else 'has no values'}")
        axes[key] = tuple(dict.fromkeys(checked_values({key: value}, where)[key] for value in values))
    return axes


@as_input_error()
def read_settings(path: str) -> Settings:
    """Paths in the file are relative to its folder."""
    source, text = files.display_name(path), files.read_text(path)

    def place(key: str) -> str:
        found = re.search(rf"(?im)^[ \t\[\"']*{re.escape(key)}(?![\w-])", text)
        return f"{source}:{text.count(chr(10), 0, found.start()) + 1}" if found else source

    _refuse_broken_keys(text, source)
    table: dict[str, tuple[str, Any]] = {}
    for spelling, value in _parse(text, source).items():
        key = _SINGULARS.get(canonical_key(spelling), canonical_key(spelling))
        if key in table:
            raise InputError(f"{place(spelling)}: {key} is given twice")
        table[key] = spelling, value
    _check_version(table.pop("format_version", ("", 1))[1], place("format_version"))
    values = {}
    for key, (spelling, value) in table.items():
        if key == "vary" and isinstance(value, dict):
            values[key] = _axes(value.items(), place)
            continue
        try:
            values[key] = _checked(key, value, os.path.dirname(path))
        except InputError as error:
            raise InputError(f"{place(spelling)}: {spelling}: {error}") from None
    return Settings(**values)  # type: ignore[arg-type]


def _refuse_broken_keys(text: str, source: str) -> None:
    """The reader skips a title or a log line, and must not take `effort: low` for one."""
    names = "|".join((*_KEYS, *_SINGULARS))
    if found := re.search(rf"(?im)^[ \t]*({names})(?![\w.-])[ \t]*[^= \t\n]", text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{source}:{line}: not valid TOML: {found[1]} must be followed by =, and a title begun with #")


def _checked(key: str, value: object, folder: str) -> Any:
    if key not in _KEYS:
        hint = suggestion(key, _KEYS) or f"; the keys are {', '.join(_KEYS)}"
        with suppress(InputError):
            _axes([(key, value)], str)
            hint = "; a key of a cluster belongs under [vary]"
        raise InputError(f"not a key of a sweep file{hint}")
    if key == "vary":
        raise InputError("must be a table: a line [vary], then lines such as nic_gbit_per_gpu = [100, 400]")
    if key == "keep_kernel_times":
        if not isinstance(value, bool):
            raise InputError("must be true or false")
        return value
    words = _words(key, value)
    if key == "effort":
        if words[0].lower() not in EFFORTS:
            raise InputError(f"must be one of {', '.join(EFFORTS)}, not {words[0]!r}")
        return words[0].lower()
    if key == "memory_limits":
        return _limits(words)
    paths = tuple(
        word if "cluster" in key and word.lower() in preset_names() else os.path.join(folder, os.path.expanduser(word))
        for word in words
    )
    return paths[0] if key == "profile_cluster" else paths


def _words(key: str, value: object) -> list[str]:
    takes_many = key in _SINGULARS.values()
    listed = value if isinstance(value, list) and takes_many else [value]
    types = (str, int, float) if key == "memory_limits" else (str,)
    if not listed or not all(type(each) in types and str(each).strip() and str(each).isprintable() for each in listed):
        wanted = "text in quotes" + ", or a list of such" * takes_many
        hint = "; in a path, write / for \\" * ("\\" in repr(value))
        raise InputError(f"must be {wanted}, not {repr(value)[:60]}{hint}")
    return [f"{each:.17g}" if isinstance(each, float) else str(each).strip() for each in listed]
