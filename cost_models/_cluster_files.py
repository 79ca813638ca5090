"""Cluster files and presets: TOML, each of which may extend another."""

from __future__ import annotations

import json
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from cost_models import _files
from cost_models._cluster import Cluster, overlaid, values_of
from cost_models.errors import CostModelError

DEFAULT_CLUSTER = "dgx-h100"
FORMAT_VERSION = 1
MAX_CLUSTER_FILE_CHARACTERS = 1 << 22
MAX_EXTENDS_DEPTH = 32
_HEADER_KEYS = ("extends", "format_version")
_TYPOGRAPHY = str.maketrans("\u00a0\u201c\u201d", ' ""')
_TOML_LINE = re.compile(r"""[^\w#]*+[\w.-]++\s*+=|\s*+(?:["']|\[+[\w ]++\]+\s*+$|[\d.,\s]*+\]\s*+$)""")
_MOST_LINES_AROUND = 200
_PRESET_PACKAGE = "autoreorder.configs"


def load_cluster(name_or_path: _files.PathLike | Cluster = DEFAULT_CLUSTER) -> Cluster:
    """A preset by its name, or else a cluster file. Raises CostModelError."""
    if isinstance(name_or_path, Cluster):
        return name_or_path
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"a cluster is a preset's name, a path or a Cluster, not {type(name_or_path).__name__}")
    return _load(os.fspath(name_or_path), Path(), (), "")


@cache
def preset_names() -> tuple[str, ...]:
    names = (entry.name for entry in resources.files(_PRESET_PACKAGE).iterdir())
    return tuple(sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml")))


@cache
def _preset(name: str) -> Cluster:
    table = tomllib.loads(resources.files(_PRESET_PACKAGE).joinpath(f"{name}.toml").read_text(encoding="utf-8"))
    base = values_of(_preset(table.pop("extends"))) if "extends" in table else {}
    return Cluster(**overlaid(base, table | {"name": name}))


def _load(reference: str, folder: Path, extended_by: tuple[str, ...], place: str) -> Cluster:
    if (preset := reference.strip().lower()) in preset_names():
        return _preset(preset)
    from cost_models._cluster_validation import suggestion

    path = "-" if reference == "-" and not extended_by else os.path.join(folder, os.path.expanduser(reference))
    path = path.removeprefix(os.curdir + os.sep)
    if path != "-" and not os.path.exists(path):
        hint = suggestion(reference, preset_names()) or f"; the presets are {', '.join(preset_names())}"
        raise CostModelError(f"{place}{reference}: neither a cluster preset nor a file{hint}")
    if os.path.realpath(path) in extended_by:
        raise CostModelError(f"{place}{reference}: the files extend each other in a circle")
    if len(extended_by) >= MAX_EXTENDS_DEPTH:
        raise CostModelError(f"{place}{reference}: more than the limit of {MAX_EXTENDS_DEPTH} files extend each other")
    return _from_file(path, (*extended_by, os.path.realpath(path)))


def _from_file(path: str, chain: tuple[str, ...]) -> Cluster:
    from cost_models._cluster_validation import canonical_key, checked_values

    source, text = _files.display_name(path), _files.read_text(path)
    table = _parse(text, source)

    def place(key: str) -> str:
        found = re.search(rf"^[ \t\[\"']*{re.escape(key)}(?![\w-])", text, re.MULTILINE | re.IGNORECASE)
        return f"{source}:{text.count(chr(10), 0, found.start()) + 1}" if found else source

    header = {canonical_key(key): table.pop(key) for key in list(table) if canonical_key(key) in _HEADER_KEYS}
    _check_version(header.get("format_version", FORMAT_VERSION), place("format_version"))
    own = {"name": Path(source).name.split(".toml")[0], "description": ""} | checked_values(table, place)
    if "extends" not in header and "gpu" not in own:
        raise CostModelError(f'{source}: a cluster file needs `gpu`, or a base such as extends = "{DEFAULT_CLUSTER}"')
    if "extends" not in header:
        return Cluster(**overlaid({}, {"nic": "InfiniBand"} | own))
    if not isinstance(header["extends"], str) or "\0" in header["extends"]:
        raise CostModelError(f"{place('extends')}: extends: must be the name of one preset or file, in quotes")
    base = _load(header["extends"], Path(path).parent, chain, f"{place('extends')}: extends: ")
    return Cluster(**overlaid(values_of(base), own))


def _parse(text: str, source: str) -> dict[str, Any]:
    if len(text) > MAX_CLUSTER_FILE_CHARACTERS:
        raise CostModelError(f"{source}: longer than the limit of {MAX_CLUSTER_FILE_CHARACTERS:,} characters")
    try:
        with suppress(ValueError):
            return tomllib.loads(text)
        return tomllib.loads(_as_pasted(text))
    except RecursionError:
        raise CostModelError(f"{source}: not a cluster file: its brackets nest too deeply") from None
    except ValueError as error:
        at = re.search(r" \(at line (\d+), column \d+\)", str(error))
        if not at:
            raise CostModelError(f"{source}: not valid TOML: {error}") from None
        line = text.split("\n")[int(at[1]) - 1].strip()[:80]
        raise CostModelError(
            f"{source}:{at[1]}: not valid TOML: {str(error)[: at.start()]}: `{line}`. "
            'Write key = 1.5 or key = "text", with no unit, and begin a comment with #'
        ) from None


def _as_pasted(text: str) -> str:
    """Without what pasting adds: a title or log lines around the keys, typographic blanks and quotes, `True`."""
    from cost_models._cluster_validation import resembles_key

    text = re.sub(r"(?im)(=[ \t]*)(true|false)(?=[ \t]*(?:#|$))", lambda m: m[0].lower(), text.translate(_TYPOGRAPHY))
    lines = text.split("\n")
    inner = range(_MOST_LINES_AROUND, len(lines) - _MOST_LINES_AROUND)
    own = [at for at, line in enumerate(lines) if at in inner or _TOML_LINE.match(line) or resembles_key(line)]
    return "\n" * own[0] + "\n".join(lines[own[0] : own[-1] + 1]) if own else text


def _check_version(version: object, place: str) -> None:
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise CostModelError(f"{place}: format_version: must be a positive whole number, not {version!r}")
    if version > FORMAT_VERSION:
        raise CostModelError(
            f"{place}: format_version {version} is newer than {FORMAT_VERSION}, the newest that this release reads; "
            "upgrade autoreorder"
        )


def format_cluster(cluster: Cluster) -> str:
    """A cluster file that stands alone, with every figure written out."""
    values = values_of(cluster)
    custom_calls, corrections = values.pop("custom_call_us"), values.pop("corrections")
    lines = [f"format_version = {FORMAT_VERSION}", *(f"{key} = {_toml(value)}" for key, value in values.items())]
    if custom_calls:
        lines += ["", "[custom_call_us]", *(f"{_toml(target)} = {_toml(us)}" for target, us in custom_calls)]
    for correction in corrections:
        lines += ["", "[[corrections]]", *(f"{key} = {_toml(value)}" for key, value in asdict(correction).items())]
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    """For these types JSON's spelling is TOML's too, but for the one control character that JSON leaves bare."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
