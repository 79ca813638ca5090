"""The time of GPU collectives, kernels and copies, from plain numbers."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from cost_models.errors import CostModelError

if TYPE_CHECKING:
    from cost_models._cluster import Cluster
    from cost_models._cluster_files import load_cluster
    from cost_models._collectives import CollectiveCost, collective_cost
    from cost_models._kernels import attention_us, gemm_us, host_copy_us, kernel_us

__all__ = [
    "Cluster",
    "CollectiveCost",
    "CostModelError",
    "attention_us",
    "collective_cost",
    "gemm_us",
    "host_copy_us",
    "kernel_us",
    "load_cluster",
]

_HOMES = {
    "Cluster": "_cluster",
    "CollectiveCost": "_collectives",
    "attention_us": "_kernels",
    "collective_cost": "_collectives",
    "gemm_us": "_kernels",
    "host_copy_us": "_kernels",
    "kernel_us": "_kernels",
    "load_cluster": "_cluster_files",
}


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
