"""What decides an order, and is neither in the module nor among the user's options: the settings of one compile."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from .wire import Message

# Field numbers of XLA's compile_options.proto and xla.proto.
_BUILD_OPTIONS, _DEBUG_OPTIONS, _DEVICE_MEMORY_SIZE = 3, 3, 15
_DISABLED_PASSES, _SLOP_FACTOR, _MULTI_STREAMING = 30, 260, 470
# Either puts the arrays of every collective into the collectives' memory.
_USER_BUFFER_FLAGS = {
    "xla_gpu_enable_nccl_user_buffers": 267,
    "xla_gpu_experimental_enable_nccl_symmetric_buffers": 406,
}

_FIXED_POOL_PERCENT = 75  # the default of JAX 0.11. From 0.12 on, the default pool can grow.
_REMATERIALIZATION = "rematerialization"  # the name of the pass
_FLAG = re.compile(r"""--(\w+)(=?)("[^"]*"|'[^']*'|\S*)""")


@dataclass(frozen=True)
class Facts:
    """The defaults are for a compile whose settings cannot be seen."""

    platform: str  # "gpu" or "cpu"; empty if it is not known
    jax_version: str
    multi_streaming: bool = True  # an order that is safe on two collective streams is safe on one
    slop_factor: int | None = None  # None: XLA's default
    rematerializes: bool = True
    user_buffers: bool = False
    device_memory_size: int | None = None  # None: XLA takes it from the GPU
    pool_percent: int = 100  # of the GPU's memory: the most that JAX's allocator hands out


def pool_percent(backend: Any) -> int:
    """From the environment, as JAX reads it. Hosts might differ in the last bytes of the pool's real size."""
    from jaxlib import xla_client

    options: Any = xla_client.generate_pjrt_gpu_plugin_options() if backend.platform == "gpu" else {}
    if options.get("allocator") not in ("default", "bfc"):
        return 100
    if "memory_fraction" in options:
        return min(int(round(100 * options["memory_fraction"], 6)), 100)
    has_no_pool = type(backend).__name__ == "CompileOnlyPyClient"
    return 100 if has_no_pool or "memory_fraction_policy" in options else _FIXED_POOL_PERCENT


def read_facts(platform: str, jax_version: str, compile_options: Any) -> Facts:
    """From JAX's `CompileOptions`, whose debug options are `XLA_FLAGS` as XLA itself parsed them."""
    build = Message(compile_options.SerializeAsString()).message(_BUILD_OPTIONS)
    flags = build.message(_DEBUG_OPTIONS)
    facts = Facts(
        platform,
        jax_version,
        multi_streaming=all(flags.integers(_MULTI_STREAMING)),  # so a flag that is absent counts as set
        slop_factor=next(iter(flags.integers(_SLOP_FACTOR)), None),
        rematerializes=_REMATERIALIZATION not in flags.texts(_DISABLED_PASSES),
        device_memory_size=build.integer(_DEVICE_MEMORY_SIZE) or None,
    )
    parsed = {name: any(flags.integers(number)) for name, number in _USER_BUFFER_FLAGS.items()}
    return _overridden(facts, parsed | dict(compile_options.env_option_overrides))


def flags_from_environment() -> dict[str, str]:
    """Those of `XLA_FLAGS`, by their names with no hyphens."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("-"):  # XLA takes it for a file's name
        flags = Path(flags).read_text()
    return {name: value.strip("'\"") if equals else "true" for name, equals, value in _FLAG.findall(flags)}


def facts_from_environment() -> Facts:
    """For another driver than our hook: XLA's defaults, the text of `XLA_FLAGS`, and the jaxlib that is installed."""
    version = ""
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version("jaxlib")
    return _overridden(Facts("", version, multi_streaming=False), flags_from_environment())


def _overridden(facts: Facts, flags: dict[str, Any]) -> Facts:
    """XLA takes a value also as text."""
    if (streams := flags.get("xla_gpu_experimental_enable_collective_multi_streaming")) is not None:
        facts = replace(facts, multi_streaming=_is_on(streams))
    if (slop_factor := flags.get("xla_gpu_memory_limit_slop_factor")) is not None:
        facts = replace(facts, slop_factor=int(slop_factor))
    if (disabled := flags.get("xla_disable_hlo_passes")) is not None:
        facts = replace(facts, rematerializes=_REMATERIALIZATION not in disabled.split(","))
    return replace(facts, user_buffers=any(_is_on(flags.get(name, False)) for name in _USER_BUFFER_FLAGS))


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("false", "0")
