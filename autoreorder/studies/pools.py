"""Where points run: in local processes, or on a Dask cluster."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import signal
import threading
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from autoreorder.errors import InputError
from autoreorder.store import code_digest

_CONNECT_SECONDS = 10
_MOST_TASKS_ON_DASK = 2000
_LOCAL_TRIES = 3
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class PoolTask(Protocol):
    """Tasks with equal keys are one. Each travels to a worker by pickle."""

    @property
    def key(self) -> str:
        """It stands for all that the result depends on."""

    @property
    def subject(self) -> str:
        """Names the large input that it may share with other tasks, and that `run` gets as `packed`."""

    def run(self, packed: bytes) -> Any:
        """A failure that the inputs decide is a result. Any other is raised, and so is not saved."""


def run_task(packed: bytes, task: PoolTask, senders_code: str) -> Any:
    if senders_code != code_digest():
        raise RuntimeError("the worker and the command differ in autoreorder's code or in its solvers' releases")
    return task.run(packed)


class Pool(Protocol):
    capacity: int  # how many tasks to submit at a time

    def submit(self, packed: bytes, task: PoolTask) -> Future[Any]: ...

    def should_retry(self, error: BaseException, tries: int) -> bool:
        """Raises if the pool itself is lost."""

    def fit(self, worker_bytes: int) -> None:
        """Runs no more tasks at a time than the machine's memory holds, unless the user has chosen their number."""

    def close(self) -> None: ...


class LocalPool:
    """Each process is an executor of its own, so that a killed one takes no other point with it."""

    def __init__(self, workers: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.capacity = self._most = workers or cores or 1
        self._is_chosen = workers is not None
        self._context = multiprocessing.get_context("spawn")  # a fork would copy the progress bar's locks
        self._lifeline, self._held_end = self._context.Pipe(duplex=False)
        self._latest: dict[ProcessPoolExecutor, Future[Any]] = {}

    def submit(self, packed: bytes, task: PoolTask) -> Future[Any]:
        while True:
            idle = next((each for each, future in self._latest.items() if future.done()), None)
            executor = idle or ProcessPoolExecutor(1, self._context, _start_worker, (self._lifeline,))
            try:
                self._latest[executor] = executor.submit(run_task, packed, task, code_digest())
                return self._latest[executor]
            except BrokenProcessPool:
                del self._latest[executor]
                executor.shutdown()

    def should_retry(self, error: BaseException, tries: int) -> bool:
        return isinstance(error, BrokenProcessPool) and tries < _LOCAL_TRIES

    def fit(self, worker_bytes: int) -> None:
        if not self._is_chosen:
            self.capacity = max(min(self._most, _memory_bytes() // worker_bytes), 1)

    def close(self) -> None:
        self._held_end.close()
        for executor in self._latest:
            executor.shutdown()
        self._lifeline.close()


def _memory_bytes() -> int:
    """The machine's, or its container's if that is less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # it reads "max" where there is no limit
        return min(physical, int(_CONTAINER_LIMIT.read_text()))
    return physical


def _start_worker(lifeline: Connection) -> None:
    """The worker ends when the sweep's end of the pipe closes, as it does even if the sweep is killed."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(1_000_000)  # a module is a million objects that all stay alive
    threading.Thread(target=watch, daemon=True).start()


class DaskPool:
    """The scheduler keeps each module, and runs a killed worker's points again by itself."""

    capacity = _MOST_TASKS_ON_DASK

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("--scheduler needs Dask: pip install '.[dask]' in a checkout of autoreorder") from None
        try:
            self._client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{address}: no Dask scheduler answers there: {error}") from error
        self._address, self._executor = address, self._client.get_executor(pure=False)
        self._modules: dict[str, object] = {}

    @property
    def has_workers(self) -> bool:
        return bool(self._client.nthreads())

    def submit(self, packed: bytes, task: PoolTask) -> Future[Any]:
        if task.subject not in self._modules:  # a task, since scattered data dies with the worker that holds it
            self._modules[task.subject] = self._client.submit(bytes, packed, pure=False)
        future: Future[Any] = self._executor.submit(run_task, self._modules[task.subject], task, code_digest())
        return future

    def should_retry(self, error: BaseException, tries: int) -> bool:
        if isinstance(error, CancelledError) or self._client.status != "running":
            logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # closing would log a long traceback
            raise InputError(f"{self._address}: the scheduler is lost. Finished points are saved; run it again")
        return False

    def fit(self, worker_bytes: int) -> None:
        """Whoever starts Dask's workers chooses their number."""

    def close(self) -> None:
        self._client.close()
