"""What the runner and the pools know of the work that they hand out: a sweep's searches, or a tune's compiles."""

from __future__ import annotations

import hashlib
import json
from functools import cache
from importlib.metadata import version
from typing import Any, Protocol


class Task(Protocol):
    """Tasks with equal keys are one. Each travels to a worker by pickle."""

    @property
    def key(self) -> str:
        """It stands for all that the outcome depends on."""

    @property
    def subject(self) -> str:
        """Names the large input that it may share with other tasks, and that `run` gets as `packed`."""

    @property
    def anchor(self) -> Task | None:
        """The task whose orders `run` gets as `warm_start`."""

    def run(self, packed: bytes, warm_start: list[list[int]]) -> Any:
        """A failure that the inputs decide is an outcome. Any other is raised, and so is not saved."""


@cache
def release() -> str:
    return version("autoreorder")


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps([release(), *parts], sort_keys=True).encode()).hexdigest()[:32]


def run_task(packed: bytes, task: Task, warm_start: list[list[int]], sender_release: str) -> Any:
    if sender_release != release():
        raise RuntimeError(f"the worker has autoreorder {release()}, and the command {sender_release}")
    return task.run(packed, warm_start)
