"""The result of one point, and the folder in which finished points are saved."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pydantic import TypeAdapter

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.report.explain.compute import Compute
from autoreorder.report.findings import Figures

FORMAT_VERSION = 1


class Storable(Protocol):
    """The outcome of any task: a dataclass that JSON can hold, whose fields all have defaults."""

    def __init__(self, *, error: str) -> None: ...

    @property
    def is_lasting(self) -> bool:
        """Whether a later run may take it in place of doing the task."""


AnyOutcome = TypeVar("AnyOutcome", bound=Storable)


@dataclass(frozen=True)
class Outcome:
    input: Figures | None = None
    output: Figures | None = None
    lower_bound_us: float | None = None
    error: str = ""
    warnings: tuple[str, ...] = ()
    orders: list[list[int]] = field(default_factory=list)  # of an anchor, for each computation
    compute: Compute | None = None  # of the output

    @property
    def is_lasting(self) -> bool:
        return bool(self.error or (self.input and self.output))


class SavedPoints(Generic[AnyOutcome]):
    """One file for each task, named by its key and written whole or not at all."""

    def __init__(self, folder: Path, kind: type[AnyOutcome]) -> None:
        self.folder, self.kind, self._adapter = folder, kind, TypeAdapter(kind)
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: cannot be made, to hold finished points: {error.strerror}") from error

    def get(self, key: str) -> AnyOutcome | None:
        """A file that is damaged, or of another version, counts as missing."""
        try:
            saved = json.loads((self.folder / f"{key}.json").read_bytes())
            if (saved["format_version"], saved["key"]) != (FORMAT_VERSION, key):
                return None
            outcome = self._adapter.validate_python(saved["outcome"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None
        return outcome if outcome.is_lasting else None

    def put(self, key: str, outcome: Any) -> None:
        if outcome.is_lasting:
            saved = {"format_version": FORMAT_VERSION, "key": key, "outcome": asdict(outcome)}
            files.write_bytes(self.folder / f"{key}.json", json.dumps(saved).encode())
