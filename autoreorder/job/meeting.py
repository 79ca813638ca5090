"""What the hosts of one program agree on: the machine to plan for, the result, and each further compile."""

from __future__ import annotations

import json
import zlib
from typing import Any

from .dispatch import Answer, Fields
from .hosts import KeyValueStore, named
from .machine import Machine

HOSTS = "hosts"  # the folder in which each process posts what it knows before any program
_REMEDY = "Give every host the same options and versions, and use keep_collective_order if their autotuning differs"


class Meeting:
    """Of a process alone, which agrees with itself."""

    is_shared = False
    key = ""  # the same on a restart

    def introduce(self, machine: Machine | None, **more: Any) -> None:
        """Tells the others what this host has."""

    def smallest(self, machine: Machine | None) -> Machine | None:
        """What suits all the hosts that have said what they have."""
        return machine

    def is_complete(self) -> bool:
        """Whether all hosts have said so."""
        return True

    def result(self) -> Fields | None:
        """The one that holds for the compile in progress, if a host has reached it. `process` tells which."""
        return None

    def settle(self, answer: Answer) -> Fields | None:
        """Offers `answer`, and returns the result that holds if that is another."""
        return None

    def confirm(self, answer: Answer, result: Fields | None) -> None:
        """Raises if the job would hang with `answer`, which is what this host made of `result`."""

    def decide(self, own: Any) -> Any:
        """What follows the compile that has just ended: the first host's word."""
        return own

    def copying(self) -> set[int]:
        """The processes that have begun to measure their host link."""
        return set()

    def fail(self) -> None:
        """Tells the others that they would wait for this host forever."""


class SharedMeeting(Meeting):
    is_shared = True

    def __init__(
        self, store: KeyValueStore, folder: str, processes: set[int], name: str, error: type[Exception], all_came: bool
    ) -> None:
        """With `all_came`, a process that has not made itself known by now never will."""
        self._store, self._folder, self._processes, self._name, self._error = store, folder, processes, name, error
        self._all_came, self._compile, self.key = all_came, 0, f"the hosts of {folder}"

    def introduce(self, machine: Machine | None, **more: Any) -> None:
        self._store.post(f"{self._folder}/{HOSTS}", (vars(machine) if machine else {}) | more)

    def smallest(self, machine: Machine | None) -> Machine | None:
        if machine is None:
            return None
        earlier = (each for process, each in self._store.posts(HOSTS).items() if process in self._processes)
        return machine.with_worst_of([*earlier, *self._posts().values()])

    def is_complete(self) -> bool:
        return self._processes <= self._posts().keys()

    def result(self) -> Fields | None:
        packed = self._store.get(f"{self._folder}/results/{self._compile}")
        return json.loads(zlib.decompress(packed)) if packed else None

    def settle(self, answer: Answer) -> Fields | None:
        offered = zlib.compress(json.dumps(answer.to_json() | {"process": self._store.process}).encode(), 1)
        packed = self._store.first(f"{self._folder}/results/{self._compile}", offered)
        result: Fields = json.loads(zlib.decompress(packed))
        return None if order_of(result) == order_of(answer.to_json()) else result

    def confirm(self, answer: Answer, result: Fields | None) -> None:
        mine = self._store.process
        if failed := [process for process, each in self._posts().items() if each.get("failed") and process != mine]:
            raise self._error(
                f"{self._name}: {named(failed)} failed to compile it, so process {mine} would wait forever"
            )
        if result and result["collectives"] != answer.collectives:
            raise self._error(
                f"{self._name}: {named([mine, result['process']])} would issue its collectives in different orders, "
                f"and the job would hang. {_REMEDY}"
            )
        strangers = self._processes - self._store.posts(HOSTS).keys() if self._all_came else ()
        if strangers and answer.collectives:
            raise self._error(
                f"{self._name}: autoreorder is not on in {named(strangers)}, as it is in process {mine}. They would "
                "issue the collectives in different orders, and the job would hang"
            )

    def decide(self, own: Any) -> Any:
        self._compile += 1
        return json.loads(self._store.first(f"{self._folder}/decisions/{self._compile}", json.dumps(own).encode()))

    def copying(self) -> set[int]:
        return {process for process, each in self._posts().items() if each.get("copies")}

    def fail(self) -> None:
        self.introduce(None, failed=True)

    def _posts(self) -> dict[int, Fields]:
        return self._store.posts(f"{self._folder}/{HOSTS}")


def order_of(answer: Fields) -> tuple[str, Any]:
    """That of the collectives, which must be the same, and all the rest, which should."""
    plan = json.loads(answer["plan"] or "{}")
    steps = [plan.get(key) for key in ("sequences", "stages", "rewritten_sequences")]
    return answer["collectives"], steps
