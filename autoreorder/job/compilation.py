"""One program's way through XLA, which has the last word on memory.

After each compile, XLA's own allocation is read. If that breaks the limit, the search goes on with the difference and
XLA compiles again. Whatever follows a compile is agreed first, so all hosts compile alike and equally often.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from . import answers
from .compile_facts import Facts, has_slices_in_graphs, without_rematerialization, without_slices_in_graphs
from .dispatch import KEPT, SMALL_BYTES, Answer
from .hosts import named
from .outline import outline_of
from .program import Program, allocated_bytes
from .releases import is_before_0_12
from .sizes import format_size

# What may follow a compile: nothing, a search, XLA's own order for its figure, or XLA without us for good.
DONE, _SEARCH, _COMPARE, STOCK = "done", "search", "compare", "stock"
_MOST_SEARCHES = 4
_TABLES = 0.001  # of the temporaries of XLA's own order: the few tables of pointers that another order may add
_XLAS_SHARE = 0.8  # of a GPU: beyond that, XLA rematerializes (`gpu_hlo_schedule.cc`)
_SERIALIZED = (
    "xla_gpu_enable_command_buffer names DYNAMIC_SLICE_FUSION, so this JAX runs the copies to and from the host in "
    "series with the kernels, and the step will be slower than predicted; leave that kind out"
)


class _OtherFlags(Exception):
    """Ends a compile at the hook, since the result needs other flags than it began with."""


def our_options(program: Program) -> Any:
    is_ours = program.backend.platform == "gpu" and program.job.settings.picks(program.name)
    return without_rematerialization(program.options) if is_ours else program.options


def compile_stock(program: Program) -> None:
    program.executable, program.is_stock = None, True  # a loaded executable holds memory
    program.executable = program.compile(program.options, lambda _: None)


class Compilation:
    """It sets the program's `executable` and `answer`."""

    def __init__(self, program: Program) -> None:
        self._program, self._settings, self._options = program, program.job.settings, our_options(program)
        self._data = b""  # the module as XLA scheduled it
        self._insists = False  # on a search, whatever the module looks like
        self._searches = self._correction = 0
        self._xlas_bytes: int | None = None  # what XLA allocates for its own order, if that has been compiled

    def run(self) -> bool:
        """Returns whether XLA called the pass."""
        program = self._program
        try:
            answers.introduce_early(program)
            self._compile_ours()
            while self._data and not program.is_stock and self._go_on(*self._agreed_step()):
                pass
        except BaseException:
            with suppress(Exception):  # the store may be what has failed
                if program.has_met:
                    program.meeting.fail()
            raise
        finally:  # a compile that fails after the pass needs its dump most
            if self._searches:
                program.job.dispatcher.save(program.answer.module or self._data, program.name, self._data, "reordered")
        program.answer = replace(self._judged(), module=None)
        return bool(self._data)

    def _go_on(self, step: str, correction: int) -> bool:
        program = self._program
        if step == _SEARCH:
            self._insists, self._correction = True, correction
            self._compile_ours()
        elif step == _COMPARE:
            self._xlas_bytes = allocated_bytes(program.compile(self._options, lambda _: None))
        elif step == STOCK:
            if program.answer.module:
                why = f"ours needs {format_size(program.allocated_bytes or 0)} of temporaries, which is too much"
                program.answer = program.answer.as_kept(why)
            compile_stock(program)
        return step != DONE

    def _compile_ours(self) -> None:
        self._program.executable = None
        try:
            self._program.executable = self._program.compile(self._options, self._in_hook)
        except _OtherFlags:
            self._program.executable = self._program.compile(self._options, self._in_hook_again)

    def _in_hook(self, data: bytes) -> bytes | None:
        program, dispatcher, outline = self._program, self._program.job.dispatcher, outline_of(data)
        platform = program.backend.platform
        self._data, reason = data, "" if self._insists else dispatcher.reason_to_pass_over(outline, platform)
        if not reason or (platform == "cpu" and self._settings.picks(program.name)):
            dispatcher.save(data, program.name, data)
        if reason:
            program.answer = answer = Answer(KEPT, reason)
            if outline.has_collectives and (not outline.has_one_order or outline.most_temporary_bytes > SMALL_BYTES):
                program.meeting.confirm(answer, program.meeting.settle(answer))  # another host may not pass it over
            return None
        self._searches += 1
        program.answer = answers.agreed_answer(program, data, self._facts())
        is_serialized = program.answer.has_slice_copies and is_before_0_12(program.flags.jax_version)
        if is_serialized and has_slices_in_graphs(self._options):
            if options := without_slices_in_graphs(self._options):
                self._options = options
                raise _OtherFlags
            program.answer = program.answer.with_warning(f"{program.name}: {_SERIALIZED}")
        return program.answer.module

    def _in_hook_again(self, data: bytes) -> bytes | None:
        """The same result, with the labels of this compile."""
        program, first = self._program, self._program.answer
        agreed = first.to_json() | {"process": program.backend.process_index()}
        again = answers.solve(program, data, replace(self._facts(), machine=first.machine), agreed)
        program.meeting.confirm(again, agreed)
        self._data, program.answer = data, replace(first, module=again.module, output=again.output)
        return again.module

    def _facts(self) -> Facts:
        return replace(self._program.flags, rematerializes=False, correction_bytes=self._correction)

    def _agreed_step(self) -> tuple[str, int]:
        own = self._own_step()
        step, correction = self._program.meeting.decide(own) if self._program.has_met else own
        return step, correction

    def _own_step(self) -> tuple[str, int]:
        program, answer, taken = self._program, self._program.answer, self._program.allocated_bytes
        if taken is None or not self._settings.picks(program.name):
            return DONE, 0
        if answer.output is None:
            if taken > SMALL_BYTES and program.machine:
                program.answer = replace(answer, machine=program.machine, held_bytes=program.held_bytes)
            if self._excess(taken) > 0 and not self._searches:
                return _SEARCH, 0
            return STOCK if self._xla_would_rematerialize(taken) else DONE, 0
        is_relative = answer.limit == "input" and answer.module is not None
        if is_relative and self._xlas_bytes is None and taken > (answer.limit_bytes or 0) * (1 + _TABLES):
            return _COMPARE, 0  # that limit is a prediction too
        excess, is_too_large = self._excess(taken), taken > self._room()
        if excess > 0 and not answer.misses_limit and self._searches < _MOST_SEARCHES:
            predicted = answer.output["temporary_bytes"]
            only_relative = is_relative and not (is_too_large and self._settings.makes_fit)
            correction = (answer.limit_bytes or 0) - predicted + excess if only_relative else taken - predicted
            return _SEARCH, max(correction, self._correction + excess)
        if answer.module is None:
            return STOCK if self._xla_would_rematerialize(taken) else DONE, 0
        is_as_stated = answer.limit in ("size", "none") and excess <= 0 and not self._cannot_run(taken)
        return STOCK if (is_too_large and not is_as_stated) or (is_relative and excess > 0) else DONE, 0

    def _excess(self, taken: int) -> int:
        """Over the limit that is in force."""
        answer, limit = self._program.answer, self._room() if self._settings.makes_fit else math.inf
        if answer.limit == "input" and answer.module and self._xlas_bytes is not None:
            limit = min(limit, self._xlas_bytes * (1 + _TABLES))
        elif answer.limit == "size" and answer.limit_bytes is not None:
            limit = min(limit, answer.limit_bytes)
        return 0 if taken <= limit else taken - int(limit)

    def _cannot_run(self, taken: int) -> bool:
        """A stated limit may cut into the reserve, but not make a real GPU fail where XLA alone might not."""
        answer = self._program.answer
        if not (answer.machine and answer.machine.is_present):
            return False
        return answer.held_bytes + taken > (answer.machine.pool_bytes or answer.machine.device_bytes)

    def _room(self) -> float:
        room = self._program.answer.room_bytes
        return math.inf if room is None else room

    def _xla_would_rematerialize(self, taken: int) -> bool:
        """Then XLA's own order is not yet what the job would have had without us."""
        program = self._program
        if self._options is program.options or taken <= SMALL_BYTES or not program.flags.rematerializes:
            return False
        base = program.flags.device_memory_size or _XLAS_SHARE * program.devices[0].device_memory_bytes_limit
        return bool(taken > (base - program.held_bytes) * (program.flags.slop_factor or 100) / 100)

    def _judged(self) -> Answer:
        """The answer, in the light of XLA's figure and of this host's own memory."""
        program, answer, taken = self._program, self._program.answer, self._program.allocated_bytes
        if taken is None or answer.output is None:
            return answer
        excess = self._excess(taken)
        if answer.limit == "input" and not excess:
            answer = replace(answer, limit_bytes=max(self._xlas_bytes or answer.limit_bytes or 0, taken))
        missed = f"the memory limit of {taken - excess:,} bytes is not met: XLA allocated {taken:,}" if excess else ""
        if answer.machine and program.machine:
            answer = replace(answer, machine=answer.machine.with_worst_of([vars(program.machine)]))
            if self._settings.makes_fit and not missed and taken > (answer.room_bytes or 0):
                late = named([program.job.process])
                missed = f"{late} has less memory free than the others, which had their result before it told them"
        if missed and not answer.misses_limit:
            answer = answer.with_warning(f"{program.name}: {missed}")
        return replace(answer, shortfall=missed or ("" if answer.misses_limit else answer.shortfall))
