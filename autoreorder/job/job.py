"""The pass inside a job. It sees every program that JAX compiles or loads, and is what features plug into.

A feature is a module of this package with a function `attach(job, settings)`, which `Settings.features` names.
"""

from __future__ import annotations

import atexit
import importlib
import inspect
import json
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

from . import answers, hosts, jax_cache
from .compilation import Compilation, compile_stock, our_options
from .compile_facts import facts_from_environment, read_facts
from .dispatch import KEPT, Answer, Ask, Dispatcher, Fields, record_of
from .meeting import HOSTS, Meeting, SharedMeeting
from .outline import outline_of
from .process import Process
from .program import ByModule, Program

_TAG = "autoreorder."  # begins the names of our attributes of a StableHLO module
_LOST_ITS_TRIAL = Answer(KEPT, "ours lost an earlier trial")

_signature = cache(inspect.signature)


class _Scheduled(BaseException):
    """Carries a module out of a compile that ends at the hook, past any `except Exception` of JAX's."""


@dataclass
class _Getting:
    """One call of `compile_or_get_cached`."""

    salt: str  # for the key of JAX's cache; only a second try has one, after an entry that would not do
    changes: Fields | None  # as for `compile_again`
    compiled: Program | None = None
    note: Fields | None = None  # of the entry that was loaded instead


class _Thread(threading.local):
    ends_at_hook = False
    getting: _Getting | None = None


