"""What the pass does around a search, wherever the search runs: it picks modules, and logs, records and saves them."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .machine import Machine
from .outline import Outline
from .pools import pinned_bytes
from .sizes import format_size

OFF_SWITCH = "AUTOREORDER_DISABLE"
REORDERED, REPLAYED, KEPT = "reordered", "replayed", "kept"
RECORD_VERSION = 1  # keys have only been added
SMALL_BYTES = 16 << 20  # a module with less in temporaries has nothing that is worth a rewrite
STEP_ARGUMENT_BYTES = 256 << 20  # a large module that is given less makes the job's first state, as a rule

Fields = dict[str, Any]  # that JSON can hold
Ask = Callable[[str, Fields, bytes | None], tuple[Fields, bytes | None]]  # a kind of request, its fields and a module


def is_switched_off() -> bool:
    return os.environ.get(OFF_SWITCH, "").lower() not in ("", "0", "false", "no")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """As much of the options as is needed here, in values that JSON can hold."""

    digest: str  # of all that decides an order, but for the machine
    only: str | None
    strict: bool
    record: str | None
    dump_to: str | None
    checks_hosts: bool
    planned: list[str]  # the names of the modules that have a plan
    minimizes_memory: bool
    splits: bool  # a collective may be split, which can gain even in a module with one order
    ample_bytes: int | None  # with more temporaries than this, a module may need a search for memory's sake
    makes_fit: bool  # a step that does not fit its GPU is to be made to
    # For each GPU, as far as the user stated them.
    device_bytes: int | None
    reserve_bytes: int | None
    host_limit_bytes: int
    features: Fields  # for each module of this package that is to be attached, its settings

    def picks(self, name: str) -> bool:
        return self.only is None or re.search(self.only, name) is not None

    def has_choices(self, outline: Outline, platform: str) -> bool:
        """Time is won only by overlap. The answer is the same on every host, as it rests on structure alone."""
        temporary_bytes = outline.most_temporary_bytes
        if outline.name in self.planned or (self.planned and platform == "cpu" and outline.devices > 1):
            return True  # so that a plan for another program says so
        if self.ample_bytes is not None and temporary_bytes > self.ample_bytes:
            return True
        wants_all = "mock" in self.features or "remat" in self.features  # for a verdict; for the order of an edit
        is_step = wants_all or (self.makes_fit and outline.argument_bytes > STEP_ARGUMENT_BYTES)
        if outline.is_large and is_step and platform == "gpu":
            return True
        if outline.has_one_order:
            return outline.has_async and self.splits and temporary_bytes > SMALL_BYTES
        return outline.has_async or self.minimizes_memory


@dataclass(frozen=True)
class Answer:
    """What became of one module. Amounts are for each GPU."""

    outcome: str
    reason: str
    module: bytes | None = None  # None keeps XLA's order
    input: Fields | None = None  # the simulated figures
    output: Fields | None = None
    messages: list[tuple[int, str]] = field(default_factory=list)  # each with its level of logging
    shortfall: str = ""  # what `strict` makes an error

    limit: str = ""  # the kind that was in force for the temporaries: input, device, size or none
    limit_bytes: int | None = None
    misses_limit: bool = False  # the search did, and that is the shortfall
    held_bytes: int = 0  # arguments and results
    has_slice_copies: bool = False

    machine: Machine | None = None  # that it was made for
    target: Fields | None = None  # the same for people, with the source of each figure
    assumptions: str = ""
    wants_link: bool = False  # it offloads, at a rate that nobody has measured or stated

    # For other hosts.
    plan: str = ""
    collectives: str = ""  # a digest of their order; empty if that is XLA's own

    @classmethod
    def from_json(cls, fields: Fields, module: bytes | None = None) -> Answer:
        return replace(cls(**fields), module=module, machine=Machine.from_json(fields["machine"]))

    def to_json(self) -> Fields:
        """Without the module."""
        return vars(self) | {"module": None, "machine": self.machine and vars(self.machine)}

    @property
    def room_bytes(self) -> int | None:
        """What the GPU leaves for temporaries. It is negative if the arguments alone do not fit."""
        return self.machine.free_bytes - self.held_bytes if self.machine else None

    @property
    def gist(self) -> str:
        """The reason, for an answer that is passed on: less where this one came from."""
        if self.outcome == KEPT:
            return f"XLA's order, since {self.reason}"
        return self.reason.partition(": ")[2] if self.outcome == REPLAYED else self.reason

    def as_kept(self, reason: str) -> Answer:
        """For a job that gets XLA's own executable after all."""
        unchanged: Fields = {"module": None, "plan": "", "collectives": "", "has_slice_copies": False}
        return replace(self, outcome=KEPT, reason=reason, output=self.input, **unchanged)

    def with_warning(self, message: str) -> Answer:
        return replace(self, messages=[*self.messages, (logging.WARNING, message)])


