"""A program that JAX wants compiled, and what has come of it."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from . import hosts
from .compile_facts import Facts, read_facts, without_shared_autotuning
from .devices import arguments_of, is_present
from .dispatch import KEPT, Answer, Fields
from .hook import Pass
from .machine import Machine
from .meeting import Meeting, SharedMeeting
from .process import Process


class ByModule:
    """A value for each StableHLO module, while that lives. MLIR's own hash changes when a module gets a tag."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def __setitem__(self, module: Any, value: Any) -> None:
        self._values[id(module)] = value
        weakref.finalize(module, self._values.pop, id(module), None)

    def __contains__(self, module: Any) -> bool:
        return id(module) in self._values

    def get(self, module: Any, default: Any = None) -> Any:
        return self._values.get(id(module), default)


class Program:
    """The flags, the machine and the other hosts are looked at only when asked for. A helper program needs none."""

    def __init__(self, job: Process, call: Fields, compile_: Callable[..., Any], changes: Fields | None = None) -> None:
        """`compile_` is JAX's `backend_compile_and_load`, and `call` has its arguments.

        `changes` are what a trial measured: a profile, and figures of the cluster.
        """
        self.job, self.call, self._compile, self.changes = job, call, compile_, changes or {}
        self.backend, self.module, self.options = call["backend"], call["module"], call["options"]
        self.name = str(self.module.operation.attributes["sym_name"].value)
        self.answer = Answer(KEPT, "XLA did not call the pass")
        self._executable: Any = None
        self._allocated_bytes: int | None = None
        self.is_stock = False  # the executable is what XLA makes without us, its rematerialization included
        self.is_from_cache = False  # JAX's, or another host's
        self.may_be_alone = False  # the other hosts may have loaded it, and then never compile it
        self.record: Fields = {}

    @property
    def is_step(self) -> bool:
        """Whether it was worth a search."""
        return self.answer.input is not None

    @property
    def executable(self) -> Any:
        return self._executable

    @executable.setter
    def executable(self, executable: Any) -> None:
        """XLA serializes its whole buffer assignment to give a figure, so that is asked for once."""
        self._executable, self._allocated_bytes = executable, executable and allocated_bytes(executable)

    @property
    def allocated_bytes(self) -> int | None:
        """XLA's own figure for the temporaries on each device, if the backend tells it."""
        return self._allocated_bytes

    @property
    def held_bytes(self) -> int:
        """The same for arguments and results."""
        stats = self.executable.get_compiled_memory_stats()
        return int(stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes)

    @property
    def final_module(self) -> bytes:
        """The `HloModuleProto` of the executable."""
        return bytes(self.executable.hlo_modules()[0].as_serialized_hlo_module_proto())

    def compile(self, options: Any, on_module: Pass) -> Any:
        """An executable, under these `CompileOptions` and with `on_module` for the pass."""
        options = without_shared_autotuning(options) if self.may_be_alone else options
        return self.job.compile_with(self.name, lambda: self._compile(**self.call | {"options": options}), on_module)

    @cached_property
    def devices(self) -> list[Any]:
        return list(self.call["executable_devices"])

    @cached_property
    def flags(self) -> Facts:
        """As the job set them."""
        import jax

        return read_facts(self.backend.platform, jax.__version__, self.options)

    @cached_property
    def machine(self) -> Machine | None:
        """As this host sees it. None for CPUs."""
        return self.job.machine(self.devices, arguments_of(self.module))

    @property
    def has_met(self) -> bool:
        return "meeting" in vars(self)

    @cached_property
    def meeting(self) -> Meeting:
        store = self.job.store_for(self.devices)
        if store is None:
            return Meeting()
        settings = self.job.settings.digest, self.changes, self.flags, self.options.env_option_overrides
        text = f"{settings}{self.module.operation.get_asm(enable_debug_info=False)}"
        variant = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
        folder = store.folder_of(hosts.identify(self.module, self.devices), variant)
        all_came = store.came_first and is_present(self.devices[0])
        return SharedMeeting(store, folder, hosts.processes_of(self.devices), self.name, self.job.error, all_came)


def allocated_bytes(executable: Any) -> int | None:
    with suppress(RuntimeError):
        return int(executable.get_compiled_memory_stats().temp_size_in_bytes)
    return None
