"""The job that stands in for a function or a StableHLO file. It runs on mock GPUs, which end it."""

from __future__ import annotations

import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autoreorder.errors import InputError
from autoreorder.job import mock
from autoreorder.options.values import parse_tokens
from autoreorder.studies.tune.stablehlo import StableHlo


def _compile_function(path: str, function_name: str, knobs: dict[str, Any]) -> None:
    import jax

    name, function = f"{os.path.basename(path)}:{function_name}", _import(path, function_name)
    devices = jax.devices()  # only now, since the file may set flags
    try:
        inspect.signature(function).bind(devices, **knobs)
    except TypeError as error:
        raise InputError(f"{name}{inspect.signature(function)} cannot take the devices and knobs: {error}") from None
    made = function(devices, **knobs)
    is_pair = isinstance(made, tuple | list) and len(made) == 2 and not hasattr(made, "lower")
    step, tokens = made if is_pair else (made, None)
    lowered = step.lower() if hasattr(step, "lower") and not callable(step) else step  # such as what `trace` gives
    if not isinstance(lowered, jax.stages.Lowered):
        raise InputError(
            f"{name} returns {type(step).__name__}, not a lowered step. Return jax.jit(step).lower(*arguments), or "
            "that and the tokens in a step"
        )
    mock.active().expect_step(parse_tokens(tokens))
    lowered.compile()


def _import(path: str, name: str) -> Callable[..., Any]:
    """As `python FILE` would, with the current folder on the path too, but not as `__main__`."""
    if not os.path.isfile(path):
        raise InputError(f"{path}: a worker does not have this file; each needs it at the same path")
    sys.path[:0], sys.argv = [os.path.dirname(path), os.getcwd()], [path]
    spec = importlib.util.spec_from_file_location("__tuned__", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{os.path.basename(path)}:{name}: the file has no function of that name")
    return function


def _compile_stablehlo(path: str) -> None:
    import jax

    step = StableHlo(Path(path).read_bytes(), path)
    devices = jax.devices()[: step.device_count]
    mock.active().expect_step(None)
    mock.active().compile_module(step.module, devices, lambda: step.compile(devices), None)


if __name__ == "__main__":
    path, function, knobs = sys.argv[1:]
    try:
        _compile_function(path, function, json.loads(knobs)) if function else _compile_stablehlo(path)
    except InputError as error:
        mock.active().refuse(str(error))
