"""What `optimize` and `analyze` print."""

from __future__ import annotations

from autoreorder.report import breakdown, summary, verdicts, wording
from autoreorder.report.compute import compute_table
from autoreorder.report.explain.layers import joined
from autoreorder.report.explain.peak import Peak
from autoreorder.report.explain.waits import Wait
from autoreorder.report.results import Analysis, Result
from autoreorder.report.text import Table, aligned, counted, format_time, one_line
from autoreorder.sizes import format_size

_MOST_ROWS = 5  # of each of the lists that `optimize` prints; the page and the JSON have them all


def format_result(result: Result) -> str:
    tables = [_figures(result), *breakdown.wait_tables(result.explanations, _MOST_ROWS, ("mesh_axis", "model_pass"))]
    tables[1:] = [each for each in tables[1:] if len(each.rows) > 1]  # a single row would repeat the exposed time
    tables += [compute_table(result), summary.rewrite_totals(result), _rewrites(result)]
    tables.append(summary.refusal_table(result, _MOST_ROWS))
    if result.output != result.input:
        tables.append(summary.robustness_table(result.robustness))
    if result.frontier:
        tables.append(summary.frontier_table(result))
    blocks = (aligned(each) for each in tables if each.rows)
    return _joined([[summary.heading(result)], *blocks, [verdicts.result_verdict(result)]])


def format_analysis(analysis: Analysis, top: int) -> str:
    """`top` is how many waits, buffers and rows of each group to list."""
    waits, peak, orders = analysis.waits, analysis.peak, analysis.explanations
    blocks = [[summary.heading(analysis)], aligned(_figures(analysis))]
    if (compute := compute_table(analysis)).rows:
        blocks.append(aligned(compute))
    if waits:
        blocks.append(aligned(breakdown.reason_table(orders)))
    if waits and top:
        blocks += map(aligned, breakdown.wait_tables(orders, top))
        part = f"The costliest {top:,} of " if top < len(waits) else ""
        title = f"{part}{counted(len(waits), 'wait')}, for each step"
        blocks.append([title, *(line for wait in waits[:top] for line in _wait_lines(wait))])
    if peak.buffers and top:
        blocks.append([wording.peak_heading(peak), *aligned(_buffers(peak, top))])
        blocks += map(aligned, breakdown.memory_tables(orders, top))
    if top and not orders[0].terms.sources.has_lines:
        blocks.append([wording.NO_SOURCES])
    return _joined([*blocks, verdicts.analysis_verdict(analysis)])


def _figures(findings: Analysis | Result) -> Table:
    time, memory = summary.time_table(findings), summary.memory_table(findings)
    return time._replace(rows=[*time.rows, *memory.rows])


def _wait_lines(wait: Wait) -> list[str]:
    loop = f" ({counted(wait.runs, 'time')}, in the {wording.without_trips(wait.loop)})" if wait.loop else ""
    rest = filter(None, (wording.origin_of(wait), wording.transfer_of(wait), f"{wait.reason}: {wait.detail}"))
    return [f"{format_time(wait.cost_us):>12}   {wait.name}{loop}", *(f"{'':15}{line}" for line in rest)]


def _buffers(peak: Peak, most: int) -> Table:
    rows = [
        (format_size(e.size_bytes), e.name, e.shape, e.model_pass, joined(e.layers), wording.short_source(e.source))
        for e in peak.buffers[:most]
    ]
    if others := peak.buffers[most:]:
        rows.append((format_size(sum(each.size_bytes for each in others)), f"{len(others):,} more", "", "", "", ""))
    return Table(("Size", "Made by", "Shape", "Pass", "Layer", "Source"), "><<<<<", rows).without_empty_columns()


def _rewrites(result: Result) -> Table:
    largest = sorted(result.rewrites, key=lambda each: -each.size_bytes)[:_MOST_ROWS]
    rows = [(e.instruction, e.kind, format_size(e.size_bytes), wording.short_source(e.source)) for e in largest]
    return Table(("The largest", "Rewrite", "Size", "Source"), "<<><", rows).without_empty_columns()


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(map(one_line, block)) for block in blocks)
