"""Names the files that people mistake for a GPU module."""

from __future__ import annotations

import re

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module

_HEAD_BYTES = 1 << 14
_BY_CONTENT = {
    "StableHLO or other MLIR, not an HLO module": r"\AML\xefR|^module (?:@|attributes|\{)|func\.func ",
    "XLA's buffer assignment": r"\ABufferAssignment|\Aallocation \d+: |^Used values:",
    "XLA's table of live ranges": r"^HloLiveRange",
    "XLA's memory usage report": r"^Total bytes(?: used)?: |^Memory Space: |^Allocations sorted by size",
    "XLA's sequence of thunks": r"^(?:\d+: )?k[A-Z]\w++(?: *+\[|\t)",
    "LLVM IR": r"^; ModuleID = |^target triple = ",
    "machine code": r"\A\x7fELF",
    "PTX": r"^\.target sm_",
    "a PGLE profile, which goes with --profile": r"^costs ?\{",
    "a proto in text format; dump with --xla_dump_hlo_as_text or --xla_dump_hlo_as_proto": (
        r"^(?:hlo_module \{|entry_computation_name: )"
    ),
}
_BY_NAME = {
    "XLA's buffer assignment": r"buffer-assignment",
    "XLA's memory usage report": r"memory-usage-report",
    "XLA's sequence of thunks": r"thunk",
    "XLA's record of its settings": r"debug_options|config\.pbtxt|autotune_results|flagfile",
    "a profiler trace, which goes with --profile": r"\.xplane\.pb|\.trace\.json",
    "a drawing of a module": r"\.(?:html|dot)$",
}
_TPU_MARKS = ("tpu_custom_call", '"flag_configs', '"scoped_memory_configs', '"window_config"', '"window_config\\"')
_TPU_TILES = re.compile(r"T\((?:\d+,128|128|256|1024)\)")
_SEVERAL_DEVICES = re.compile(r"devices=\[(?:1,)*+(?!1\])\d|mesh<?\[[^\]]*?=(?!1\b)\d")
_PARTITIONER_CALLS = re.compile(r"Sharding$|SPMD(?:FullToShard|ShardToFull)Shape|xla\.sdy\.")


def describe_file(data: bytes, name: str) -> str:
    """What a file that holds no module is, or the empty string."""
    head = data[:_HEAD_BYTES].decode("latin-1")
    by_content = (kind for kind, pattern in _BY_CONTENT.items() if re.search(pattern, head, re.MULTILINE))
    return next(by_content, "") or next((kind for kind, pattern in _BY_NAME.items() if re.search(pattern, name)), "")


def is_for_tpu(module: Module) -> bool:
    if "tpu" in module.attributes.get("device_type", "").lower():
        return True
    attributes = "".join([each.attribute_text for each in module.entry.instructions])
    return any(mark in attributes for mark in _TPU_MARKS)


def has_tpu_layouts(module: Module) -> bool:
    """Tiles alone prove nothing: HLO allows them on any platform."""
    return any(_TPU_TILES.search(each.shape.text) for each in module.entry.parameters)


def is_unpartitioned(module: Module) -> bool:
    """Parameters keep their `sharding` after partitioning, so that alone does not tell."""
    if module.is_scheduled:
        return False
    instructions = [each for body in module.computations.values() for each in body.prototype.instructions]
    calls = (each.attribute("custom_call_target") for each in instructions if each.opcode == "custom-call")
    if any(map(_PARTITIONER_CALLS.match, calls)):
        return _spans_devices(module, instructions)
    if "_spmd" in module.entry_name or any(opcodes.kind(module, each) in opcodes.COLLECTIVES for each in instructions):
        return False
    return any(re.search(r"devices=|\{'", each.attribute("sharding")) for each in module.entry.parameters)


def _spans_devices(module: Module, instructions: list[Instruction]) -> bool:
    """A program for one GPU has `Sharding` calls too. A proto states no device count, but its shardings show one."""
    spellings = [module.attributes.get("frontend_attributes", ""), *(each.attribute_text for each in instructions)]
    return module.attributes.get("num_partitions", "1") != "1" or any(map(_SEVERAL_DEVICES.search, spellings))
