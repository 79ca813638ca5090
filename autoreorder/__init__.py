"""Finds the best instruction order for an XLA:GPU program.

The names in `__all__` and the module `autoreorder.jax` are the public API. Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from autoreorder.api import analyze, check, load, optimize, save
from autoreorder.errors import AutoreorderError, InputError, NoLegalOrderError
from autoreorder.figures import Figures
from autoreorder.hlo.module import Module
from autoreorder.report.results import Analysis, Result

if TYPE_CHECKING:
    from autoreorder.compiler.reorder_pass import ReorderPass

    __version__: str

__all__ = [
    "Analysis",
    "AutoreorderError",
    "Figures",
    "InputError",
    "Module",
    "NoLegalOrderError",
    "ReorderPass",
    "Result",
    "analyze",
    "check",
    "load",
    "optimize",
    "save",
]


def __getattr__(name: str) -> object:
    """These are slow to get."""
    if name == "jax":
        return import_module("autoreorder.jax")
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    if name != "ReorderPass":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from autoreorder.compiler.reorder_pass import ReorderPass

    return ReorderPass