class Job(Process):
    def __init__(self, dispatcher: Dispatcher, ask: Ask, error: type[Exception]) -> None:
        super().__init__(dispatcher, ask, error)
        self.listeners: list[Callable[[Program], None]] = []  # each program is shown to them, once it is recorded
        self.as_written = ByModule()  # for a module that a feature edited, the one that JAX made
        self.changes = ByModule()  # for such a module, options of the pass that replace the job's
        self.choose_changes: Callable[[Program], Fields | None] = lambda _: {}  # as for `compile_again`
        self._thread = _Thread()

    # For features.

    def situation(self, devices: Sequence[Any], options: Any = None, arguments: Iterable[Any] = ()) -> Fields:
        """What `Solver.options_for` takes. `options` are JAX's `CompileOptions`, and `arguments` are avals."""
        import jax
        from jax._src import compiler

        devices = list(devices)
        facts = read_facts(devices[0].client.platform, jax.__version__, options or compiler.get_compile_options(1, 1))
        machine = self.machine(devices, ((each.shape, each.dtype.itemsize) for each in arguments))
        if machine and (store := self.store_for(devices)):
            machine = machine.with_worst_of(store.posts(HOSTS).values())
        return asdict(replace(facts, rematerializes=False, machine=machine))

    def scheduled(self, compile_: Callable[[], object]) -> bytes:
        """The `HloModuleProto` that the pass would get in `compile_()`, which ends there and leaves no trace."""
        self._thread.ends_at_hook = True
        try:
            compile_()
        except _Scheduled as stopped:
            return bytes(stopped.args[0])
        finally:
            self._thread.ends_at_hook = False
        raise self.error("XLA compiled a program without scheduling it, or JAX had compiled it before")

    def tag(self, module: Any, key: str, field: Any, line: str = "") -> None:
        """Gives the record of a StableHLO module a field, and its line some words. JAX's cache key covers both."""
        from jax._src.lib.mlir import ir

        module.operation.attributes[_TAG + key] = ir.StringAttr.get(json.dumps([field, line]), module.context)

    def amend(self, program: Program, **fields: Any) -> None:
        """Adds to a program's record, which is then written again."""
        program.record.update(fields)
        self.dispatcher.write(program.record)

    def compile_again(self, program: Program, changes: Fields | None) -> Program:
        """With these `changes`, or with None as XLA would without us. All hosts must make the same call.

        Nothing is said, written or taken from JAX's cache.
        """
        module = self.as_written.get(program.module, program.module) if changes is None else program.module
        other = Program(self, program.call | {"module": module}, self._unwrapped_compile, changes)
        if changes is None:
            compile_stock(other)
        else:  # the first executable's arrays may be in the pool by now
            other.machine = program.machine and program.machine.with_worst_of([self.link])
            Compilation(other).run()
        other.record = record_of(other.name, other.answer, other.allocated_bytes)
        return other

    def measure_link(self, devices: Sequence[Any]) -> None:
        """For GPUs that exist. It takes three seconds, and from then on a `situation` has the rates."""
        devices, store = list(devices), self.store_for(devices)
        meeting = (
            SharedMeeting(store, "link", hosts.processes_of(devices), "", self.error, False) if store else Meeting()
        )
        if machine := self.machine(devices, ()):
            answers.measure_link(self, meeting, machine, devices[0].client.local_devices())

    # JAX's side.

    def wrap_jax(self) -> None:
        from jax._src import cache_key, compilation_cache, compiler

        super().wrap_jax()
        self.wrap(compiler, "compile_or_get_cached", self._get_program)
        self._unwrapped_compile = compiler.backend_compile_and_load
        self.wrap(compiler, "backend_compile_and_load", self._compile)
        self.wrap(cache_key, "custom_hook", self._cache_key)
        self.wrap(compilation_cache, "combine_executable_and_time", self._write_entry)
        self.wrap(compilation_cache, "extract_executable_and_time", self._read_entry)
        self.listeners.clear()
        for name, settings in self.settings.features.items():
            importlib.import_module(f".{name}", __package__).attach(self, settings)
        atexit.register(self.dispatcher.warn_of_unused_options)

    def detach(self) -> None:
        super().detach()
        atexit.unregister(self.dispatcher.warn_of_unused_options)
        self.dispatcher.warn_of_unused_options()

    def on_stray_module(self, data: bytes, is_candidate: bool) -> bytes | None:
        outline = outline_of(data)
        if is_candidate and not outline.has_async:
            return None
        if self.on_program:
            self.on_program()
        facts = replace(facts_from_environment(), multi_streaming=True)  # the compile may set it, and this is safe
        request = {"name": outline.name, "facts": asdict(facts)}
        return self.dispatcher.run(data, outline, lambda: Answer.from_json(*self.ask("answer", request, data)))

    def _get_program(self, inner: Any, *arguments: Any, **named: Any) -> Any:
        from jax._src import cache_key, compiler, config

        if self.on_program:
            self.on_program()
        given = dict(_signature(inner).bind(*arguments, **named).arguments)
        call = {name: given[name] for name in ("backend", "executable_devices", "host_callbacks")}
        call |= {"module": given["computation"], "options": given["compile_options"]}
        if self._thread.ends_at_hook:
            return compiler.backend_compile_and_load(**call)
        if self.settings.digest not in cache_key.custom_hook():  # the job has put its own function there
            self.wrap(cache_key, "custom_hook", self._cache_key)
        changes, module = self.choose_changes(Program(self, call, self._unwrapped_compile)), call["module"]
        if changes is None:
            call["module"] = given["computation"] = self.as_written.get(module, module)
        else:
            changes = self.changes.get(module, {}) | changes
        get = partial(inner, **given)
        program, salt = self._get_once(get, call, _Getting("", changes))
        if salt and not config.share_binary_between_hosts.value:  # under that, a key of one host's own is a hang
            program, salt = self._get_once(get, call, _Getting(salt, changes))
        if salt:
            program, _ = self._get_once(
                lambda: compiler.backend_compile_and_load(**call), call, _Getting(salt, changes)
            )
        program.module = module
        attributes = program.module.operation.attributes
        tags = {key: json.loads(attributes[_TAG + key].value) for key in ("remat",) if _TAG + key in attributes}
        program.record = self.dispatcher.conclude(program.name, program.answer, program.allocated_bytes, tags)
        for listener in self.listeners:
            listener(program)
        return program.executable

    def _get_once(self, get: Callable[[], Any], call: Fields, getting: _Getting) -> tuple[Program, str]:
        """With a salt for another try, if the executable came from JAX's cache and will not do."""
        outer = self._thread.getting  # a custom partitioning may compile during a compile
        self._thread.getting = getting
        try:
            executable = get()
        finally:
            self._thread.getting = outer
        if getting.compiled:
            return getting.compiled, ""
        program = Program(self, call, self._unwrapped_compile, getting.changes)
        program.executable, program.is_from_cache = executable, True
        if getting.changes is None:
            program.answer, program.is_stock = _LOST_ITS_TRIAL, True
            return program, ""
        salt = jax_cache.accept(program, getting.note)
        if not self.settings.picks(program.name):
            program.answer = Answer(KEPT, "its name does not match `only`")
        elif self.settings.dump_to and not salt:
            self.dispatcher.say_once(
                logging.WARNING,
                f"a program from JAX's compilation cache is not saved in {self.settings.dump_to}; set "
                "JAX_ENABLE_COMPILATION_CACHE=false on all hosts for one run",
            )
        return program, salt

    def _compile(self, inner: Any, *arguments: Any, **named: Any) -> Any:
        call = dict(_signature(inner).bind(*arguments, **named).arguments)
        changes = self._thread.getting.changes if self._thread.getting else {}
        program = Program(self, call, inner, changes)
        program.may_be_alone = bool(self._thread.getting and self._thread.getting.salt)
        if program.backend.platform == "gpu":
            self._register_with_gpu_plugins()  # the job may have loaded the plugin by hand
        if self._thread.ends_at_hook:
            return program.compile(our_options(program), _stop)
        if changes is None:
            compile_stock(program)
            program.answer = _LOST_ITS_TRIAL
        elif not Compilation(program).run():
            self.dispatcher.say_once(
                logging.WARNING,
                f"XLA compiled a program for the platform {program.backend.platform} without calling the pass. It runs "
                "only for GPUs and CPUs, and not under xla_disable_all_hlo_passes or xla_enable_hlo_passes_only",
            )
        if self._thread.getting:
            self._thread.getting.compiled = program
        else:
            self.dispatcher.conclude(program.name, program.answer, program.allocated_bytes)
        return program.executable

    def _cache_key(self, inner: Callable[[], str]) -> str:
        getting = self._thread.getting
        salt = f"{getting.salt} {getting.changes}" if getting else ""
        key, ours = inner(), f" autoreorder {self.settings.digest} {salt}"
        return key if ours in key else key + ours

    def _write_entry(self, inner: Any, *arguments: Any, **named: Any) -> bytes:
        entry, getting = bytes(inner(*arguments, **named)), self._thread.getting
        return jax_cache.with_note(entry, getting.compiled) if getting and getting.compiled else entry

    def _read_entry(self, inner: Any, entry: bytes) -> Any:
        entry, note = jax_cache.split_note(entry)
        if self._thread.getting:
            self._thread.getting.note = note
        return inner(entry)


def _stop(data: bytes) -> None:
    raise _Scheduled(data)
