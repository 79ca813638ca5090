"""The processes of one trial. Unlike a compile, a run needs all of them, so here they wait for each other."""

from __future__ import annotations

from typing import Any

from ..hosts import KeyValueStore


class Peers:
    def __init__(self, store: KeyValueStore | None, folder: str, processes: set[int]) -> None:
        self._store, self._folder, self._processes, self._round = store, folder, processes, 0
        self.is_first = store is None or store.process == min(processes)

    def gather(self, own: Any = None) -> list[Any]:
        """Each process's value of JSON's, in their order, once all have come this far."""
        if self._store is None:
            return [own]
        self._round += 1
        folder = f"{self._folder}/{self._round}"
        self._store.post(folder, {"value": own})
        self._store.wait_for(folder, self._processes)
        return [each["value"] for _, each in sorted(self._store.posts(folder).items())]

    def first_reason(self, own: str) -> str:
        """Empty if no process has one."""
        return str(next(filter(None, self.gather(own)), ""))
