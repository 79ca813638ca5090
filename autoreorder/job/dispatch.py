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

from .compile_facts import Facts
from .outline import Outline

OFF_SWITCH = "AUTOREORDER_DISABLE"
REORDERED, REPLAYED, KEPT = "reordered", "replayed", "kept"
RECORD_VERSION = 1
SMALL_BYTES = 16 << 20  # a module with less in temporaries has nothing that is worth a rewrite


def is_switched_off() -> bool:
    return os.environ.get(OFF_SWITCH, "").lower() not in ("", "0", "false", "no")


@dataclass(frozen=True)
class Settings:
    """As much of the options as is needed here, in values that JSON can hold."""

    digest: str  # of all that decides an order
    only: str | None
    strict: bool
    record: str | None
    dump_to: str | None
    planned: list[str]  # the names of the modules that have a plan
    minimizes_memory: bool
    splits: bool  # a collective may be split, which can gain even in a module with one order
    ample_bytes: int | None  # with more temporaries than this, a module may need a search for memory's sake
    gpu: str = ""  # the cluster's
    fits_device: bool = False  # the memory limit is the device, so the size of JAX's pool decides orders too

    def has_choices(self, outline: Outline, is_for_cpu: bool) -> bool:
        """Time is won only by overlap. The answer is the same on every host, as it rests on structure alone."""
        temporary_bytes = outline.most_temporary_bytes
        if outline.name in self.planned or (self.planned and is_for_cpu and outline.devices > 1):
            return True  # so that a plan for another program says so
        if self.ample_bytes is not None and temporary_bytes > self.ample_bytes:
            return True
        if outline.has_one_order:
            return outline.has_async and self.splits and temporary_bytes > SMALL_BYTES
        return outline.has_async or self.minimizes_memory


