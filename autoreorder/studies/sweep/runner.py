"""Runs the tasks that are not saved yet, anchors before those that start from them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Generic

from autoreorder.studies.sweep.outcome import AnyOutcome, Outcome, SavedPoints
from autoreorder.studies.sweep.pools import Pool
from autoreorder.studies.sweep.tasks import Task


class Run(Generic[AnyOutcome]):
    """`pack` gives the bytes of a subject. More tasks may be required after a `finish`."""

    def __init__(self, pack: Callable[[str], bytes], saved: SavedPoints[AnyOutcome]) -> None:
        self.outcomes: dict[str, AnyOutcome] = {}  # by key
        self.saved_count = 0  # of those, found in the folder
        self._saved, self._packed = saved, cache(pack)
        self._ready = deque[Task]()
        self._followers: dict[str, list[Task]] = {}
        self._missing: set[str] = set()

    @property
    def missing_count(self) -> int:
        return len(self._missing)

    def require(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._require(task)

    def _require(self, task: Task) -> None:
        if task.key in self.outcomes or task.key in self._missing:
            return
        if outcome := self._saved.get(task.key):
            self.outcomes[task.key] = outcome
            self.saved_count += 1
            return
        self._missing.add(task.key)
        if task.anchor:
            self._require(task.anchor)
        if task.anchor and task.anchor.key in self._missing:
            self._followers.setdefault(task.anchor.key, []).append(task)
        else:
            self._ready.append(task)

    def finish(self, pool: Pool, progress: Callable[[float], None]) -> None:
        running: dict[Future[AnyOutcome], Task] = {}
        tries, count = Counter[str](), len(self._missing)
        while self._missing:
            progress(1 - len(self._missing) / count)
            while self._ready and len(running) < pool.capacity:
                task = self._ready.popleft()
                tries[task.key] += 1
                anchored = task.anchor and self.outcomes[task.anchor.key]
                warm_start = anchored.orders if isinstance(anchored, Outcome) else []
                running[pool.submit(self._packed(task.subject), task, warm_start)] = task
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task = running.pop(future)
                error = CancelledError() if future.cancelled() else future.exception()
                if error is None:
                    self._succeed(task, future.result())
                elif pool.should_retry(error, tries[task.key]):
                    self._ready.appendleft(task)
                else:
                    self._fail(task, error)

    def _succeed(self, task: Task, outcome: AnyOutcome) -> None:
        self._saved.put(task.key, outcome)
        self.outcomes[task.key] = outcome
        self._missing.remove(task.key)
        self._ready += self._followers.pop(task.key, [])

    def _fail(self, task: Task, error: BaseException) -> None:
        """Nothing is saved, so the next run tries again. Its followers fail too: a cold start would give other rows."""
        is_killed = isinstance(error, BrokenProcessPool)
        cause = (
            "its process died each time, perhaps for lack of memory"
            if is_killed
            else f"{type(error).__name__}: {error}"
        )
        for each in (task, *self._followers.pop(task.key, [])):
            told = cause if each is task else f"the point it starts from failed: {cause}"
            self.outcomes[each.key] = self._saved.kind(error=told)
            self._missing.remove(each.key)
