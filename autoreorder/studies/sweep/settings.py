"""What a sweep is asked to cover, and the TOML file that says so."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_origin

from pydantic import AfterValidator, Field, StrictBool, ValidationInfo, create_model, field_validator

from autoreorder import files
from autoreorder.errors import InputError, as_input_error
from autoreorder.goal import MemoryLimit
from autoreorder.options import DEFAULT_CLUSTER, Keyword, Use, keywords
from autoreorder.options.values import parse_memory_limit
from autoreorder.studies.rows import Cell
from cost_models import Cluster, preset_names
from cost_models.cluster import cluster_values
from cost_models.toml_files import TomlFile

_NOT_AXES = ("name", "description", "custom_call_us", "corrections")
_SIZES_OF_A_JOB = ("nodes", "num_nodes", "gpus", "num_gpus", "devices", "num_devices")
_LISTS = ("modules", "profiles", "clusters", "memory_limits")
# Each holds one value for all points. The other options are the singulars of the lists.
_OPTIONS = {name: keyword for name, keyword in keywords(Use.OPTIMIZE).items() if f"{name}s" not in _LISTS}

_Words = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=1)]


class SweepSettings(TomlFile):
    """Each field is a key of a sweep file, and so is each option. The context of validation is the file's folder."""

    noun: ClassVar[str] = "a sweep file"
    synonyms: ClassVar[dict[str, str]] = {key.removesuffix("s"): key for key in _LISTS}

    modules: _Words = ()
    profiles: _Words = ()  # none, or one for each module
    profile_cluster: str = ""  # where they were recorded; empty: on the first cluster
    keep_kernel_times: StrictBool = False
    clusters: _Words = (DEFAULT_CLUSTER,)
    vary: dict[str, Any] = Field(default_factory=dict)  # a tuple of values for each key of a cluster
    memory_limits: _Words = ("input",)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `Options` that the file sets."""
        return {name: getattr(self, name) for name in _OPTIONS if name in self.model_fields_set}

    @classmethod
    def hint(cls, unknown_key: str) -> str:
        if unknown_key in (each.name for each in fields(Cluster)):
            return "; a key of a cluster belongs under [vary]"
        return super().hint(unknown_key) or f"; the keys are {', '.join(cls.model_fields)}"

    @field_validator(*_LISTS, mode="before")
    @classmethod
    def _listed(cls, value: Any, info: ValidationInfo) -> list[Any]:
        listed = list(value) if isinstance(value, list | tuple) else [value]
        takes_numbers = info.field_name == "memory_limits"
        return [f"{each:.17g}" if takes_numbers and type(each) in (int, float) else each for each in listed]

    @field_validator("modules", "profiles", "clusters", "profile_cluster")
    @classmethod
    def _paths(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, tuple):
            return tuple(cls._paths(each, info) for each in value)
        if not value.isprintable():
            raise ValueError(f"{value[:60]!r} has a control character; in a path, write / for \\")
        is_preset = "cluster" in str(info.field_name) and value.lower() in ("", *preset_names())
        return value if is_preset else os.path.join(info.context or "", os.path.expanduser(value))

    @field_validator("memory_limits")
    @classmethod
    def _distinct_limits(cls, limits: tuple[str, ...]) -> tuple[str, ...]:
        return _limits(limits)


def _option_value(keyword: Keyword, value: object) -> object:
    if keyword.flag_type is bool and not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {value!r}")
    is_choice = get_origin(keyword.flag_type) is Literal
    try:
        return keyword.parse(str(value).lower() if is_choice else value)
    except InputError as error:
        raise ValueError(re.sub(r"^[\w-]+:? ", "", str(error))) from None  # the place already names the key
    except (TypeError, AttributeError):
        raise ValueError(f"cannot be {value!r}") from None


_OPTION_FIELDS: dict[str, Any] = {
    name: (Annotated[Any, AfterValidator(partial(_option_value, keyword))], None) for name, keyword in _OPTIONS.items()
}
_SweepFile = create_model("SweepFile", __base__=SweepSettings, **_OPTION_FIELDS)


def preset_path(name: str) -> str:
    folder = Path(str(resources.files("autoreorder.configs"))) / "sweeps"
    presets = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    if name.strip().lower() not in presets:
        raise InputError(f"{name}: not a sweep preset; they are {', '.join(presets)}")
    return str(presets[name.strip().lower()])


def parse_vary(flags: Iterable[str]) -> dict[str, tuple[Cell, ...]]:
    """Of `--vary KEY=V1,V2`."""
    return _axes([split_axis("--vary", flag, "nic_gbit_per_gpu=100,400") for flag in flags], lambda _: "--vary")


def split_axis(option: str, flag: str, example: str) -> tuple[str, list[str]]:
    key, equals, listed = flag.partition("=")
    if not equals:
        raise InputError(f"{option} {flag}: write KEY=V1,V2, such as {example}")
    values = [each for each in listed.split("," if "," in listed else ";") if each.strip()]
    if any(re.match(r"0\d", each) for each in values):
        raise InputError(f"{option} {flag}: commas part the values, so write 1000 and not 1,000")
    return key, values


def parse_memory_limits(flags: Iterable[str]) -> tuple[str, ...]:
    """A comma parts limits only where each ends in a unit or is a word: `37,5GB` is no list."""
    found = []
    for flag in flags:
        parts = flag.split(",")
        found += parts if all(re.search("[a-z]", each.lower()) for each in parts) else [flag]
    return _limits(found)


def _limits(limits: Iterable[str]) -> tuple[str, ...]:
    by_size: dict[MemoryLimit, str] = {}
    for limit in map(str.strip, limits):
        by_size.setdefault(parse_memory_limit(limit), limit.lower() if limit.isalpha() else limit)
    return tuple(by_size.values())


@as_input_error()
def _axes(pairs: Iterable[tuple[str, object]], place: Callable[[str], str]) -> dict[str, tuple[Cell, ...]]:
    axes: dict[str, tuple[Cell, ...]] = {}
    for spelling, given in pairs:
        key, values, where = SweepSettings.key(spelling), given if isinstance(given, list) else [given], place(spelling)
        if key in axes:
            raise InputError(f"{where}: {key} is varied twice")
        if key in _SweepFile.model_fields:
            raise InputError(f"{where}: {key} is no key of a cluster; give it as a flag of its own, or above [vary]")
        if key in _SIZES_OF_A_JOB:
            raise InputError(f"{where}: {key}: a dump fixes the device count, so give one module for each count")
        if key in _NOT_AXES or not values:
            raise InputError(f"{where}: {key} {'cannot be varied' if values else 'has no values'}")
        axes[key] = tuple(dict.fromkeys(cluster_values({key: value}, where)[key] for value in values))
    return axes


@as_input_error()
def read_settings(path: str) -> SweepSettings:
    """Paths in the file are relative to its folder."""
    source, text = files.display_name(path), files.read_text(path)
    settings: SweepSettings = _SweepFile.from_text(text, source, os.path.dirname(path))
    axes = _axes(settings.vary.items(), lambda key: SweepSettings.place(key, text, source))
    return settings.model_copy(update={"vary": axes})
