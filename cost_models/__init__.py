"""The time of GPU collectives, kernels and copies, from plain numbers. Only the names in `__all__` are public."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from cost_models._cluster import Cluster, cluster_values
from cost_models._cluster_files import format_cluster, load_cluster, preset_names
from cost_models._collectives import (
    CollectiveCost,
    canonical_op,
    collective_cost,
    direct_all_reduce_cost,
    placements,
    slowest_cost,
)
from cost_models._hardware import gpu_named
from cost_models._kernels import attention_flops, attention_us, gemm_us, host_copy_us, kernel_us
from cost_models._numbers import parse_bytes
from cost_models._ops import PERMUTE
from cost_models._overlap import HOST, NETWORK, NVLINK, Overlap, collective_overlap, link_kind, link_overlap
from cost_models._placement import Placement
from cost_models._text import decode_text
from cost_models.errors import CostModelError

if TYPE_CHECKING:
    from cost_models._reports import calibrate, predict_table
    from cost_models._toml_files import TomlFile

__all__ = [
    "HOST",
    "NETWORK",
    "NVLINK",
    "PERMUTE",
    "Cluster",
    "CollectiveCost",
    "CostModelError",
    "Overlap",
    "Placement",
    "TomlFile",
    "attention_flops",
    "attention_us",
    "calibrate",
    "canonical_op",
    "cluster_values",
    "collective_cost",
    "collective_overlap",
    "decode_text",
    "direct_all_reduce_cost",
    "format_cluster",
    "gemm_us",
    "gpu_named",
    "host_copy_us",
    "kernel_us",
    "link_kind",
    "link_overlap",
    "load_cluster",
    "parse_bytes",
    "placements",
    "predict_table",
    "preset_names",
    "slowest_cost",
]

# These bring SciPy or pydantic with them, so they are imported when first used.
_HOMES = {"TomlFile": "_toml_files", "calibrate": "_reports", "predict_table": "_reports"}


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
