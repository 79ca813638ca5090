"""Checks that the processes which share a program issue its collectives in one order, because two orders are a hang."""

from __future__ import annotations

import hashlib
import json
import time
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

_PATIENCE_SECONDS = 300.0
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.01, 2.0  # hundreds of processes may be asking one store

COMPILED, PRECOMPILED, FAILED = "compiled", "precompiled", "failed"


class Report(NamedTuple):
    """What one process knows of a program's order."""

    state: str
    settings: str  # their digest
    collectives: str = ""  # a digest of their order, if the pass read the module
    moves_collectives: bool = False


class Verdict(NamedTuple):
    fault: str = ""
    absent: tuple[int, ...] = ()  # the processes that did not report in time


class HostCheck:
    """Works through the key-value store of `jax.distributed`.

    Every process that has a device in a program reports, also if it takes the program from a cache or from another
    host. One may still compile a program alone, ahead of time. So a wait that runs out is no fault: whoever reports
    late compares itself with all who came before.
    """

    def __init__(self, store: Any, process: int, patience: float = _PATIENCE_SECONDS) -> None:
        self._store, self._process, self.patience = store, process, patience
        self._seen: Counter[str] = Counter()

    def publish(self, program: str, report: Report) -> str:
        """Returns the folder of this meeting. A job may compile one program again, under other options."""
        self._seen[program] += 1
        folder = f"autoreorder/{program}/{self._seen[program]}/"
        self._store.key_value_set(f"{folder}{self._process}", json.dumps(report), allow_overwrite=True)
        return folder

    def confirm(self, program: str, processes: Collection[int], mine: Report) -> Verdict:
        folder = self.publish(program, mine)
        deadline, pause = time.monotonic() + self.patience, _FIRST_POLL_SECONDS
        while True:
            listed = self._store.key_value_dir_get(folder)
            reports = {int(key.rpartition("/")[2]): Report(*json.loads(value)) for key, value in listed}
            for process, theirs in sorted(reports.items()):
                if fault := _fault(mine, theirs):
                    return Verdict(fault.format(mine=self._process, theirs=process))
            absent = tuple(sorted(set(processes) - reports.keys()))
            if not absent or time.monotonic() >= deadline:
                return Verdict(absent=absent)
            time.sleep(pause)
            pause = min(2 * pause, _SLOWEST_POLL_SECONDS)


def _fault(mine: Report, theirs: Report) -> str:
    if theirs.state == FAILED:
        return "process {theirs} failed to compile it, so process {mine} would wait for it forever"
    if PRECOMPILED in (mine.state, theirs.state):  # its key in JAX's cache holds the settings
        differ, verb = mine.settings != theirs.settings, "have other options, and so may"
    elif mine.collectives and theirs.collectives:
        differ, verb = mine.collectives != theirs.collectives, "would"
    else:
        differ, verb = mine.moves_collectives != theirs.moves_collectives, "would"
    if not differ:
        return ""
    return (
        f"processes {{mine}} and {{theirs}} {verb} issue its collectives in different orders, and the job would hang. "
        "Give every host the same settings and versions, and use a plan or keep_collective_order if their autotuning "
        "differs"
    )


def identify(program: Any, device_ids: list[int]) -> str:
    """Of a StableHLO module: its operations and their types. Constants and callbacks differ between healthy hosts."""
    digest = hashlib.blake2b(repr(device_ids).encode(), digest_size=16)
    pending = [program.operation]
    while pending:
        operation = pending.pop()
        digest.update(f"{operation.name} {[str(each.type) for each in operation.results]}".encode())
        pending += [each.operation for region in operation.regions for block in region for each in block]
    return digest.hexdigest()
