"""Cluster files and presets: TOML, each of which may extend another."""

from __future__ import annotations

import os
import sys
import tomllib
from dataclasses import asdict
from functools import cache
from importlib import resources
from pathlib import Path

from cost_models.cluster import TABLE_KEYS, Cluster, overlaid, values_of
from cost_models.errors import CostModelError
from cost_models.text import decode_text

DEFAULT_CLUSTER = "dgx-h100"
MAX_EXTENDS_DEPTH = 32
_PRESETS = resources.files("cost_models") / "presets"


def load_cluster(name_or_path: str | os.PathLike[str] | Cluster = DEFAULT_CLUSTER) -> Cluster:
    """A preset by its name, or else a cluster file. Raises CostModelError."""
    if isinstance(name_or_path, Cluster):
        return name_or_path
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"a cluster is a preset's name, a path or a Cluster, not {type(name_or_path).__name__}")
    return _load(os.fspath(name_or_path), Path(), (), "")


@cache
def preset_names() -> tuple[str, ...]:
    names = (entry.name for entry in _PRESETS.iterdir())
    return tuple(sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml")))


@cache
def _preset(name: str) -> Cluster:
    table = tomllib.loads(_PRESETS.joinpath(f"{name}.toml").read_text(encoding="utf-8"))
    base = values_of(_preset(table.pop("extends"))) if "extends" in table else {}
    return Cluster(**overlaid(base, table | {"name": name}))


def _load(reference: str, folder: Path, extended_by: tuple[str, ...], place: str) -> Cluster:
    if (preset := reference.strip().lower()) in preset_names():
        return _preset(preset)
    from cost_models.toml_files import suggestion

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
    from cost_models.cluster_validation import file_model

    source = "standard input" if path == "-" else path
    text = _read(path, source)
    file = file_model(Cluster).from_text(text, source)
    own = {"name": Path(source).name.split(".toml")[0], "description": ""} | file.changes()
    if file.extends is not None:
        base = _load(file.extends, Path(path).parent, chain, f"{file.place('extends', text, source)}: extends: ")
        return Cluster(**overlaid(values_of(base), own))
    if "gpu" not in own:
        raise CostModelError(f'{source}: a cluster file needs `gpu`, or a base such as extends = "{DEFAULT_CLUSTER}"')
    return Cluster(**overlaid({}, {"nic": "InfiniBand"} | own))


def _read(path: str, source: str) -> str:
    from xopen import xopen

    from cost_models.toml_files import MAX_CHARACTERS

    try:
        with xopen(sys.stdin.buffer if path == "-" else path, "rb", threads=0) as file:
            data = file.read(4 * MAX_CHARACTERS + 8)  # past the limit in every encoding
    except Exception as error:  # each codec of compression has an exception of its own
        raise CostModelError(f"{source}: cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if not (text := decode_text(data)):
        raise CostModelError(f"{source}: empty, binary or in an unknown encoding; save the cluster as UTF-8 text")
    return text


def format_cluster(cluster: Cluster) -> str:
    """A cluster file that stands alone, with every figure written out."""
    import tomli_w

    from cost_models.toml_files import FORMAT_VERSION

    values = asdict(cluster) | {key: dict(getattr(cluster, key)) for key in TABLE_KEYS}
    corrections = values.pop("corrections")
    text = tomli_w.dumps({"format_version": FORMAT_VERSION} | {key: each for key, each in values.items() if each != {}})
    return text + "".join(f"\n[[corrections]]\n{tomli_w.dumps(each)}" for each in corrections)
