"""What the cache holds: a result, under its input's structure and apart from its input's labels.

Labels change from one compile of a program to the next. They are names, source lines, and the algorithms that
autotuning picked. A result is stored without those that it took over from its input, and gets them from the module that
it is replayed on. Workspace sizes count as structure, because a result's figures and warnings count them.

A plan would not do: it matches loosely, and a host with a warm cache must reach exactly what a cold one finds.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from autoreorder.compiler.situation import Situation
from autoreorder.hlo.module import Computation, Module
from autoreorder.hlo.proto_reader import decode_module, parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.structure import digest
from autoreorder.job.dispatch import REPLAYED, Answer, Fields, pack, unpack
from autoreorder.job.meeting import order_of
from autoreorder.store import Store
from autoreorder.verify import Rules, find_faults

Origins = list[tuple[int, int] | None]  # for each instruction of a result: its place in the input's proto

_INHERITED = ("name", "metadata", "backend_config", "backend_config_payload")
_ALGORITHM = re.compile(rb'"selected_algorithm":"?-?\d+"?,?')


class StoredResults:
    """Those for one module. A step that fits gets one order whatever else the GPU holds, and so one key."""

    def __init__(self, cache: Store, settings: str, data: bytes, name: str, situation: Situation) -> None:
        self._cache, self._data, self._name, self._situation = cache, data, name, situation
        target, profile = situation.target, situation.profile
        with_names = profile is not None or bool(target.trip_count)  # those two go by names
        common = settings, structure_digest(data, with_names), profile and [vars(each) for each in profile.recordings]
        self._exact_key = digest(common, situation.goal, target.digest())
        self._roomy_key = digest(common, replace(target, pool_bytes=None, reserve_bytes=0, host_pool_bytes=0).digest())

    def turn(self) -> AbstractContextManager[None]:
        return self._cache.turn(self._roomy_key)

    def entry(self, answer: Answer, module: Module | None) -> tuple[str, bytes]:
        """With its key. It needs no version, since that covers our code."""
        fields: Fields = {"name": self._name, "answer": answer.to_json(), "orders": module and _orders(module)}
        stripped = None
        if module and answer.module and not fields["orders"]:
            stripped, fields["origins"] = _strip_labels(module, answer.module)
        entry = pack(fields, stripped)
        return self._roomy_key if self._is_roomy(answer) else self._exact_key, entry

    def replay(self, agreed: Fields | None) -> Answer | None:
        """None if there is nothing that serves. What is replayed is verified like any result."""
        for key in (self._exact_key, self._roomy_key):
            with suppress(ValueError):  # no entry, or a damaged one
                fields, stripped = unpack(self._cache.load(key) or b"")
                answer = Answer.from_json(fields["answer"])
                is_theirs = agreed is None or order_of(agreed) == order_of(fields["answer"])
                if is_theirs and (key == self._exact_key or self._is_roomy(answer)):
                    return self._restored(answer, fields, stripped)
        return None

    def _is_roomy(self, answer: Answer) -> bool:
        machine, before, after = self._situation.machine, answer.input, answer.output
        if not (machine and before and after) or answer.limit != "input" or self._situation.goal.memory_limit != "fit":
            return False
        needed = answer.held_bytes + before["temporary_bytes"] + self._situation.target.correction_bytes
        return bool(self._situation.goal.rewrites_only_to_fit and needed <= machine.free_bytes)

    def _restored(self, answer: Answer, fields: Fields, stripped: bytes | None) -> Answer | None:
        name, rules = self._name, Rules.of(self._situation.target, self._situation.goal.rewrite)
        messages = [(level, text.replace(fields["name"], name, 1)) for level, text in answer.messages]
        if not (stripped or fields["orders"]):
            return replace(answer, messages=messages)
        source = parse_proto(self._data, name)
        if stripped:
            module = _restore_labels(stripped, fields["origins"], self._data)
            result = parse_proto(module, name) if module else None
        else:
            result = _in_orders(source, fields["orders"])
            module = format_proto(result)
        if result is None or find_faults(source, result, rules):
            return None
        reason = f"from the cache: {answer.gist}"
        return replace(answer, outcome=REPLAYED, reason=reason, module=module, messages=messages)


def structure_digest(data: bytes, with_names: bool) -> str:
    """Of every field but the labels, so that equal digests mean equal searches."""
    message = decode_module(data, "the module")
    payloads = list(message.payloads)
    for name in ("id", "pjrt_id", "stack_frame_index", "payloads", "host_program_shape"):
        message.ClearField(name)
    message.schedule.sequences.sort(key=lambda entry: entry.key)  # protobuf writes a map in any order
    message.frontend_attributes.entries.sort(key=lambda entry: entry.key)
    for instruction in _instructions(message):
        _normalize(instruction, payloads, with_names)
    if not with_names:
        _clear_names(message)
    return hashlib.blake2b(message.SerializeToString(), digest_size=16).hexdigest()


def _normalize(instruction: Any, payloads: list[bytes], with_names: bool) -> None:
    op_name, scheduling_name = instruction.metadata.op_name, instruction.metadata.scheduling_name
    instruction.ClearField("metadata")
    if instruction.opcode == "custom-call":  # a cluster file may tell its kind by this
        instruction.metadata.op_name = op_name
    if with_names:
        instruction.metadata.scheduling_name = scheduling_name
    else:
        instruction.ClearField("name")
    if instruction.HasField("frontend_attributes"):
        instruction.frontend_attributes.entries.sort(key=lambda entry: entry.key)
    if instruction.HasField("backend_config_payload"):
        payload = instruction.backend_config_payload
        instruction.backend_config = payloads[payload.id] if payload.HasField("id") else payload.value
        instruction.ClearField("backend_config_payload")
    if b"selected_algorithm" in instruction.backend_config:
        instruction.backend_config = _ALGORITHM.sub(b"", instruction.backend_config)


def _clear_names(message: Any) -> None:
    message.name = message.entry_computation_name = ""
    for entry in message.frontend_attributes.entries:
        if entry.key == "fingerprint_before_lhs":  # of the module's text
            entry.value = ""
    for computation in message.computations:
        computation.name = ""
        computation.program_shape.ClearField("parameter_names")


def _orders(result: Module) -> list[tuple[int, list[int]]]:
    """Where each changed computation stood in the input, and each of its instructions. Empty after a rewrite.

    A result that is only an order needs no module, and is replayed and verified in half the time.
    """
    read: dict[str, Computation] = result.origin.computations
    if list(read) != list(result.computations):
        return []
    orders = []
    for place, (old, new) in enumerate(zip(read.values(), result.computations.values(), strict=True)):
        if new is old:
            continue
        if new.root_name != old.root_name or set(new.instructions) != set(old.instructions):
            return []
        positions = {name: at for at, name in enumerate(old.names)}
        orders.append((place, [positions[name] for name in new.names]))
    return orders


def _in_orders(source: Module, orders: list[tuple[int, list[int]]]) -> Module:
    read, changed = list(source.computations.values()), {}
    for place, order in orders:
        old = read[place]
        if sorted(order) != list(range(len(old.instructions))):
            raise ValueError("not an order of this computation")
        changed[old.name] = replace(old, instructions=tuple(old.instructions[at] for at in order))
    return replace(source, computations=source.computations | changed)


def _strip_labels(result: Module, written: bytes) -> tuple[bytes, Origins]:
    """`written` is `result` as a proto."""
    source, message = (decode_module(each, "the module") for each in (result.origin.data, written))
    origins = [
        result.computations[computation.name].by_name[each.name].origin
        for computation in message.computations
        for each in computation.instructions
    ]
    for instruction, model in _with_models(message, origins, source):
        for name in _INHERITED:
            if _label(instruction, name) == _label(model, name):
                instruction.ClearField(name)
    first_users = {frame: place for place, frame in reversed(list(enumerate(_frames(source))))}
    _map_frames(message, first_users.__getitem__)
    return bytes(message.SerializeToString()), origins


def _restore_labels(stripped: bytes, origins: Origins, data: bytes) -> bytes | None:
    """The stored result, as a result for the module `data`. None if a name that a rewrite chose is taken there."""
    source, message = (decode_module(each, "the module") for each in (data, stripped))
    _map_frames(message, _frames(source).__getitem__)
    for instruction, model in _with_models(message, origins, source):
        _inherit(instruction, model)
    read = {each.id: each for each in source.computations}
    for computation in message.computations:
        computation.name = read.get(computation.id, computation).name
    for names in ([each.name for each in _instructions(message)], [each.name for each in message.computations]):
        if len(set(names)) < len(names):
            return None
    for name in ("computations", "schedule"):
        source.ClearField(name)
    source.computations.extend(message.computations)
    source.schedule.CopyFrom(message.schedule)
    return bytes(source.SerializeToString())


def _inherit(instruction: Any, model: Any) -> None:
    if not instruction.HasField("name"):
        instruction.name = model.name
    if model.HasField("metadata") and not instruction.HasField("metadata"):
        instruction.metadata.CopyFrom(model.metadata)
    if instruction.HasField("backend_config"):  # a rewrite's own
        return
    if model.HasField("backend_config"):
        instruction.backend_config = model.backend_config
    if model.HasField("backend_config_payload"):
        instruction.backend_config_payload.CopyFrom(model.backend_config_payload)


def _frames(message: Any) -> list[int]:
    return [each.metadata.stack_frame_id for each in _instructions(message)]


def _map_frames(message: Any, new_id: Callable[[int], int]) -> None:
    """What a rewrite adds points into its input's table of source lines. Stored, it points at an instruction."""
    for each in _instructions(message):
        if each.metadata.HasField("stack_frame_id"):
            each.metadata.stack_frame_id = new_id(each.metadata.stack_frame_id)


def _label(instruction: Any, name: str) -> object:
    return getattr(instruction, name) if instruction.HasField(name) else None


def _with_models(message: Any, origins: Origins, source: Any) -> Iterator[tuple[Any, Any]]:
    """Each instruction that stems from one of the input, with that one."""
    for instruction, origin in zip(_instructions(message), origins, strict=True):
        if origin:
            yield instruction, source.computations[origin[0]].instructions[origin[1]]


def _instructions(message: Any) -> Iterator[Any]:
    return (each for computation in message.computations for each in computation.instructions)
