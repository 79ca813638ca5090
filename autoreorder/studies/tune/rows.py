"""A tune's points as its CSV file, and as a table for people."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from autoreorder.report.text import Table, format_change, format_time
from autoreorder.sizes import format_size
from autoreorder.studies.rows import Cells, Priced, Row, figures_record, format_records, rate_columns, spelled
from autoreorder.studies.tune.flags import DEFAULTS, XlaFlags, short_flags, spelled_flags
from autoreorder.studies.tune.points import TunePoint, WhoseOrder, scaling_efficiencies
from autoreorder.studies.tune.program import knob_value

OWN_COLUMNS = (
    "cluster", "gpus", "fits", "tokens_per_step", "tokens_per_second", "tokens_per_gpu_second", "scaling_efficiency",
    "price_per_million_tokens", "mfu", "temporary_bytes", "confirmed_bytes", "room_bytes", "input_fits", "xla_flags",
    *figures_record(Row({}, Priced())),
)  # fmt: skip


def format_csv(points: Sequence[TunePoint], base: XlaFlags, flag_names: Iterable[str]) -> str:
    """`flag_names` get a column even where no point departs from the base."""
    names = dict.fromkeys((*flag_names, *(name for point in points for name in sorted(point.flags))))
    scaling = scaling_efficiencies(points)
    return format_records([_record(point, base, names, scaling) for point in points])


def _record(point: TunePoint, base: XlaFlags, flag_names: Iterable[str], scaling: Mapping[TunePoint, float]) -> Cells:
    flags, figures = {**base, **point.flags}, figures_record(point.row())
    step, failed = point.compiled.step, point.compiled.output is None
    return {
        **point.setting.coordinates,
        **{name: knob_value(flags.get(name, DEFAULTS.get(name, ""))) for name in flag_names},
        "fits": point.fits(WhoseOrder.OURS),
        "gpus": step.gpus or None,
        "tokens_per_step": point.tokens,
        "tokens_per_second": figures.pop("output_tokens_per_second"),
        "tokens_per_gpu_second": point.merit(WhoseOrder.OURS) if point.tokens and not failed else None,
        "scaling_efficiency": scaling.get(point),
        "price_per_million_tokens": point.price,
        "mfu": figures.pop("output_mfu"),
        "temporary_bytes": figures.pop("output_temporary_bytes"),
        "confirmed_bytes": None if failed else step.allocated_bytes,
        "room_bytes": None if failed else step.room_bytes,
        "input_fits": point.fits(WhoseOrder.XLA),
        "xla_flags": " " + spelled_flags(flags),  # the blank keeps a spreadsheet from reading a formula
        **figures,
    }


def distinct(points: Iterable[TunePoint]) -> list[TunePoint]:
    """Without those that failed, and those whose flags made no difference."""
    found: dict[object, TunePoint] = {}
    for point in points:
        if point.compiled.output:
            found.setdefault((point.setting, point.compiled.input, point.compiled.output), point)
    return list(found.values())


def format_price(point: TunePoint) -> str:
    return f"{point.price:#.3g}" if point.price else ""


def speed_columns(points: Sequence[TunePoint], orders: Sequence[WhoseOrder]) -> dict[str, list[str]]:
    """By their headings, those that any point has."""
    shown = list(zip(points, orders, strict=True))
    rates = rate_columns([point.row(order) for point, order in shown])
    return {
        "Tokens/s": rates.get("Tokens/s", []),
        "Per GPU": [f"{point.merit(order):,.0f}" if point.tokens else "" for point, order in shown],
        "Price of 1M": [format_price(point) if order is WhoseOrder.OURS else "" for point, order in shown],
        "MFU": rates.get("MFU", []),
    }


def points_table(points: Sequence[TunePoint], keys: Sequence[str], scaling: Mapping[TunePoint, float]) -> Table:
    """Of points that did not fail."""
    before, after = ([getattr(each.compiled, side).step_us for each in points] for side in ("input", "output"))
    numbers = {
        "XLA alone": list(map(format_time, before)),
        "Ours": list(map(format_time, after)),
        "Change": list(map(format_change, before, after)),
        **speed_columns(points, [WhoseOrder.OURS] * len(points)),
        "Scaling": [f"{scaling[each]:.0%}" if each in scaling else "" for each in points],
        "Temporaries": [format_size(each.temporary_bytes(WhoseOrder.OURS)) for each in points],
    }
    words = {
        "Fits": [
            "no" if not p.fits(WhoseOrder.OURS) else "yes" if p.fits(WhoseOrder.XLA) else "only ours" for p in points
        ],
        "Flags": [short_flags(each.flags) for each in points],
    }
    return table_of({key: [spelled(p.setting.coordinates[key]) for p in points] for key in keys}, numbers, words)


def table_of(*groups: Mapping[str, Sequence[str]]) -> Table:
    """From columns of keys, of numbers and of words. Empty ones are left out."""
    kept = [[(name, cells) for name, cells in group.items() if any(cells)] for group in groups]
    sides = "".join(side * len(group) for side, group in zip("<><", kept, strict=True))
    columns = [column for group in kept for column in group]
    return Table([name for name, _ in columns], sides, list(zip(*(c for _, c in columns), strict=True)), len(kept[0]))
