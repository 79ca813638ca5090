"""What a choice stores, offloads and computes again, for the record and for the log."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePath

from autoreorder.job.remat.messages import EDITED, Cost, Fate, Policy, PolicyDecision, RematRecord, Residence
from autoreorder.report.text import Table, aligned, format_time, one_line
from autoreorder.sizes import format_size

_PLACES: dict[Residence, str] = {"gpu": "on the GPU", "host": "on the host", "again": "computed again"}
_MOST_ROWS = 6  # of each place, in the log; the record has them all
_WORTH_A_ROW = 0.01  # of a place's bytes or time


def summed(fates: Iterable[Fate]) -> list[Fate]:
    """One for each place, name and line, so that unrolled layers and the parts of a loop add up."""
    rows: dict[tuple[Residence, str, str], Fate] = {}
    for each in fates:
        row = rows.setdefault((each["place"], each["name"], each["source"]), each | {"bytes": 0, "us": 0.0})
        row["bytes"], row["us"] = row["bytes"] + each["bytes"], round(row["us"] + each["us"], 3)
    return sorted(rows.values(), key=lambda each: ([*_PLACES].index(each["place"]), -each["bytes"]))


def decision(choice: Policy, values: list[Fate], written: Cost, chosen: Cost) -> PolicyDecision:
    gpu, host = (sum(each["bytes"] for each in values if each["place"] == place) for place in ("gpu", "host"))
    again_us = round(sum(each["us"] for each in values if each["place"] == "again"), 3)
    offloads = f", {format_size(host)} on the host" if host else ""
    reason = (
        f"the backward pass reads {format_size(gpu)} stored on the GPU{offloads}, and computes {format_time(again_us)} "
        f"again; as written, XLA alone needs {format_size(written['temporary_bytes'])} of temporaries"
    )
    record = RematRecord(
        outcome=EDITED,
        reason=reason,
        as_written=written,
        chosen=chosen,
        gpu_bytes=gpu,
        host_bytes=host,
        recomputed_us=again_us,
        values=values,
    )
    return PolicyDecision(
        choice=choice, row_axes=[], identity="", record=record, table=_table(values), rival_us=None, drops_profile=False
    )


def _table(values: list[Fate]) -> str:
    rows = []
    for place, label in _PLACES.items():
        own = sorted((each for each in values if each["place"] == place), key=_weight, reverse=True)
        total = sum(map(_weight, own))
        for each in (each for each in own[:_MOST_ROWS] if _weight(each) >= _WORTH_A_ROW * total):
            time = f"{'costs' if place == 'again' else 'saves'} {format_time(each['us'])}" if each["us"] else ""
            rows.append((label, each["name"], PurePath(each["source"]).name, format_size(each["bytes"]), time))
    return "\n".join(
        f"  {one_line(line)}" for line in aligned(Table(("", "Value", "Source", "Size", "Each step"), "<<<><", rows))
    )


def _weight(fate: Fate) -> float:
    return fate["us"] if fate["place"] == "again" else fate["bytes"]
