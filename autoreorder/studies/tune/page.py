"""The tune's page: its answer first, then the best points as bars, speed and memory along each knob, and the rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from autoreorder.report import markup
from autoreorder.report.chart import ChartBar, Dot, Polyline, Titles, bar_chart, line_charts
from autoreorder.report.records import remat_blocks
from autoreorder.report.text import counted
from autoreorder.sizes import format_size
from autoreorder.studies.rows import failures, is_numeric, place, spelled, varying
from autoreorder.studies.tune.answer import CAVEAT, Tuned
from autoreorder.studies.tune.points import TunePoint, WhoseOrder, best_first
from autoreorder.studies.tune.rows import format_price

KIND = "autoreorder tune"
_MOST_BARS, _MOST_CHARTS = 16, 12
_KEY = "Only points that fit are drawn, each under its best flags."


def tune_page(tuned: Tuned) -> str:
    listed, along = tuned.listed, list(_along_knobs(tuned))
    answer = [markup.table(tuned.comparison), *map(markup.commands, tuned.commands)] if tuned.winners else []
    shown = f"The best {_MOST_BARS} of {len(listed):,} points" if listed[_MOST_BARS:] else counted(len(listed), "point")
    key = _KEY + (f" These are the first {_MOST_CHARTS} of {len(along)} charts." if along[_MOST_CHARTS:] else "")
    stored = remat_blocks(tuned.fastest.compiled.step.record["remat"]) if tuned.fastest else []
    return markup.document(
        KIND,
        f"{tuned.grid.program.name} · autoreorder",
        markup.header(tuned.heading, CAVEAT),
        markup.verdict(*tuned.verdict),
        markup.notices("Failures", failures([each.row() for each in tuned.points])),
        markup.notices("Warnings", tuned.warnings),
        markup.section("The answer", *answer) if answer else "",
        markup.section("What the fastest point stores", *map(markup.block, stored)) if stored else "",
        markup.section(shown, markup.box("columns", *_bars(tuned, listed[:_MOST_BARS]))) if listed else "",
        markup.section("Along each knob", markup.tag("p", key, "muted"), markup.box("columns", *along[:_MOST_CHARTS]))
        if along
        else "",
        markup.section("All points", markup.table(tuned.table(listed))) if listed else "",
        markup.script("format.js", "copy.js"),
    )


def _unit(point: TunePoint) -> str:
    return "Tokens a second for each GPU" if point.tokens else "Steps a second"


def _merit_text(point: TunePoint, order: WhoseOrder) -> str:
    return f"{point.merit(order):,.{0 if point.tokens else 3}f}"


def _speed_bars(title: str, points: Sequence[TunePoint], name: Callable[[TunePoint], str]) -> str:
    def bar(point: TunePoint) -> ChartBar:
        ours, xla = (point.merit(order) * point.fits(order) for order in (WhoseOrder.OURS, WhoseOrder.XLA))
        return ChartBar(name(point), ours, xla, _merit_text(point, WhoseOrder.OURS) if ours else "does not fit")

    return bar_chart(title, list(map(bar, points)), WhoseOrder.OURS.value, f"{WhoseOrder.XLA.value}, where that fits")


def _bars(tuned: Tuned, points: Sequence[TunePoint]) -> Iterator[str]:
    def memory(point: TunePoint) -> ChartBar:
        ours, room = point.temporary_bytes(WhoseOrder.OURS), point.compiled.step.room_bytes
        text = f"{format_size(ours)} of {format_size(room)}"
        return ChartBar(tuned.label(point), ours, point.temporary_bytes(WhoseOrder.XLA), text, room)

    yield _speed_bars(_unit(points[0]), points, tuned.label)
    yield bar_chart(
        "Temporaries on each GPU", list(map(memory, points)), WhoseOrder.OURS.value, WhoseOrder.XLA.value, "the limit"
    )
    priced = [
        ChartBar(tuned.label(p), p.price, 0, format_price(p)) for p in points if p.price and p.fits(WhoseOrder.OURS)
    ]
    if priced:
        yield bar_chart(
            "Price of a million tokens", sorted(priced, key=lambda bar: bar.value), WhoseOrder.OURS.value, ""
        )


def _along_knobs(tuned: Tuned) -> Iterator[str]:
    """For a number, a line for each setting of the others. For a name, the best point that has it."""
    fitting = [each for each in tuned.points if each.fits(WhoseOrder.OURS)]
    rows = [each.row() for each in fitting]
    keys = varying(rows) if rows else []
    for key in keys:
        if not is_numeric(rows, key):
            best = {each.setting.coordinates[key]: each for each in reversed(fitting)}
            points = best_first(best.values(), WhoseOrder.OURS)
            yield _speed_bars(f"{_unit(fitting[0])}: the best for each {key}", points, tuned.label)
            continue
        curves: dict[str, list[TunePoint]] = {}
        for point, row in zip(fitting, rows, strict=True):
            curves.setdefault(place(row, [each for each in keys if each != key]), []).append(point)
        lines = [
            Polyline(label, *(_dots(own, key, o) for o in (WhoseOrder.OURS, WhoseOrder.XLA)))
            for label, own in curves.items()
        ]
        titles = Titles(key, _unit(fitting[0]), WhoseOrder.OURS.value, WhoseOrder.XLA.value)
        yield from line_charts(lines, titles, [float(row.coordinates[key]) for row in rows])


def _dots(points: Sequence[TunePoint], key: str, order: WhoseOrder) -> list[Dot]:
    best: dict[float, TunePoint] = {}
    for point in best_first((each for each in points if each.fits(order)), order):
        best.setdefault(float(point.setting.coordinates[key]), point)
    return [
        Dot(x, each.merit(order), f"{key}={spelled(x)}, {order.value}: {_merit_text(each, order)}")
        for x, each in sorted(best.items())
    ]
