"""The model of a cluster file. Presets skip it, and so never import pydantic."""

from __future__ import annotations

from dataclasses import fields
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, get_args, get_type_hints

from pydantic import AfterValidator, Field, ValidationInfo, create_model, field_validator

from cost_models.hardware import GPUS, NICS, gpu_named, nic_named
from cost_models.numbers import parse_bytes
from cost_models.ops import OPS
from cost_models.toml_files import TomlFile, suggestion

CustomCallKind = Literal["gemm", "attention", "attention-backward", "causal-attention", "causal-attention-backward"]


class ClusterFile(TomlFile):
    """The rules that types and bounds cannot state. `file_model` adds the keys."""

    noun: ClassVar[str] = "a cluster"
    extends: str | None = Field(None, pattern=r"^[^\x00]*$")
    overlap_slowdown: float = Field(1.0, ge=1, le=1000)
    custom_call_us: dict[str, Annotated[float, Field(ge=0, le=1e9)]] = Field(default_factory=dict)
    custom_call_kinds: dict[str, CustomCallKind] = Field(default_factory=dict)

    def changes(self) -> dict[str, Any]:
        """The keys of the cluster that are given."""
        return {key: value for key, value in self if key in self.model_fields_set - {"extends", "format_version"}}

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        if isinstance(value, bool) and cls.model_fields[key].annotation is not bool:
            raise ValueError(f"cannot be {str(value).lower()}")
        if key.endswith("memory_gib") and isinstance(value, str) and value.strip()[-1:].isalpha():
            return parse_bytes(value) / 2**30
        if key == "corrections" and isinstance(value, list):
            known = [each.name for each in fields(get_args(cls.model_fields[key].annotation)[0])]
            value = [{cls.key(k): v for k, v in each.items()} if isinstance(each, dict) else each for each in value]
            for name in (name for each in value if isinstance(each, dict) for name in each if name not in known):
                raise ValueError(f"{name} is not a key of a correction{suggestion(name, known)}")
        return value.strip() if isinstance(value, str) else value

    @field_validator("gpu", "nic", check_fields=False)
    @classmethod
    def _hardware(cls, value: str, info: ValidationInfo) -> str:
        name, known = (gpu_named(value), list(GPUS)) if info.field_name == "gpu" else (nic_named(value), list(NICS))
        if name is None:
            raise ValueError(f"{value!r} is not one of {', '.join(known)}; name the nearest, and set what differs")
        return name

    @field_validator("custom_call_us", "custom_call_kinds", mode="before")
    @classmethod
    def _targets(cls, table: Any, info: ValidationInfo) -> Any:
        table = dict(table) if isinstance(table, tuple) else table  # as a Cluster holds it
        if not isinstance(table, dict):
            return table
        for target in (target for target in table if cls.key(target) in cls.model_fields):
            raise ValueError(f"{target} is a key of the cluster; move it above [{info.field_name}]")
        return {  # a kind may be spelled as freely as a key
            target: cls.key(value).replace("_", "-") if info.field_name == "custom_call_kinds" else value
            for target, value in table.items()
        }


@cache
def file_model(cluster_class: type) -> type[ClusterFile]:
    """A key for each field of the dataclass, with the bounds in its metadata. Every key may be left out."""
    types = get_type_hints(cluster_class)
    unchecked: Any = types["corrections"]
    types["corrections"] = Annotated[unchecked, AfterValidator(_curves)]
    keys: dict[str, Any] = {
        each.name: (types[each.name], Field(None, **each.metadata))
        for each in fields(cluster_class)
        if each.name not in ClusterFile.model_fields
    }
    return create_model("ClusterFile", __base__=ClusterFile, **keys)


def _curves(corrections: tuple[Any, ...]) -> tuple[Any, ...]:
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
