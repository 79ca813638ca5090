"""Runs the tasks of a sweep or a tune that are not saved yet, and saves each as it ends."""

from __future__ import annotations

import hashlib
import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from autoreorder.report.text import counted
from autoreorder.store import Store, code_digest
from autoreorder.studies.pools import Pool, PoolTask
from autoreorder.studies.rows import Priced

AnyPriced = TypeVar("AnyPriced", bound=Priced)
ProgressBar = Callable[[str], AbstractContextManager[Callable[[float], None]]]

_DIED = "its process died each time, perhaps for lack of memory"


def key_of(*parts: object) -> str:
    """It covers our code, so no point outlives the code that computed it."""
    return hashlib.sha256(json.dumps([code_digest(), *parts], sort_keys=True).encode()).hexdigest()[:32]


class Runner(ExitStack, Generic[AnyPriced]):
    """Leaving it as a `with` block ends its workers. They start only when there is work."""

    def __init__(self, kind: type[AnyPriced], folder: Path, open_pool: Callable[[], Pool], bar: ProgressBar) -> None:
        super().__init__()
        self._kind, self._adapter, self._store = kind, TypeAdapter(kind), Store.made_at(folder)
        self._open_pool, self._progress_bar = open_pool, bar

    @cached_property
    def pool(self) -> Pool:
        pool = self._open_pool()
        self.callback(pool.close)
        return pool

    def saved(self, tasks: Iterable[PoolTask]) -> dict[str, AnyPriced]:
        """By key, what earlier runs found."""
        found = {}
        for key in dict.fromkeys(task.key for task in tasks):
            with suppress(ValueError):
                found[key] = self._adapter.validate_python(json.loads(self._store.load(key) or b""))
        return found

    def compute(
        self,
        tasks: Sequence[PoolTask],
        subjects: Callable[[str], bytes],
        done: Callable[[AnyPriced], None] | None = None,
    ) -> dict[str, AnyPriced]:
        """By key. `subjects` gives the bytes that a task names, and `done` hears of each that ends."""
        ready, found = deque({task.key: task for task in tasks}.values()), dict[str, AnyPriced]()
        running: dict[Future[AnyPriced], PoolTask] = {}
        tries, count = Counter[str](), len(ready)
        with self._progress_bar(counted(count, "point")) as progress:
            while ready or running:
                progress(len(found) / count)
                while ready and len(running) < self.pool.capacity:
                    task = ready.popleft()
                    tries[task.key] += 1
                    running[self.pool.submit(subjects(task.subject), task)] = task
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    task = running.pop(future)
                    error = CancelledError() if future.cancelled() else future.exception()
                    if error is None:
                        found[task.key] = self._save(task.key, future.result())
                        if done:
                            done(found[task.key])
                    elif self.pool.should_retry(error, tries[task.key]):
                        ready.appendleft(task)
                    else:  # nothing is saved, so the next run tries again
                        cause = _DIED if isinstance(error, BrokenProcessPool) else f"{type(error).__name__}: {error}"
                        found[task.key] = self._kind(error=cause)
        return found

    def _save(self, key: str, priced: AnyPriced) -> AnyPriced:
        if priced.is_lasting:
            self._store.save(key, json.dumps(asdict(priced)).encode())
        return priced
