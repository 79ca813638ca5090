"""The page that `--report` writes."""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.explain.explanation import Explanation
from autoreorder.explain.waits import time_by_cause
from autoreorder.findings import AnalysisData, Figures, Findings, ResultData
from autoreorder.report import markup, summary
from autoreorder.report.chart import COLOURS, Dot, Line, line_chart
from autoreorder.report.page_data import page_data
from autoreorder.report.text import Table, format_time
from autoreorder.sizes import format_size

_MOST_BUFFERS = 15


def analysis_page(analysis: AnalysisData) -> str:
    verdict = " ".join(summary.analysis_verdict(analysis))
    return _page(analysis, verdict, [summary.analysis_table(analysis), _causes(analysis.explanations)], "")


def result_page(result: ResultData) -> str:
    tables = [summary.result_table(result), _causes(result.explanations)]
    if result.output != result.input:
        tables.append(summary.robustness_table(result.robustness))
    curve = _frontier(result) if result.frontier else ""
    return _page(result, summary.result_verdict(result), tables, curve)


def _page(findings: Findings, verdict: str, tables: list[Table], curve: str) -> str:
    peaks = [
        markup.tag("h3", f"{each.label}: {summary.peak_heading(each.peak)}")
        + markup.table(summary.peak_table(each.peak, _MOST_BUFFERS))
        for each in findings.explanations
        if each.peak.buffers
    ]
    warnings = [markup.tag("p", warning) for warning in findings.warnings]
    return markup.document(
        "autoreorder report",
        f"{findings.source.name} · autoreorder",
        markup.header(findings.source.name, summary.setting(findings)),
        markup.tag("p", verdict.replace("`", ""), "verdict"),
        markup.box("figures", *(markup.table(table) for table in tables if table.rows)),
        markup.asset("explorer.html"),
        curve,
        markup.section("Memory peak", *peaks) if peaks else "",
        markup.section("Warnings", *warnings) if warnings else "",
        markup.data_block(page_data(findings.explanations)),
        markup.script("model.js", "canvas.js", "explorer.js"),
    )


def _causes(explanations: Sequence[Explanation]) -> Table:
    totals = [time_by_cause(each.waits) for each in explanations]
    causes = dict.fromkeys(cause for each in totals for cause in each)
    rows = [(cause, *(format_time(each[cause]) if cause in each else "" for each in totals)) for cause in causes]
    header = ("Reason for waiting", *(each.label for each in explanations))
    return Table(header, "<" + ">" * len(totals), rows)


def _frontier(result: ResultData) -> str:
    def dot(name: str, figures: Figures) -> Dot:
        hint = f"{name}: {format_size(figures.temporary_bytes)}, {format_time(figures.step_us)}"
        return Dot(figures.temporary_bytes / 1e9, figures.step_us / 1000, hint)

    lines = [
        Line("reordered", COLOURS[0], [dot(f"--memory-limit {each.memory_limit}", each) for each in result.frontier]),
        Line("input", COLOURS[1], [dot("input", result.input)]),
    ]
    chart = markup.box("column", line_chart(lines, "Peak temporary memory, GB", "Step time, ms"))
    points = markup.box("column", markup.table(summary.frontier_table(result)))
    return markup.section("Step time against memory", markup.box("columns", chart, points))