class Dispatcher:
    def __init__(self, settings: Settings, log: Callable[[int, str], None], error: type[Exception]) -> None:
        self.settings, self.log, self._error = settings, log, error
        self.records: list[Fields] = []
        self._said: set[str] = set()

    def reason_to_pass_over(self, outline: Outline, platform: str) -> str:
        """Empty for a module that is worth a search."""
        if not self.settings.picks(outline.name):
            return "its name does not match `only`"
        if self.settings.has_choices(outline, platform):
            return ""
        if platform != "cpu":
            return "it has nothing to reorder"
        reason = "on CPU devices XLA runs no collective beside other work, so no order is faster than another"
        if "mock" not in self.settings.features:  # where the CPU stands in for small work
            self.say_once(logging.INFO, f"programs for the CPU are not reordered: {reason}")
        return reason

    def run(self, data: bytes, outline: Outline, solve: Callable[[], Answer]) -> bytes | None:
        """The whole pass, for a compile that shows us nothing but the module."""
        if reason := self.reason_to_pass_over(outline, ""):
            self.conclude(outline.name, Answer(KEPT, reason))
            return None
        self.save(data, outline.name, data)
        answer = solve()
        self.conclude(outline.name, answer)
        self.save(answer.module or data, outline.name, data, "reordered")
        return answer.module

    def conclude(self, name: str, answer: Answer, allocated: int | None = None, tags: Fields | None = None) -> Fields:
        """Says and records what the job gets. `allocated` is XLA's figure, and a tag is a field and its words."""
        if answer.shortfall and self.settings.strict:
            self.write(record_of(name, answer.as_kept(answer.shortfall), allocated))
            raise self._error(f"{name}: {answer.shortfall}. With `strict`, that is an error")
        tags = tags or {}
        record = record_of(name, answer, allocated) | {key: each for key, (each, _) in tags.items()}
        if (written := (record["remat"] or {}).get("chosen") and record["remat"]["as_written"]) and answer.output:
            change = step_change(written["step_us"], answer.output["step_us"])  # and not from the edit in XLA's order
            reason, count = re.subn(r"step [-+].*?simulated\)", change, answer.reason)
            answer = replace(answer, reason=reason if count else f"{reason}; {change}")
            record["reason"] = answer.reason
        if answer.input or any(words for _, words in tags.values()) or record["fits"] is False:
            self.log(logging.INFO, _line(name, answer, allocated, [words for _, words in tags.values()]))
        for level, message in answer.messages:
            self.log(level, message)
        return self.write(record)

    def say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.log(level, message)

    def warn_of_unused_options(self) -> None:
        """At the end of a job or an installation."""
        names = sorted({each["module"] for each in self.records})
        if names and not any(map(self.settings.picks, names)):
            listed = ", ".join(names[:20])
            self.say_once(logging.WARNING, f"no module's name matched {self.settings.only!r}; there were {listed}")
        elif names and self.settings.planned and all(each["outcome"] != REPLAYED for each in self.records):
            planned = ", ".join(self.settings.planned)
            self.say_once(logging.WARNING, f"no module was given the order of the plan, which was made for {planned}")

    def write(self, record: Fields) -> Fields:
        """A record that is written again gets a second line in the file."""
        if not any(each is record for each in reversed(self.records)):
            self.records.append(record)
        if self.settings.record is None:
            return record
        try:
            with open(self.settings.record, "ab", buffering=0) as file:  # one write, as other processes append too
                file.write(json.dumps(record).encode() + b"\n")
        except OSError as error:
            raise self._error(f"{self.settings.record}: cannot be written: {error.strerror or error}") from error
        return record

    def save(self, data: bytes, name: str, as_it_came: bytes, subfolder: str = "") -> None:
        if self.settings.dump_to is None:
            return
        folder = Path(self.settings.dump_to, subfolder)
        stem = file_stem(name) + "." + hashlib.blake2b(as_it_came, digest_size=4).hexdigest()
        partial = folder / f".{os.urandom(8).hex()}.partial"  # other processes save the same file
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(folder / f"{stem}.hook.pb")
        except OSError as error:
            raise self._error(f"{folder}: cannot be created or written: {error.strerror or error}") from error


