"""XLA's flags: those that every point has, and the alternatives that a search tries."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

XlaFlags = Mapping[str, str]  # names with no hyphens, and values as `XLA_FLAGS` spells them

# Beneath the user's own. docs/tune.md says why.
BASE: XlaFlags = {
    "xla_gpu_enable_latency_hiding_scheduler": "true",
    "xla_gpu_enable_triton_gemm": "false",
    "xla_disable_hlo_passes": "rematerialization",
}

_KINDS = ("all-gather", "reduce-scatter", "all-reduce")
_THRESHOLDS = {kind: f"xla_gpu_{kind.replace('-', '_')}_combine_threshold_bytes" for kind in _KINDS}
_PIPELINING = [f"xla_gpu_pipeline_{kind.replace('-', '_')}" for kind in _KINDS]
_DOUBLE_BUFFERING = "xla_gpu_enable_while_loop_double_buffering"
_SLICE_FUSION = "xla_gpu_enable_dynamic_slice_fusion"
_OVERLAP_LIMIT = "xla_gpu_experimental_parallel_collective_overlap_limit"
_SLOP_FACTOR = "xla_gpu_memory_limit_slop_factor"
_DOMAINS = "xla_gpu_collective_domain_assignment"
_FENCING = "xla_gpu_experimental_scheduler_memory_fencing_threshold_bytes"
_FENCES_BY_DEFAULT = (0, 12)  # the first JAX that does

# XLA's own, so that no compile is spent on stating one.
DEFAULTS: XlaFlags = {_DOUBLE_BUFFERING: "false", _OVERLAP_LIMIT: "1", _SLOP_FACTOR: "95", _DOMAINS: ""}
_SHORT_NAMES = {
    **{name: f"{kind}-threshold" for kind, name in _THRESHOLDS.items()},
    _DOUBLE_BUFFERING: "double-buffering",
    _SLICE_FUSION: "slice-fusion",
    _OVERLAP_LIMIT: "overlap-limit",
    _SLOP_FACTOR: "slop-factor",
    _DOMAINS: "domains",
    _FENCING: "fencing",
}


class FlagGroup(NamedTuple):
    """Settings of which at most one holds."""

    alternatives: list[XlaFlags]
    changes_only_order: bool = False  # which our search replaces, so it is tried only for XLA alone


def for_each_setting(opcodes: Collection[str]) -> list[XlaFlags]:
    """Alternatives whose gain the best setting may not show.

    With slice fusion, XLA runs a GEMM twice if a loop both uses and saves its result. That undoes a policy such as
    `dots`, which then loses to one that saves nothing and to which the flag makes no difference.
    """
    return [{_SLICE_FUSION: "false"}] if "while" in opcodes else []


def choices(
    opcodes: Collection[str], spans_domains: bool, jax_version: tuple[int, ...], is_fine: bool
) -> list[FlagGroup]:
    """Those that can matter to a module with these opcodes. The fine ones set each kind's threshold by itself."""
    found = [FlagGroup([{_SLOP_FACTOR: factor} for factor in ("70", "95", "120")], changes_only_order=True)]
    kinds = [kind for kind in _KINDS if any(opcode.startswith(kind) for opcode in opcodes)]
    if "while" in opcodes:
        modes = ("on", "off") if kinds else ()
        pipelined = [dict.fromkeys(_PIPELINING, mode) for mode in modes] or [{}]
        found.append(
            FlagGroup([each | {_DOUBLE_BUFFERING: state} for each in pipelined for state in ("false", "true")])
        )
    if jax_version >= _FENCES_BY_DEFAULT:
        found.append(FlagGroup([{_FENCING: "-1"}]))
    if not kinds:
        return found
    together = [[_THRESHOLDS[kind]] for kind in kinds] if is_fine else [[_THRESHOLDS[kind] for kind in kinds]]
    sizes = (0, 256 << 20) if is_fine else (0, 256 << 20, 2 << 30)  # XLA's own is 30 MiB; 0 combines nothing
    found += [FlagGroup([dict.fromkeys(names, str(size)) for size in sizes]) for names in together]
    found.append(FlagGroup([{_OVERLAP_LIMIT: limit} for limit in ("1", "2", "4")], changes_only_order=True))
    if spans_domains:
        found.append(FlagGroup([{_DOMAINS: ""}, {_DOMAINS: "scale_up_fabric"}]))
    return found


def spelled_flags(flags: XlaFlags) -> str:
    """As `XLA_FLAGS` holds them."""
    return " ".join(f'--{name}="{value}"' if " " in value else f"--{name}={value}" for name, value in flags.items())


def short_flags(flags: XlaFlags) -> str:
    """For a table. Names lose what all have in common, and those that are set alike for every kind become one."""
    short: dict[str, str] = {}
    for name, value in flags.items():
        family, label = (_PIPELINING, "pipelining") if name in _PIPELINING else (_THRESHOLDS.values(), "thresholds")
        is_alike = name in family and all(flags.get(each) == value for each in family)
        own_label = _SHORT_NAMES.get(name) or name.removeprefix("xla_").removeprefix("gpu_")
        short[label if is_alike else own_label] = _short_size(value) if name.endswith("_bytes") else value
    return " ".join(f"{name}={value}" for name, value in short.items())


def _short_size(value: str) -> str:
    mebibytes, rest = divmod(int(value), 1 << 20) if value.isdecimal() else (0, 0)
    return f"{mebibytes}MiB" if mebibytes and not rest else value
