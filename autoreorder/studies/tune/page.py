"""The tune's page: its answer first, then the best points as bars, speed along each knob, and the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from autoreorder.report import markup
from autoreorder.report.chart import Bar, Dot, Line, Titles, bar_chart, line_charts
from autoreorder.studies.sweep.rows import spelled
from autoreorder.studies.tune.answer import CAVEAT, Tuned
from autoreorder.studies.tune.rows import distinct, failures, label_of, trials_table
from autoreorder.studies.tune.trials import Order, Trial, best_first

KIND = "autoreorder tune"
_MOST_BARS, _MOST_CHARTS = 15, 12
_KEY = "Only points that fit are drawn. Solid lines are our order and dashed ones XLA's, each under its best flags."


def tune_page(tuned: Tuned) -> str:
    listed, name = distinct(tuned.trials), tuned.trials[0].setting.build.program.name
    fitting = [each for each in listed if each.fits(Order.OURS)]
    blocks = filter(None, map(tuned.commands, Order))
    commands = [markup.box("commands", *(markup.tag("div", line) for line in each)) for each in blocks]
    lines = list(islice(_lines(tuned.trials), _MOST_CHARTS)) if fitting else []
    return markup.document(
        KIND,
        f"{name} · autoreorder",
        markup.header(tuned.heading, CAVEAT),
        markup.tag("p", f"{tuned.verdict} {tuned.confirmation}".strip(), "verdict"),
        markup.notices("Failed points", failures(tuned.trials)),
        markup.notices("Warnings", tuned.warnings),
        markup.section("The answer", markup.table(tuned.comparison), *commands) if tuned.comparison.rows else "",
        markup.section("The best points that fit", _bars(fitting[:_MOST_BARS])) if fitting else "",
        markup.section("Along each knob", markup.box("columns", *lines), markup.tag("p", _KEY, "muted"))
        if lines
        else "",
        markup.section("Points", markup.table(trials_table(listed))) if listed else "",
    )


def _speed(trial: Trial, order: Order) -> float:
    """0 for an order that does not fit."""
    return 1e6 / cost if trial.fits(order) and (cost := trial.cost(order)) else 0.0


def _unit(trial: Trial) -> str:
    return "Tokens a second" if trial.setting.tokens else "Steps a second"


def _speed_text(trial: Trial, order: Order) -> str:
    return f"{_speed(trial, order):,.{0 if trial.setting.tokens else 3}f}"


def _bars(trials: Sequence[Trial]) -> str:
    bars = [
        Bar(label_of(each), _speed(each, Order.OURS), _speed(each, Order.XLA), _speed_text(each, Order.OURS))
        for each in trials
    ]
    return bar_chart(_unit(trials[0]), bars, "in our order", "in XLA's, where that fits")


def _lines(trials: Sequence[Trial]) -> Iterator[str]:
    """A chart for each numeric knob, with a line for each setting of the others."""
    settings = [each.setting.coordinates for each in trials]
    varied = [key for key in settings[0] if len({each[key] for each in settings}) > 1]
    for axis in (key for key in varied if not any(isinstance(each[key], str | bool) for each in settings)):
        curves: dict[str, list[Trial]] = {}
        for trial in (each for each in trials if each.fits(Order.OURS)):
            others = (f"{key}={spelled(trial.setting.coordinates[key])}" for key in varied if key != axis)
            curves.setdefault(" ".join(others), []).append(trial)
        drawn = [Line(label, *(_dots(own, axis, o) for o in (Order.OURS, Order.XLA))) for label, own in curves.items()]
        yield from line_charts(drawn, Titles(axis, _unit(trials[0])))


def _dots(trials: Sequence[Trial], axis: str, order: Order) -> list[Dot]:
    best: dict[float, Trial] = {}
    for trial in best_first((each for each in trials if each.fits(order)), order):
        best.setdefault(float(trial.setting.coordinates[axis]), trial)
    hints = {x: f"{order.value}, {label_of(each)}: {_speed_text(each, order)}" for x, each in best.items()}
    return [Dot(x, _speed(best[x], order), hints[x]) for x in sorted(best)]
