"""The trials in a job's records, beside what was predicted for them."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.job.dispatch import RECORD_VERSION
from autoreorder.job.trial.verdicts import sentence
from autoreorder.report.records import trial_table
from autoreorder.report.text import aligned, one_line

_FIRST_KEY = b'{"version": '
_ADVICE = "run the job with --trial and --record"


class _Trial(BaseModel):
    model_config = ConfigDict(extra="allow")

    xla_step_us: float | None
    our_step_us: float | None
    predicted_xla_step_us: float | None
    predicted_our_step_us: float | None
    used: Literal["xla", "ours"]
    devices: int
    platform: str
    same_bits: bool | None
    promised_same_bits: bool
    differing: list[str]
    difference: float | None
    unrepeatable: list[str]
    is_refined: bool
    reason: str


class _Skipped(BaseModel):
    skipped: str


class _Record(BaseModel):
    version: int
    module: str
    target: dict[str, Any] | None = None
    trial: _Skipped | _Trial | None = None


def holds_records(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return ".jsonl" in os.path.basename(path) or _FIRST_KEY in file.read(32)


def read_trials(paths: Sequence[str]) -> list[dict[str, Any]]:
    """Each once, though every process and every restart writes it."""
    found = {}
    for path in paths:
        source = files.display_name(path)
        lines = enumerate(files.read_text(path).splitlines(), 1)
        records = [_record(line, f"{source}:{number}") for number, line in lines if line.strip()]
        if not any(each.trial for each in records):
            raise InputError(f"{source}: these records hold no trial, so nothing in them was measured; {_ADVICE}")
        for each in (each.model_dump(exclude={"version": True, "trial": {"is_recalled"}}) for each in records):
            if each["trial"]:
                found[each["module"], json.dumps(each["trial"])] = each
    return list(found.values())


def _record(line: str, place: str) -> _Record:
    try:
        record = _Record.model_validate_json(line)
    except ValidationError as error:
        fault = error.errors()[-1]
        raise InputError(f"{place}: not a record: {' '.join(map(str, fault['loc'][-1:]))} {fault['msg']}") from None
    if record.version > RECORD_VERSION:
        raise InputError(f"{place}: a record of version {record.version} is newer than this release; upgrade it")
    return record


def format_trials(records: list[dict[str, Any]]) -> str:
    blocks = []
    for record in records:
        trial = record["trial"]
        blocks.append(one_line(f"{record['module']}: {sentence(trial)}"))
        if "skipped" not in trial:
            blocks.append("\n".join(aligned(trial_table(trial))))
    return "\n\n".join(blocks)
