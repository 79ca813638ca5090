"""The page that `--report` writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from autoreorder.figures import Figures
from autoreorder.hlo.writer import output_warnings
from autoreorder.report import breakdown, markup, records, summary, verdicts, wording
from autoreorder.report.chart import Dot, Polyline, Titles, line_charts
from autoreorder.report.compute import compute_table
from autoreorder.report.explorer import Explorer
from autoreorder.report.results import Analysis, Result
from autoreorder.report.text import Table, format_time
from autoreorder.sizes import format_size

KIND = "autoreorder report"
_MOST_GROUPS = 8  # rows of a table of sums, until it is opened


def analysis_page(analysis: Analysis) -> str:
    explorer, limit = Explorer(), analysis.goal.memory_limit
    explorer.add_simulated("Input", analysis.explanations[0], analysis, limit if isinstance(limit, int) else None)
    return _page(analysis, " ".join(verdicts.analysis_verdict(analysis)), explorer, [compute_table(analysis)])


def result_page(result: Result) -> str:
    explorer, (before, after) = Explorer(), result.explanations
    explorer.add_simulated(before.label, before, result.input, result.memory_limit_bytes)
    explorer.add_simulated(after.label, after, result.output, result.memory_limit_bytes, result.rewrites)
    tables = [summary.robustness_table(result.robustness)] if result.output != result.input else []
    verdict = f"{_changes(result)} {verdicts.result_verdict(result)}".strip()
    return _page(result, verdict, explorer, [*tables, compute_table(result)])


def job_page(final: Analysis, record: Mapping[str, Any]) -> str:
    """`final` is the step that the job runs, and `record` says how it came about."""
    explorer = Explorer()
    explorer.add_simulated("The job's step", final.explanations[0], final, record["limit_bytes"])
    parts = {
        "What the trial measured": records.trial_blocks(record["trial"]),
        "What was simulated": records.gain_blocks(record),
        "What the backward pass stores": records.remat_blocks(record["remat"]),
    }
    sections = [markup.section(title, *map(markup.block, blocks)) for title, blocks in parts.items() if blocks]
    first = markup.notices("Warnings of the job", record["warnings"]) + "".join(sections)
    fit = {True: " It fits the GPU.", False: " It does not fit the GPU.", None: ""}[record["fits"]]
    return _page(final, records.what_was_done(record) + fit, explorer, [compute_table(final)], first)


def _page(findings: Analysis | Result, verdict: str, explorer: Explorer, tables: list[Table], first: str = "") -> str:
    orders = findings.explanations
    waits = _sums(lambda most: [breakdown.reason_table(orders), *breakdown.wait_tables(orders, most)])
    memory = _sums(lambda most: breakdown.memory_tables(orders, most))
    about_files, file = output_warnings(findings.source), f"{findings.source.source}: "
    warnings = [each.removeprefix(file) for each in findings.warnings if each not in about_files]
    return markup.document(
        KIND,
        f"{findings.source.name} · autoreorder",
        markup.header(findings.source.name, summary.setting(findings)),
        markup.verdict(verdict.replace("`", "")),
        markup.notices("Warnings", warnings),
        first and first + markup.section("The step as it was compiled, by the cost model"),
        _side_by_side([summary.time_table(findings), summary.memory_table(findings), *tables]),
        markup.asset("timeline.html"),
        "" if orders[0].terms.sources.has_lines else markup.tag("p", wording.NO_SOURCES, "muted"),
        *([_frontier(findings), _rewrites(findings)] if isinstance(findings, Result) else []),
        markup.section("Waits", waits, markup.listing("waits")),
        markup.section("Memory at the peak", memory, markup.listing("buffers")),
        explorer.scripts(),
    )


def _side_by_side(tables: Iterable[Table]) -> str:
    return markup.box("figures", *(markup.table(table) for table in tables if table.rows))


def _sums(tables: Callable[[int | None], list[Table]]) -> str:
    """`tables` takes the most rows to list."""

    def opening(short: Table, whole: Table) -> str:
        rest = "" if short == whole else markup.folded(f"All {len(whole.rows):,}", markup.table(whole))
        return markup.box("sums", markup.table(short), rest) if short.rows else ""

    return markup.box("figures", *map(opening, tables(_MOST_GROUPS), tables(None)))


def _changes(result: Result) -> str:
    def change(old: float, new: float, less: str, more: str) -> str:
        share = new / old - 1 if old else 0.0
        return f"{abs(share):.1%} {less if share < 0 else more}" if f"{abs(share):.1%}" != "0.0%" else ""

    time = change(result.input.step_us, result.output.step_us, "less time", "more time")
    memory = change(
        result.input.temporary_bytes, result.output.temporary_bytes, "less temporary memory", "more temporary memory"
    )
    return f"The step takes {' and '.join(filter(None, (time, memory)))}." if time or memory else ""


def _rewrites(result: Result) -> str:
    totals = markup.box("fitted", markup.table(summary.rewrite_totals(result)))
    chosen = totals + markup.listing("rewrites") if result.rewrites else ""
    refused = markup.table(summary.refusal_table(result)) if result.refusals else ""
    folded = markup.folded(f"{len(result.refusals):,} left alone, as they could not be proven safe", refused)
    return markup.section("Rewrites", chosen, folded if refused else "") if chosen or refused else ""


def _frontier(result: Result) -> str:
    def dot(figures: Figures, name: str = "", is_result: bool = False) -> Dot:
        hint = ", ".join(filter(None, (name, format_size(figures.temporary_bytes), format_time(figures.step_us))))
        return Dot(figures.temporary_bytes / 1e9, figures.step_us / 1000, hint, is_result)

    if not result.frontier:
        return ""
    points = summary.frontier_points(result)
    dots = [
        dot(each, summary.THIS_RESULT if is_result else f"--memory-limit {each.memory_limit}", is_result)
        for each, is_result in points
    ]
    titles = Titles("temporaries in GB", "Step time in ms", ring=summary.THIS_RESULT)
    charts = line_charts([Polyline("reordered", dots), Polyline("input", [dot(result.input)])], titles)
    listed = markup.box("column", markup.table(summary.frontier_table(result)))
    return markup.section("Step time against memory", markup.box("columns", *charts, listed))
