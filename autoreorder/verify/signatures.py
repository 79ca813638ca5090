"""Numbers for what instructions do: two have the same number only if they compute the same from the same operands."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.proto_unread import UnreadFields
from autoreorder.hlo.shapes import Shape
from autoreorder.hlo.syntax import METADATA, parse_attributes, unquote
from autoreorder.hlo.text_reader import CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE

_JUDGED_APART = frozenset({
    *CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE, "backend_config", "channel_id", "frontend_attributes", "metadata", "origin",
    "output_to_operand_aliasing",
})  # fmt: skip
# The last three are XLA's notes after the pass: that it made a collective synchronous, and which kernels may start
# while the one before them still runs.
_ABOUT_SCHEDULING = (
    opcodes.GROUP_ATTRIBUTE, opcodes.STREAM_ATTRIBUTE, "async_collective_name", "xla.no_invariant_operands",
    "xla.pdl_launch",
)  # fmt: skip
_MEMORY_SPACE = re.compile(r":S\(\d+\)(?=\})|S\(\d+\)")
_UNTELLING = re.compile(METADATA + r"|, calls=%[\w.\-]+(?![^,])")  # nearly all that sets equal kernels apart
_UNSET = re.compile(r"0|DEFAULT|.*_(?:DEFAULT|INVALID|UNSPECIFIED)")


class Numbers(dict[Hashable, int]):
    """Gives each new key the next number, so that no comparison of values recurses."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = number = len(self)
        return number


def unchanged_computations(before: Module, after: Module) -> set[str]:
    """Those that need not be read: the very same objects in both modules, and unlike all that either has alone.

    A clone must get the number of its original, so that one is read. A clone with several results may lack some, and
    then looks like no original, so all with several are read.
    """
    shared: set[str] = set()
    for name, computation in after.computations.items():
        if before.computations.get(name) is computation and shared.issuperset(computation.called):
            shared.add(name)
    own = (each for module in (before, after) for name, each in module.computations.items() if name not in shared)
    changed = set(map(_outline, own))
    if any(_has_several(each) for name, each in after.computations.items() if name not in before.computations):
        shared = {name for name in shared if not _has_several(after.computations[name])}
    return {name for name in shared if _outline(after.computations[name]) not in changed}


def _outline(computation: Computation) -> Hashable:
    body = computation.prototype
    return len(body.instructions), body.root.opcode, body.root.shape.dimensions


def _has_several(computation: Computation) -> bool:
    return computation.prototype.root.opcode == "tuple"


def common_instructions(before: Module, after: Module) -> set[Instruction]:
    old, new = ({each for c in opcodes.sequences(module) for each in c.instructions} for module in (before, after))
    return old & new


class Shared(NamedTuple):
    """What the signatures of two modules have in common."""

    numbers: Numbers
    unchanged: set[str]
    common: set[Instruction]  # those that both hold as the very same object
    known: dict[Hashable, int]  # what has been worked out, by all that it depends on


class Signatures:
    """Of one module."""

    def __init__(self, module: Module, shared: Shared, reads_protos: bool) -> None:
        self.module = module
        self.numbers, self.unchanged, self.common, self._known = shared
        self._unread = UnreadFields(module) if reads_protos else None
        self._computations: dict[str, int] = {}

    def of(self, work: Instruction, operands: Iterable[Shape], start: Instruction | None = None) -> int:
        given = [shape.text for shape in operands]
        key = (work, start, *given)
        if (found := self._known.get(key)) is None:
            shapes = tuple(map(anywhere, (opcodes.result_shape(work).text, *given)))
            found = self.numbers[self.settings(work, start), shapes, self.callees(work)]
            if self.unchanged.issuperset(work.called):
                self._known[key] = found
        return found

    def settings(self, work: Instruction, start: Instruction | None = None) -> int:
        """Its opcode and attributes, whether they stand on it or on the start around it."""
        kind = work.opcode.removesuffix("-start")
        unread = self._unread.of(work) if self._unread else b""
        if not work.attribute_text and (start is None or start is work):
            return self.numbers[kind, work.literal, unread, frozenset()]
        texts = [_UNTELLING.sub("", each.attribute_text) for each in dict.fromkeys((work, start or work))]
        if (key := (kind, work.literal, unread, *texts)) not in self._known:
            self._known[key] = self.numbers[kind, work.literal, unread, _telling_attributes(kind, work, start)]
        return self._known[key]

    def callees(self, instruction: Instruction) -> tuple[int, ...]:
        return tuple(map(self.computation, instruction.called))

    def computation(self, name: str) -> int:
        """Of one that runs as a whole, such as a fusion's or a reducer. Its text order is no part of it."""
        if name in self.unchanged:
            return self.numbers["unchanged", name]
        if name not in self._computations:
            body, values = self.module.computations[name], dict[str, int]()
            body = body if body.called else body.prototype
            for each in body.instructions:
                signature = self.of(each, [body.by_name[operand].shape for operand in each.operands])
                values[each.name] = self.numbers[signature, *[values[operand] for operand in each.operands]]
            self._computations[name] = values[body.root_name]
        return self._computations[name]


def _telling_attributes(kind: str, work: Instruction, start: Instruction | None) -> frozenset[Hashable]:
    attributes = work.attributes
    found: set[Hashable] = {each for each in attributes.items() if each[0] not in _JUDGED_APART}
    for each in (attributes,) if start is None or start is work else (attributes, start.attributes):
        found.update(_frontend_attributes(each.get("frontend_attributes", "")))
        found.add(_backend_config(each.get("backend_config", "")))
        found.add(each.get("async_execution_thread"))
    if (channel := attributes.get("channel_id", "0")) != "0":  # for a collective it only says what its ids mean
        found.add(("channel", "" if kind in opcodes.COLLECTIVES else channel))
    if kind == "custom-call":  # it may rely on finding an operand in its result
        aliasing = attributes.get("output_to_operand_aliasing")
        found.add(aliasing and aliasing.replace(" ", ""))
    return frozenset(found - {None})


@lru_cache(maxsize=1 << 14)
def anywhere(shape: str) -> str:
    """The shape's text without its memory space."""
    return _MEMORY_SPACE.sub("", shape)


@lru_cache(maxsize=1 << 10)
def _frontend_attributes(text: str) -> tuple[Hashable, ...]:
    listed = parse_attributes(text[1:-1]).items()
    return tuple(("frontend", key, unquote(value)) for key, value in listed if key not in _ABOUT_SCHEDULING)


@lru_cache(maxsize=1 << 12)
def _backend_config(text: str) -> str | None:
    """XLA orders its keys in several ways, and spells out defaults whenever it edits one."""
    try:
        config = json.loads(unquote(text))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        return unquote(text) or None
    if isinstance(collective := config.get("collective_backend_config"), dict):
        config["collective_backend_config"] = {k: v for k, v in collective.items() if k != "is_sync" and _is_set(v)}
    config.pop("reification_cost", None)  # XLA's estimate of its time
    for key in ("collective_backend_config", "device_type", "force_earliest_schedule", "operation_queue_id",
                "wait_on_operation_queues"):  # fmt: skip
        if not _is_set(config.get(key)):
            config.pop(key, None)
    return json.dumps(config, sort_keys=True) if config else None


def _is_set(value: object) -> bool:
    return bool(value) and not (isinstance(value, str) and _UNSET.fullmatch(value))
