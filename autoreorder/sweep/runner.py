"""Runs the jobs that are not saved yet, anchors before those that start from them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache

from autoreorder.sweep.outcome import Outcome, SavedPoints
from autoreorder.sweep.points import Job, Subject
from autoreorder.sweep.pools import Pool
from autoreorder.sweep.worker import pack


class Run:
    def __init__(self, jobs: Iterable[Job], subjects: Mapping[str, Subject], saved: SavedPoints) -> None:
        self.outcomes: dict[Job, Outcome] = {}
        self._saved, self._packed = saved, cache(lambda digest: pack(subjects[digest]))
        self._ready = deque[Job]()
        self._followers: dict[Job, list[Job]] = {}
        self._missing: set[Job] = set()
        for job in jobs:
            self._require(job)

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def _require(self, job: Job) -> None:
        if job in self.outcomes or job in self._missing:
            return
        if outcome := self._saved.get(job.key):
            self.outcomes[job] = outcome
            return
        self._missing.add(job)
        if job.anchor:
            self._require(job.anchor)
        if job.anchor and job.anchor in self._missing:
            self._followers.setdefault(job.anchor, []).append(job)
        else:
            self._ready.append(job)

    def finish(self, pool: Pool, progress: Callable[[float], None]) -> None:
        running: dict[Future[Outcome], Job] = {}
        tries = Counter[Job]()
        while self._missing:
            progress(len(self.outcomes) / (len(self.outcomes) + len(self._missing)))
            while self._ready and len(running) < pool.capacity:
                job = self._ready.popleft()
                tries[job] += 1
                warm_start = self.outcomes[job.anchor].orders if job.anchor else []
                running[pool.submit(self._packed(job.subject), job, warm_start)] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                error = CancelledError() if future.cancelled() else future.exception()
                if error is None:
                    self._succeed(job, future.result())
                elif pool.should_retry(error, tries[job]):
                    self._ready.appendleft(job)
                else:
                    self._fail(job, error)

    def _succeed(self, job: Job, outcome: Outcome) -> None:
        self._saved.put(job.key, outcome)
        self.outcomes[job] = outcome
        self._missing.remove(job)
        self._ready += self._followers.pop(job, [])

    def _fail(self, job: Job, error: BaseException) -> None:
        """Nothing is saved, so the next run tries again. Its followers fail too: a cold start would give other rows."""
        is_killed = isinstance(error, BrokenProcessPool)
        cause = (
            "its process died each time, perhaps for lack of memory"
            if is_killed
            else f"{type(error).__name__}: {error}"
        )
        for each in (job, *self._followers.pop(job, [])):
            self.outcomes[each] = Outcome(error=cause if each is job else f"the point it starts from failed: {cause}")
            self._missing.remove(each)
