"""What `optimize` and `analyze` print."""

from __future__ import annotations

from autoreorder.explain.waits import Wait
from autoreorder.findings import AnalysisData, ResultData
from autoreorder.report import summary
from autoreorder.report.text import aligned, counted, format_time, one_line


def format_result(result: ResultData) -> str:
    blocks = [[summary.heading(result)], aligned(summary.result_table(result))]
    if result.output != result.input:
        blocks.append(aligned(summary.robustness_table(result.robustness)))
    if result.frontier:
        blocks.append(aligned(summary.frontier_table(result)))
    return _joined([*blocks, [summary.result_verdict(result)]])


def format_analysis(analysis: AnalysisData, top: int) -> str:
    """`top` is how many waits and buffers to list."""
    waits, peak = analysis.waits, analysis.peak
    blocks = [[summary.heading(analysis)], aligned(summary.analysis_table(analysis))]
    if waits:
        blocks.append(aligned(summary.cause_table(waits)))
    if waits and top:
        title = (
            f"The costliest {top:,} of " if top < len(waits) else ""
        ) + f"{counted(len(waits), 'wait')}, for each step"
        blocks.append([title, *(line for wait in waits[:top] for line in _wait_lines(wait))])
    if peak.buffers and top:
        blocks.append([summary.peak_heading(peak), *aligned(summary.peak_table(peak, top))])
    return _joined([*blocks, summary.analysis_verdict(analysis)])


def _wait_lines(wait: Wait) -> list[str]:
    loop = f" ({wait.runs:,} times, in {wait.computation})" if wait.runs > 1 else ""
    lines = [wait.name + loop, summary.transfer_of(wait), f"{wait.reason}: {wait.detail}"]
    lines[0] += f", from {wait.source or wait.op_name}" if wait.source or wait.op_name else ""
    return [f"{format_time(wait.cost_us) if line is lines[0] else '':>12}   {line}" for line in lines]


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(map(one_line, block)) for block in blocks)
