"""What decides a result, and is neither in the module nor among the user's options: one compile's flags and machine."""

from __future__ import annotations

import base64
import copy
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .machine import Machine
from .wire import Message

# Field numbers of XLA's compile_options.proto and xla.proto.
_BUILD_OPTIONS, _DEBUG_OPTIONS, _DEVICE_MEMORY_SIZE = 3, 3, 15
_DISABLED_PASSES, _PROFILE_PATH, _GRAPHED, _SLOP_FACTOR, _MULTI_STREAMING, _TEMP_BUFFERS = 30, 210, 258, 260, 470, 593
# Either puts the arrays of every collective into the collectives' memory.
_USER_BUFFER_FLAGS = {
    "xla_gpu_enable_nccl_user_buffers": 267,
    "xla_gpu_experimental_enable_nccl_symmetric_buffers": 406,
}
_TEMP_BUFFER_MODES = {
    1: "TEMPS_MAY_SHARE_OUTPUTS",
    2: "ISOLATE_TEMPS_FROM_ALL_OUTPUTS",
    3: "ISOLATE_TEMPS_FROM_NON_DONATED_OUTPUTS",
}
_SLICES = "DYNAMIC_SLICE_FUSION"
_GRAPH_KINDS = {  # `CommandBufferCmdType` of JAX 0.11
    1: "FUSION", 2: "CUBLAS", 3: "CUDNN", 4: "COLLECTIVES", 5: "CONDITIONAL", 6: "WHILE", 7: "CUSTOM_CALL",
    8: "CUBLASLT", 9: _SLICES, 11: "CONVOLUTION",
}  # fmt: skip
_PASSES_FLAG, _GRAPHS_FLAG = "xla_disable_hlo_passes", "xla_gpu_enable_command_buffer"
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
    temp_buffer_mode: str = ""
    device_memory_size: int | None = None  # None: XLA takes it from the GPU
    profile: str = ""  # the one that automatic PGLE gave this compile, in base64
    profile_path: str = ""  # the one that XLA's flags name
    machine: Machine | None = None  # for GPUs, inside JAX
    correction_bytes: int = 0  # by which XLA allocated more than was predicted

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Facts:
        """The reverse of `asdict`."""
        return replace(cls(**fields), machine=Machine.from_json(fields["machine"]))


def read_facts(platform: str, jax_version: str, options: Any) -> Facts:
    """From JAX's `CompileOptions`, whose debug options are `XLA_FLAGS` as XLA itself parsed them."""
    build = Message(options.SerializeAsString()).message(_BUILD_OPTIONS)
    flags = build.message(_DEBUG_OPTIONS)
    facts = Facts(
        platform,
        jax_version,
        multi_streaming=all(flags.integers(_MULTI_STREAMING)),  # so a flag that is absent counts as set
        slop_factor=next(iter(flags.integers(_SLOP_FACTOR)), None),
        rematerializes=_REMATERIALIZATION not in flags.texts(_DISABLED_PASSES),
        temp_buffer_mode=_TEMP_BUFFER_MODES.get(flags.integer(_TEMP_BUFFERS), ""),
        device_memory_size=build.integer(_DEVICE_MEMORY_SIZE) or None,
        profile=base64.b64encode(options.executable_build_options.fdo_profile or b"").decode(),
        profile_path=flags.text(_PROFILE_PATH),
    )
    parsed = {name: any(flags.integers(number)) for name, number in _USER_BUFFER_FLAGS.items()}
    return _overridden(facts, parsed | dict(options.env_option_overrides))


def without_rematerialization(options: Any) -> Any:
    """It would run after the pass, and change what has been verified. XLA refuses to list passes both ways."""
    flags, overrides = options.executable_build_options.debug_options, dict(options.env_option_overrides)
    if overrides.get("xla_enable_hlo_passes_only", flags.xla_enable_hlo_passes_only):
        return options
    disabled = overrides.get(_PASSES_FLAG, flags.xla_disable_hlo_passes).replace(" ", "").split(",")
    return _with_flag(options, _PASSES_FLAG, ",".join(filter(None, dict.fromkeys([*disabled, _REMATERIALIZATION]))))


def without_shared_autotuning(options: Any) -> Any:
    """By default the hosts of a program divide its autotuning, and each waits for all (`config_assigner.cc`)."""
    return _with_flag(options, "xla_gpu_shard_autotuning", False)


def has_slices_in_graphs(options: Any) -> bool:
    """The CUDA graphs of JAX 0.11 run slice copies in series with the kernels."""
    return _SLICES in _graph_kinds(options)


def without_slices_in_graphs(options: Any) -> Any | None:
    """None if the user has named that kind of command."""
    if _GRAPHS_FLAG in dict(options.env_option_overrides):
        return None
    if _SLICES in flags_from_environment().get(_GRAPHS_FLAG, "").upper():
        return None
    return _with_flag(options, _GRAPHS_FLAG, ",".join(sorted(_graph_kinds(options) - {_SLICES})))


def _graph_kinds(options: Any) -> set[str]:
    if (stated := dict(options.env_option_overrides).get(_GRAPHS_FLAG)) is not None:  # it replaces the list
        return set(re.findall(r"\w+", stated.upper()))
    flags = Message(options.SerializeAsString()).message(_BUILD_OPTIONS).message(_DEBUG_OPTIONS)
    return {_GRAPH_KINDS[number] for number in flags.integers(_GRAPHED) if number in _GRAPH_KINDS}


def _with_flag(options: Any, name: str, value: str | bool) -> Any:
    changed = copy.deepcopy(options)
    changed.env_option_overrides = list((dict(options.env_option_overrides) | {name: value}).items())
    return changed


def flags_from_environment() -> dict[str, str]:
    """Those of `XLA_FLAGS`, by their names with no hyphens."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("-"):  # XLA takes it for a file's name
        flags = Path(flags).read_text()
    return {name: value.strip("'\"") if equals else "true" for name, equals, value in _FLAG.findall(flags)}


def has_user_buffers(flags: dict[str, Any]) -> bool:
    return any(_is_on(flags.get(name, False)) for name in _USER_BUFFER_FLAGS)


def facts_from_environment() -> Facts:
    """For another driver than our hook: XLA's defaults, the text of `XLA_FLAGS`, and the jaxlib that is installed."""
    from importlib import metadata

    try:
        version = metadata.version("jaxlib")
    except metadata.PackageNotFoundError:
        version = ""
    return _overridden(Facts("", version, multi_streaming=False), flags_from_environment())


def _overridden(facts: Facts, flags: dict[str, Any]) -> Facts:
    """XLA takes a value also as text."""
    if (streams := flags.get("xla_gpu_experimental_enable_collective_multi_streaming")) is not None:
        facts = replace(facts, multi_streaming=_is_on(streams))
    if (slop_factor := flags.get("xla_gpu_memory_limit_slop_factor")) is not None:
        facts = replace(facts, slop_factor=int(slop_factor))
    if (disabled := flags.get(_PASSES_FLAG)) is not None:
        facts = replace(facts, rematerializes=_REMATERIALIZATION not in disabled.split(","))
    if (mode := flags.get("xla_gpu_experimental_temp_buffer_mode")) is not None:
        facts = replace(facts, temp_buffer_mode=_TEMP_BUFFER_MODES.get(mode, str(mode).upper()))
    return replace(
        facts,
        user_buffers=has_user_buffers(flags),
        profile_path=flags.get("xla_gpu_pgle_profile_file_or_directory_path", facts.profile_path),
    )


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("false", "0")
