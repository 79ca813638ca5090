"""The result of one point, and the folder in which finished points are saved."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.findings import Figures

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    input: Figures | None = None
    output: Figures | None = None
    lower_bound_us: float | None = None
    error: str = ""
    warnings: tuple[str, ...] = ()
    orders: list[list[int]] = field(default_factory=list)  # of an anchor, by region


_OUTCOME = TypeAdapter(Outcome)


class SavedPoints:
    """One file for each point, named by its key and written whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: cannot be made, to hold finished points: {error.strerror}") from error

    def get(self, key: str) -> Outcome | None:
        """A file that is damaged, or of another version, counts as missing."""
        try:
            saved = json.loads((self.folder / f"{key}.json").read_bytes())
            if (saved["format_version"], saved["key"]) != (FORMAT_VERSION, key):
                return None
            outcome = _OUTCOME.validate_python(saved["outcome"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None
        return outcome if outcome.error or (outcome.input and outcome.output) else None

    def put(self, key: str, outcome: Outcome) -> None:
        saved = {"format_version": FORMAT_VERSION, "key": key, "outcome": asdict(outcome)}
        files.write_bytes(self.folder / f"{key}.json", json.dumps(saved).encode())
