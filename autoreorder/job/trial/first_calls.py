"""Finds the first call of each step that we changed, holds its trial there, and keeps the verdict for a restart."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import re
import weakref
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import hosts
from ..dispatch import KEPT, Fields
from ..program import ByModule, Program
from . import verdicts
from .arguments import Arguments
from .contest import Contest
from .peers import Peers

if TYPE_CHECKING:
    from ..job import Job

_PROCESSES = "trials"  # the folder in which each process that holds trials says so
_MOST_KEPT = 64  # verdicts, for one set of options
_OUTSIDE_STATE = re.compile(r"stablehlo\.(rng|infeed|outfeed|send|recv)\b")


@dataclass
class _Pending:
    program: Program
    compiled: weakref.ref[Any]  # JAX's `MeshExecutable`, from which later calls take the executable


class FirstCalls:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._recalled = ByModule()  # the `trial` of an earlier job
        self._texts = ByModule()  # a digest of its text, which takes long to print
        self._unloaded: dict[int, Program] = {}  # by the executable's id, until JAX has made a function of it
        self._pending: weakref.WeakKeyDictionary[Any, _Pending] = weakref.WeakKeyDictionary()  # by that function

    def attach(self) -> None:
        from jax._src import distributed
        from jax._src.interpreters import pxla

        job = self._job
        job.choose_changes = self._recall
        job.listeners.append(self._note)
        job.wrap(distributed.State, "initialize", self._join)
        job.wrap(pxla.UnloadedMeshExecutable, "load", self._load)
        job.wrap(pxla.ExecuteReplicated, "__call__", self._call)
        self._make_known()

    def _join(self, inner: Any, *arguments: Any, **named: Any) -> None:
        inner(*arguments, **named)
        self._make_known()

    def _make_known(self) -> None:
        if store := hosts.job_store(self._job.error):
            store.post(_PROCESSES, {})

    # Before the compile.

    @cached_property
    def _kept(self) -> dict[str, Fields]:
        """Read once, as under `run` that starts a process."""
        return self._job.recall(self._kept_key) or {}

    @property
    def _kept_key(self) -> str:
        return f"trials under {self._job.settings.digest}"

    def _recall(self, program: Program) -> Fields | None:
        """With a verdict from an earlier job, only the winner is compiled. The first host's memory holds for all."""
        is_known = any(each["module"] == program.name for each in self._kept.values())
        kept = self._kept.get(self._key_of(program)) if is_known else None
        if store := self._store_for(program):
            shared = store.first(f"{self._folder(store, program)}/kept", zlib.compress(json.dumps(kept).encode()))
            kept = json.loads(zlib.decompress(shared))
        self._recalled[program.module] = kept and kept["trial"] | {"is_recalled": True}
        changes: Fields | None = kept["changes"] if kept else {}
        return changes

    def _store_for(self, program: Program) -> hosts.KeyValueStore | None:
        """Also where hosts search alone: their measurements and their memories of earlier jobs do differ."""
        store = hosts.job_store(self._job.error)
        processes = hosts.processes_of(program.devices) if store else set()
        return store if store and len(processes) > 1 and store.process in processes else None

    def _folder(self, store: hosts.KeyValueStore, program: Program) -> str:
        return store.folder_of(
            f"{_PROCESSES}-{hosts.identify(program.module, program.devices)}", self._variant_of(program)
        )

    def _variant_of(self, program: Program) -> str:
        if program.module not in self._texts:
            self._texts[program.module] = _digest(program.module.operation.get_asm(enable_debug_info=False))
        return _digest(f"{program.flags}{program.options.env_option_overrides}{self._texts.get(program.module)}")

    def _key_of(self, program: Program) -> str:
        """A verdict holds for this program on this kind of machine, with this much memory free."""
        machine = program.machine
        room = machine and (machine.link_key, machine.free_bytes, machine.host_bytes)
        return _digest(f"{self._variant_of(program)} {room}")

    # After it.

    def _note(self, program: Program) -> None:
        answer = program.answer
        is_changed = answer.outcome != KEPT and answer.output != answer.input
        if trial := self._recalled.get(program.module):
            self._conclude(program, trial)
        elif is_changed or program.module in self._job.as_written:
            self._unloaded[id(program.executable)] = program
        elif program.is_step:
            self._job.amend(program, trial={"skipped": "it runs in XLA's own order"})

    def _load(self, inner: Any, unloaded: Any) -> Any:
        compiled = inner(unloaded)
        if program := self._unloaded.pop(id(compiled.xla_executable), None):
            self._pending[compiled.unsafe_call] = _Pending(program, weakref.ref(compiled))
        return compiled

    # The first call, of `jit` or ahead of time. Later ones take JAX's fast path.

    def _call(self, inner: Any, call: Any, *arguments: Any) -> Any:
        import jax

        pending = self._pending.pop(call, None)
        if pending is None or not call.xla_executable.local_devices():  # it may run on other processes' devices alone
            return inner(call, *arguments)
        program = pending.program
        if reason := self._reason_to_skip(call, program):
            self._conclude(program, {"skipped": reason})
            return inner(call, *arguments)
        store, processes = self._store_for(program), hosts.processes_of(program.devices)
        peers = Peers(store, store.next_folder(self._folder(store, program)) if store else "", processes)
        given = call.in_handler([each for at, each in enumerate(arguments) if at in call.kept_var_idx])
        with jax.transfer_guard("allow"):
            held = Arguments(given, program.module)
            trial, winner = Contest(self._job, program, held, peers).hold()
            given = held.whole()
        _use(winner.executable, call, pending.compiled())
        if "skipped" not in trial and not verdicts.breaks_promise(trial):
            self._keep(program, trial, None if winner.is_stock and winner is not program else winner.changes)
        self._conclude(program, trial)
        last = copy.copy(call)  # the job's own donated arrays are gone, and `given` has their copies
        last.in_handler = lambda _: given
        return inner(last, *arguments)

    def _reason_to_skip(self, call: Any, program: Program) -> str:
        """The same on all hosts."""
        from jax._src import config

        if call.ordered_effects or call.has_unordered_effects or call.has_host_callbacks:
            return "it has effects or callbacks, which must not happen twice"
        if call.mut:
            return "it changes references, which must not happen twice"
        if found := _OUTSIDE_STATE.search(program.module.operation.get_asm(large_elements_limit=1)):
            return f"its `{found[1]}` has state outside the step, which must not change twice"
        if call.pgle_profiler and call.pgle_profiler.is_enabled() and not call.pgle_profiler.is_fdo_consumed():
            return "PGLE is profiling this executable, and will replace it"
        store = self._store_for(program)
        if store is None:
            return ""
        if config.share_binary_between_hosts.value:
            return "under jax_share_binary_between_hosts, only the first process knows what was changed"
        absent = hosts.processes_of(program.devices) - store.posts(_PROCESSES).keys()
        reason = f"{hosts.named(absent)} would not take part" if absent else ""
        return store.first(f"{self._folder(store, program)}/absent", f"{reason}.".encode())[:-1].decode()

    def _keep(self, program: Program, trial: Fields, changes: Fields | None) -> None:
        kept = [
            *self._kept.items(),
            (self._key_of(program), {"module": program.name, "trial": trial, "changes": changes}),
        ]
        self._kept = dict(kept[-_MOST_KEPT:])
        self._job.keep(self._kept_key, self._kept)

    def _conclude(self, program: Program, trial: Fields) -> None:
        self._job.amend(program, trial=trial)
        line = f"{program.name}: {verdicts.sentence(trial)}"
        is_broken = verdicts.breaks_promise(trial)
        if is_broken and self._job.settings.strict:
            raise self._job.error(f"{line}. With `strict`, that is an error")
        self._job.log(logging.WARNING if is_broken or "skipped" in trial else logging.INFO, line)


def _use(executable: Any, call: Any, compiled: Any) -> None:
    """Wherever JAX holds it: for this call, for its fast path, and for saving the function."""
    call.xla_executable = executable
    if compiled is not None:
        compiled.xla_executable = compiled._unloaded_executable.xla_executable = executable


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
