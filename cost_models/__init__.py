"""The time of GPU collectives, kernels and copies, from plain numbers. Only the names in `__all__` are public."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from cost_models.cluster import Cluster
from cost_models.cluster_files import format_cluster, load_cluster, preset_names
from cost_models.collectives import CollectiveCost, collective_cost
from cost_models.errors import CostModelError
from cost_models.kernels import attention_us, gemm_us, host_copy_us, kernel_us

if TYPE_CHECKING:
    from cost_models.reports import calibrate, predict_table

__all__ = [
    "Cluster",
    "CollectiveCost",
    "CostModelError",
    "attention_us",
    "calibrate",
    "collective_cost",
    "format_cluster",
    "gemm_us",
    "host_copy_us",
    "kernel_us",
    "load_cluster",
    "predict_table",
    "preset_names",
]


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        """These two bring SciPy with them, so they are imported when first used."""
        if name not in ("calibrate", "predict_table"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.reports"), name)
