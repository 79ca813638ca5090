"""One result for all hosts, through the key-value store of `jax.distributed`, because two orders are a hang.

Nobody leads and nobody waits. The first value that is written under a key holds for the whole job, and whoever comes
later adopts it. So a host may compile alone, or not at all.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from .devices import is_present

_ROOT = "autoreorder"
_PATIENCE_MS = 3_600_000  # for a compile or a first batch. The store itself reports a process that has ended.


class KeyValueStore:
    """There is one for each job, so that what it remembers outlives an installation."""

    def __init__(self, client: Any, process: int, error: type[Exception]) -> None:
        self.client, self.process, self._error = client, process, error
        self.came_first = False  # this process made itself known before the backends started, which all do together
        self._uses: Counter[str] = Counter()
        self._variants: dict[str, dict[str, int]] = defaultdict(dict)

    def get(self, key: str) -> bytes | None:
        with self._unless("NOT_FOUND"):
            return bytes(self.client.key_value_try_get_bytes(f"{_ROOT}/{key}"))
        return None

    def first(self, key: str, value: bytes) -> bytes:
        """The value that holds: this one, unless another was written before."""
        with self._unless("ALREADY_EXISTS"):
            self.client.key_value_set_bytes(f"{_ROOT}/{key}", value)
            return value
        return self.get(key) or b""

    def post(self, folder: str, fields: dict[str, Any]) -> None:
        """This process's own entry, in the place of its last."""
        with self._unless():
            self.client.key_value_set(f"{_ROOT}/{folder}/{self.process}", json.dumps(fields), allow_overwrite=True)

    def posts(self, folder: str) -> dict[int, dict[str, Any]]:
        """By process, as far as they are there."""
        with self._unless():
            listed = self.client.key_value_dir_get(f"{_ROOT}/{folder}/")
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in listed}

    def folder_of(self, identity: str, variant: str) -> str:
        """Programs that look alike to all hosts are told apart by the order in which a process meets them.

        Hosts that have the very same variant share a number, whatever else they have compiled.
        """
        known = self._variants[identity]
        if variant not in known:
            unused = max(known.values(), default=-1) + 1
            known[variant] = int(self.first(f"{identity}/variants/{variant}", b"%d" % unused))
        return f"{identity}/{known[variant]}"

    def next_folder(self, folder: str) -> str:
        """A new one inside `folder` each time, for what all processes do equally often."""
        self._uses[folder] += 1
        return f"{folder}/{self._uses[folder]}"

    def wait_for(self, name: str, processes: Collection[int]) -> None:
        """Only for processes that run a program together, and so would wait for each other anyway."""
        with self._unless():
            self.client.wait_at_barrier(f"{_ROOT}/{name}", _PATIENCE_MS, sorted(processes))

    @contextmanager
    def _unless(self, expected: str = "no status") -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not str(error).startswith(expected):
                raise self._error(
                    f"process {self.process} cannot reach the job's store, so the hosts cannot agree on one order; "
                    f"another process has probably ended ({str(error).splitlines()[0]:.300})"
                ) from None


def job_store(error: type[Exception]) -> KeyValueStore | None:
    """None unless the job has several processes."""
    from jax._src.distributed import global_state as job

    return _store(job.client, job.process_id, error) if job.client is not None and job.num_processes > 1 else None


_store: Callable[..., KeyValueStore] = cache(KeyValueStore)


def processes_of(devices: Sequence[Any]) -> set[int]:
    """Those that share a program. Absent GPUs belong to no process, so each compiles for all of them."""
    from jax._src.distributed import global_state as job

    return {each.process_index for each in devices} if is_present(devices[0]) else set(range(job.num_processes))


def identify(module: Any, devices: Sequence[Any]) -> str:
    """Of a StableHLO module: its operations and their types. Constants and callbacks differ between healthy hosts."""
    digest = hashlib.blake2b(repr([each.id for each in devices]).encode(), digest_size=16)
    pending = [module.operation]
    while pending:
        operation = pending.pop()
        digest.update(f"{operation.name} {[str(each.type) for each in operation.results]}".encode())
        pending += [each.operation for region in operation.regions for block in region for each in block]
    return digest.hexdigest()


def named(processes: Collection[int]) -> str:
    listed = [str(each) for each in sorted(processes)]
    if len(listed) > 8:
        listed[7:] = [f"{len(listed) - 7} more"]
    return f"process {listed[0]}" if len(listed) == 1 else f"processes {', '.join(listed[:-1])} and {listed[-1]}"