@dataclass(frozen=True)
class Answer:
    """What became of one module."""

    outcome: str
    reason: str
    module: bytes | None = None  # None keeps XLA's order
    input: dict[str, Any] | None = None  # the simulated figures
    output: dict[str, Any] | None = None
    messages: list[tuple[int, str]] = field(default_factory=list)  # each with its level of logging
    shortfall: str = ""  # what `strict` makes an error
    collectives: str = ""  # a digest of their order; empty if the module was not read
    moves_collectives: bool = False


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        solve: Callable[[bytes, str, Facts | None], Answer],
        log: Callable[[int, str], None],
        error: type[Exception],
    ) -> None:
        self.settings, self.log = settings, log
        self._solve, self._error = solve, error
        self.records: list[dict[str, Any]] = []
        self._said: set[str] = set()

    def __call__(self, data: bytes, outline: Outline, facts: Facts | None) -> Answer:
        name, is_for_cpu = outline.name, facts is not None and facts.platform == "cpu"
        if not self._is_picked(name):
            return self._record(name, Answer(KEPT, "its name does not match `only`"))
        has_choices = self.settings.has_choices(outline, is_for_cpu)
        if has_choices or is_for_cpu:
            self._save(data, name, data)
        if not has_choices:
            return self._pass_over(name, is_for_cpu)
        answer = self._solve(data, name, facts)
        if answer.shortfall and self.settings.strict:
            self._record(name, replace(answer, outcome=KEPT, reason=answer.shortfall, output=answer.input))
            raise self._error(f"{name}: {answer.shortfall}. With `strict`, that is an error")
        for level, message in answer.messages:
            self.log(level, message)
        self._save(answer.module or data, name, data, "reordered")
        return self._record(name, answer)

    def note_precompiled(self, name: str) -> None:
        """For a program that JAX did not compile here. Its key in JAX's cache holds our options."""
        if not self._is_picked(name):
            self._record(name, Answer(KEPT, "its name does not match `only`"))
            return
        reason = "it came from JAX's compilation cache or from another host, in the order that these options gave it"
        self.say_once(logging.INFO, f"{name}: {reason}")
        if self.settings.dump_to:
            self.say_once(
                logging.WARNING,
                f"a program from JAX's compilation cache is not saved in {self.settings.dump_to}; set "
                "JAX_ENABLE_COMPILATION_CACHE=false on all hosts for one run",
            )
        self._record(name, Answer(REPLAYED, reason))

    def note_gpu(self, kind: str) -> None:
        """Our A100-40GB is JAX's "NVIDIA A100-SXM4-40GB", and our RTXPRO6000 has blanks there."""
        spelled = kind.upper().replace(" ", "")
        if self.settings.gpu and not all(part in spelled for part in self.settings.gpu.upper().split("-")):
            self.say_once(
                logging.WARNING,
                f"the program is compiled for {kind!r}, but the cluster's GPU is the {self.settings.gpu}. Step times, "
                "the GPU's memory and whether XLA rematerializes are predicted for that one; set the option `cluster`",
            )

    def say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.log(level, message)

    def warn_of_unused_options(self) -> None:
        """At the end of a job or an installation."""
        names = sorted({each["module"] for each in self.records})
        if names and not any(map(self._is_picked, names)):
            listed = ", ".join(names[:20])
            self.say_once(logging.WARNING, f"no module's name matched {self.settings.only!r}; there were {listed}")
        elif names and self.settings.planned and all(each["outcome"] != REPLAYED for each in self.records):
            planned = ", ".join(self.settings.planned)
            self.say_once(logging.WARNING, f"no module was given the order of the plan, which was made for {planned}")

    def _is_picked(self, name: str) -> bool:
        return self.settings.only is None or re.search(self.settings.only, name) is not None

    def _pass_over(self, name: str, is_for_cpu: bool) -> Answer:
        if not is_for_cpu:
            return self._record(name, Answer(KEPT, "it has nothing to reorder"))
        reason = "on CPU devices XLA runs no collective beside other work, so no order is faster than another"
        self.say_once(logging.INFO, f"programs for the CPU are not reordered: {reason}")
        return self._record(name, Answer(KEPT, reason))

    def _record(self, name: str, answer: Answer) -> Answer:
        record = {
            "version": RECORD_VERSION,
            "module": name,
            "outcome": answer.outcome,
            "reason": answer.reason,
            "input": answer.input,
            "output": answer.output,
            "warnings": [message for level, message in answer.messages if level >= logging.WARNING],
        }
        self.records.append(record)
        if self.settings.record is None:
            return answer
        try:
            with open(self.settings.record, "ab", buffering=0) as file:  # one write, as other processes append too
                file.write(json.dumps(record).encode() + b"\n")
        except OSError as error:
            raise self._error(f"{self.settings.record}: cannot be written: {error.strerror or error}") from error
        return answer

    def _save(self, data: bytes, name: str, as_it_came: bytes, subfolder: str = "") -> None:
        if self.settings.dump_to is None:
            return
        folder = Path(self.settings.dump_to, subfolder)
        stem = re.sub(r"[^\w.-]", "_", name)[:100] + "." + hashlib.blake2b(as_it_came, digest_size=4).hexdigest()
        partial = folder / f".{os.urandom(8).hex()}.partial"  # other processes save the same file
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(folder / f"{stem}.hook.pb")
        except OSError as error:
            raise self._error(f"{folder}: cannot be created or written: {error.strerror or error}") from error


def pack(fields: dict[str, Any], module: bytes | None) -> bytes:
    """A line of JSON and a module: what the job and our process send each other, and what the cache stores."""
    return json.dumps([fields, len(module or b"")]).encode() + b"\n" + (module or b"")


def unpack(data: bytes) -> tuple[dict[str, Any], bytes | None]:
    """Raises `ValueError` for data that was cut short."""
    line, _, module = data.partition(b"\n")
    fields, size = json.loads(line)
    if len(module) != size:
        raise ValueError(f"expected a module of {size} bytes, not {len(module)}")
    return fields, module or None


def pack_answer(answer: Answer) -> bytes:
    return pack({**vars(answer), "module": None}, answer.module)


def unpack_answer(data: bytes) -> Answer:
    fields, module = unpack(data)
    return Answer(**{**fields, "module": module})
