"""The page that `--report` writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autoreorder.explain.explanation import Explanation
from autoreorder.explain.robustness import Robustness
from autoreorder.explain.waits import time_by_cause
from autoreorder.report import markup, summary
from autoreorder.report.chart import COLOURS, Dot, Line, line_chart
from autoreorder.report.page_data import page_data
from autoreorder.report.text import Table, format_time
from autoreorder.results import Analysis, Figures, Result
from autoreorder.sizes import format_size

_MOST_BUFFERS = 15


def analysis_page(analysis: Analysis, explanation: Explanation) -> str:
    verdict = " ".join(summary.analysis_verdict(analysis, explanation.waits))
    return _page(analysis, [explanation], verdict, [summary.analysis_table(analysis), _causes([explanation])], "")


def result_page(
    result: Result, explanations: Sequence[Explanation], robustness: Robustness, frontier: Mapping[str, Figures]
) -> str:
    tables = [summary.result_table(result), _causes(explanations)]
    if result.output != result.input:
        tables.append(summary.robustness_table(robustness))
    curve = _frontier(result, frontier) if frontier else ""
    return _page(result, explanations, summary.result_verdict(result), tables, curve)


def _page(
    outcome: Result | Analysis, explanations: Sequence[Explanation], verdict: str, tables: list[Table], curve: str
) -> str:
    study = outcome._study
    peaks = [
        markup.tag("h3", f"{each.label}: {summary.peak_heading(each.peak)}")
        + markup.table(summary.peak_table(each.peak, _MOST_BUFFERS))
        for each in explanations
        if each.peak.buffers
    ]
    warnings = [markup.tag("p", warning) for warning in outcome.warnings]
    return markup.document(
        "autoreorder report",
        f"{study.source.name} · autoreorder",
        markup.header(study.source.name, summary.setting(study)),
        markup.tag("p", verdict.replace("`", ""), "verdict"),
        markup.box("figures", *(markup.table(table) for table in tables if table.rows)),
        markup.asset("explorer.html"),
        curve,
        markup.section("Memory peak", *peaks) if peaks else "",
        markup.section("Warnings", *warnings) if warnings else "",
        markup.data_block(page_data(study, explanations)),
        markup.script("model.js", "canvas.js", "explorer.js"),
    )


def _causes(explanations: Sequence[Explanation]) -> Table:
    totals = [time_by_cause(each.waits) for each in explanations]
    causes = dict.fromkeys(cause for each in totals for cause in each)
    rows = [(cause, *(format_time(each[cause]) if cause in each else "" for each in totals)) for cause in causes]
    header = ("Reason for waiting", *(each.label for each in explanations))
    return Table(header, "<" + ">" * len(totals), rows)


def _frontier(result: Result, frontier: Mapping[str, Figures]) -> str:
    def dot(name: str, figures: Figures) -> Dot:
        hint = f"{name}: {format_size(figures.temporary_bytes)}, {format_time(figures.step_us)}"
        return Dot(figures.temporary_bytes / 1e9, figures.step_us / 1000, hint)

    lines = [
        Line("reordered", COLOURS[0], [dot(f"--memory-limit {limit}", each) for limit, each in frontier.items()]),
        Line("input", COLOURS[1], [dot("input", result.input)]),
    ]
    chart = markup.box("column", line_chart(lines, "Peak temporary memory, GB", "Step time, ms"))
    points = markup.box("column", markup.table(summary.frontier_table(frontier, result.input)))
    return markup.section("Step time against memory", markup.box("columns", chart, points))
