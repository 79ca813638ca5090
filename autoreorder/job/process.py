"""One process of a job: its settings, its way to our solver, its machine, and the other processes."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from . import devices as gpus
from . import hosts
from .dispatch import Ask, Dispatcher, Fields
from .hook import Hook
from .machine import Machine
from .meeting import HOSTS
from .pools import Pools

_POOLS = "_autoreorder_pools"  # on JAX, as the backend outlives an installation


class Process(Hook):
    def __init__(self, dispatcher: Dispatcher, ask: Ask, error: type[Exception]) -> None:
        super().__init__(error)
        self.dispatcher, self.settings, self._ask = dispatcher, dispatcher.settings, ask
        self.link: dict[str, float] = {}  # the host link's fields of a `Machine`, once this process has measured them

    def log(self, level: int, message: str) -> None:
        self.dispatcher.log(level, message)

    def ask(self, kind: str, fields: Fields, data: bytes | None = None) -> tuple[Fields, bytes | None]:
        """Calls `serve(solver, fields, data)` of `autoreorder.compiler.KIND`: under `run`, in a process of ours."""
        return self._ask(kind, fields, data)

    def keep(self, key: str, value: Any) -> None:
        """A small value of JSON's, across restarts on this host. It is lost if the cache is off."""
        self.ask("kept", {"key": key, "value": value})

    def recall(self, key: str) -> Any:
        return self.ask("kept", {"key": key})[0]["value"]

    def agree(self, devices: Sequence[Any], key: str, value: bytes) -> bytes:
        """The value that the first of the devices' hosts gave for this key. Nobody waits."""
        store = self.store_for(devices)
        return store.first(self._shared_key(devices, key), value) if store else value

    def agreed(self, devices: Sequence[Any], key: str) -> bytes | None:
        store = self.store_for(devices)
        return store.get(self._shared_key(devices, key)) if store else None

    def machine(self, devices: Sequence[Any], arguments: Iterable[gpus.Argument]) -> Machine | None:
        if not devices or devices[0].client.platform != "gpu":
            return None
        return gpus.read_machine(devices, self.settings, self._pools, arguments).with_worst_of([self.link])

    def store_for(self, devices: Sequence[Any]) -> hosts.KeyValueStore | None:
        """None unless this process shares the devices' programs with others."""
        store = self._store
        if store is None:
            return None
        processes = hosts.processes_of(list(devices))
        return store if len(processes) > 1 and store.process in processes else None

    @property
    def process(self) -> int:
        return self._store.process if self._store else 0

    def wrap_jax(self) -> None:
        from jax._src import distributed
        from jaxlib import xla_client

        self.wrap(distributed.State, "initialize", self._join)
        self.wrap(xla_client, "make_c_api_client", self._start_backend)
        self._make_known()

    def _join(self, inner: Any, *arguments: Any, **named: Any) -> None:
        inner(*arguments, **named)
        self._make_known()

    def _start_backend(self, inner: Any, *arguments: Any, **named: Any) -> Any:
        call = inspect.signature(inner).bind(*arguments, **named)
        if call.arguments["plugin_name"] not in ("cuda", "rocm"):
            return inner(*arguments, **named)
        with self._pools.enlarged(dict(call.arguments.get("options") or {}), self.settings.host_limit_bytes) as options:
            call.arguments["options"] = options
            client = inner(*call.args, **call.kwargs)
        if self._store and (machine := self.machine(client.local_devices(), ())):
            self._pools.at_start = {
                name: getattr(machine, name) for name in ("pool_bytes", "pinned_pool_bytes", "host_bytes")
            }
            self._make_known(has_started=True)
        return client

    def _make_known(self, has_started: bool = False) -> None:
        """What a host says before any program reaches all the others in time, however late it compiles."""
        from jax._src import xla_bridge

        if store := self._store:
            store.came_first |= not (has_started or xla_bridge.backends_are_initialized())
            store.post(HOSTS, gpus.stated_amounts(self.settings) | self._pools.at_start)

    def _shared_key(self, devices: Sequence[Any], key: str) -> str:
        text = f"{self.settings.digest} {[each.id for each in devices]} {key}"
        return f"values/{hashlib.blake2b(text.encode(), digest_size=16).hexdigest()}"

    @property
    def _store(self) -> hosts.KeyValueStore | None:
        return hosts.job_store(self.error) if self.settings.checks_hosts else None

    @property
    def _pools(self) -> Pools:
        import jax

        pools: Pools = vars(jax).setdefault(_POOLS, Pools())
        return pools