def file_stem(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:100]


def _temporary_bytes(answer: Answer, allocated: int | None) -> int | None:
    return answer.output["temporary_bytes"] if allocated is None and answer.output else allocated


def record_of(name: str, answer: Answer, allocated: int | None) -> Fields:
    taken = _temporary_bytes(answer, allocated)
    return {
        "version": RECORD_VERSION,
        "module": name,
        "outcome": answer.outcome,
        "reason": answer.reason,
        "input": answer.input,
        "output": answer.output,
        "warnings": [message for level, message in answer.messages if level >= logging.WARNING],
        "allocated_bytes": allocated,
        "limit_bytes": answer.limit_bytes,
        "fits": None if taken is None or answer.room_bytes is None else taken <= answer.room_bytes,
        "target": answer.target,
        "remat": None,
        "trial": None,
    }


def step_change(before_us: float, after_us: float) -> str:
    share = after_us / (before_us or 1) - 1
    return f"step {share:+.1%} ({before_us / 1e3:,.2f} -> {after_us / 1e3:,.2f} ms, simulated)"


def _line(name: str, answer: Answer, allocated: int | None, more: list[str]) -> str:
    """All that a user needs in order to approve the job."""
    openings = {KEPT: f"{name} keeps XLA's order: ", REORDERED: f"{name}: reordered; ", REPLAYED: f"{name}: replayed "}
    parts, taken, machine = (
        [openings[answer.outcome] + answer.reason, *more],
        _temporary_bytes(answer, allocated),
        answer.machine,
    )
    if machine and taken is not None:
        needed = (machine.resident_bytes or 0) + answer.held_bytes + taken
        beside = f" and {format_size(machine.resident_bytes)} beside the step" if machine.resident_bytes else ""
        parts.append(
            f"{'fits' if needed <= machine.usable_bytes else 'does not fit'}: {format_size(needed)} of "
            f"{format_size(machine.usable_bytes)} on each {machine.gpu}, with {format_size(taken)} of temporaries "
            f"({'predicted' if allocated is None else 'allocated by XLA'}){beside}"
        )
    elif taken is not None and answer.input:
        parts.append(f"temporaries {format_size(answer.input['temporary_bytes'])} -> {format_size(taken)}")
    if machine and answer.output and answer.output["host_bytes"]:
        pinned = machine.gpus_per_node * pinned_bytes(answer.output["host_bytes"], machine.pinned_pool_bytes or 0)
        ram = f" of {format_size(machine.gpus_per_node * machine.host_bytes)}" if machine.host_bytes else ""
        parts.append(f"pins {format_size(pinned)}{ram} on each node")
    return "; ".join(filter(None, [*parts, answer.assumptions]))


def pack(fields: Fields, module: bytes | None) -> bytes:
    """A line of JSON and a module: what the job and our process send each other, and what the cache stores."""
    return json.dumps([fields, len(module or b"")]).encode() + b"\n" + (module or b"")


def unpack(data: bytes) -> tuple[Fields, bytes | None]:
    """Raises `ValueError` for data that was cut short."""
    line, _, module = data.partition(b"\n")
    fields, size = json.loads(line)
    if len(module) != size:
        raise ValueError(f"expected a module of {size} bytes, not {len(module)}")
    return fields, module or None
