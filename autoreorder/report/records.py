"""What a job's record says of the gain, `--remat auto` and `--trial`, for the terminal and the pages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autoreorder.figures import Figures
from autoreorder.job.trial.verdicts import sentence
from autoreorder.report.text import Table, format_change, format_time
from autoreorder.report.wording import short_source
from autoreorder.sizes import format_size

_PLACES = {"gpu": "stored on the GPU", "host": "stored on the host", "again": "computed again"}
_MOST_VALUES = 8  # of each place


def what_was_done(record: Mapping[str, Any]) -> str:
    done = "keeps XLA's order" if record["outcome"] == "kept" else f"was {record['outcome']}"
    return f"The step {done}: {record['reason']}."


def xla_alone(record: Mapping[str, Any]) -> Figures | None:
    """Where `--remat auto` has edited the step, the record's `input` is no longer what XLA alone would run."""
    remat = record["remat"] or {}
    if remat.get("outcome") == "edited" and remat["as_written"]:
        return Figures(**{"exposed_us": 0.0} | remat["as_written"])
    return Figures(**record["input"]) if record["input"] else None


def gain_table(before: Figures, step_us: float, temporary_bytes: int) -> Table:
    times, sizes = (before.step_us, step_us), (before.temporary_bytes, temporary_bytes)
    rows = [
        ("Step time", *map(format_time, times), format_change(*times)),
        ("Temporaries", *map(format_size, sizes), format_change(*sizes)),
    ]
    return Table(("", "XLA alone", "With autoreorder", "Change"), "<>>>", rows)


def gain_blocks(record: Mapping[str, Any]) -> list[Table | str]:
    before, after = xla_alone(record), record["output"]
    if not (before and after):
        return []
    return [gain_table(before, after["step_us"], record["allocated_bytes"] or after["temporary_bytes"])]


def remat_blocks(remat: Mapping[str, Any] | None) -> list[Table | str]:
    if not remat:
        return []
    if remat["outcome"] != "edited":
        return [f"What the backward pass stores stays as it was written: {remat['reason']}."]
    rows = []
    for place, words in _PLACES.items():
        own = [each for each in remat["values"] if each["place"] == place]
        listed, others = own[:_MOST_VALUES], own[_MOST_VALUES:]
        sums = {key: sum(each[key] for each in others) for key in ("bytes", "us")}
        for each in listed + ([{"name": f"{len(others):,} more", "source": "", **sums}] if others else []):
            time = f"{'takes' if place == 'again' else 'saves'} {format_time(each['us'])}"
            rows.append((each["name"], words, format_size(each["bytes"]), time, short_source(each["source"])))
    totals = (
        f"The backward pass stores {format_size(remat['gpu_bytes'])} on each GPU and "
        f"{format_size(remat['host_bytes'])} on its host, and computes {format_time(remat['recomputed_us'])} again."
    )
    table = Table(("Value", "Is", "Size", "In each step", "Source"), "<<>><", rows)
    return [totals, table.without_empty_columns()] if rows else [totals]


def trial_table(trial: Mapping[str, Any]) -> Table:
    rows = []
    for label, side in (("XLA", "xla"), ("Ours", "our")):
        times = measured, predicted = trial[f"{side}_step_us"], trial[f"predicted_{side}_step_us"]
        error = format_change(measured, predicted) if measured and predicted else ""
        rows.append((label, *("" if us is None else format_time(us) for us in times), error))
    return Table(("", "Measured", "Predicted", "Error"), "<>>>", rows)


def trial_blocks(trial: dict[str, Any] | None) -> list[Table | str]:
    if not trial:
        return []
    said = sentence(trial)
    return [f"{said[0].upper()}{said[1:]}.", *([] if "skipped" in trial else [trial_table(trial)])]
