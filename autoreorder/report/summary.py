"""A result in brief: the tables that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from autoreorder.figures import Figures, FrontierPoint
from autoreorder.report.compute import throughput_cells
from autoreorder.report.explain.robustness import HARSH, MILD, Robustness
from autoreorder.report.results import Analysis, Findings, Result
from autoreorder.report.text import Table, counted, format_change, format_time
from autoreorder.rewrites.candidates import OFFLOAD, RECOMPUTE
from autoreorder.sizes import format_size

THIS_RESULT = "this result"
_BUSY = {OFFLOAD: "of the host link", RECOMPUTE: "of repeated work"}  # a split takes more launches


def heading(findings: Findings) -> str:
    return f"{findings.source.name}: {setting(findings)}"


def setting(findings: Findings) -> str:
    coverage, devices = findings.coverage, findings.devices
    source = "durations from the cost model"
    if coverage:
        share = f"{coverage.profiled_time_share:.0%} of the time"
        source = f"profile coverage {coverage.profiled:,} of {coverage.priced:,} instructions, {share}"
    machine = ""
    if overlap := findings.target.overlap:
        machine = " with free overlap" if overlap == (1, 1) else f" with overlap at {overlap[0]:g}x and {overlap[1]:g}x"
    return f"{counted(devices, 'GPU')} of {findings.target.cluster.name}, simulated{machine}; {source}"


def orders_of(findings: Analysis | Result) -> list[Figures]:
    """They run in step with its explanations."""
    return [findings.input, findings.output] if isinstance(findings, Result) else [findings]


def time_table(findings: Analysis | Result) -> Table:
    """The indented rows add up to the one above them."""
    orders = orders_of(findings)
    lost = [each.overlap_us for each in orders]
    rows = [
        _row("Step time", [each.step_us for each in orders], format_time),
        _row("  Kernels alone", [each.kernels_us for each in orders], format_time),
        *([_row("  Lost to overlap", lost, format_time)] if any(lost) else []),
        _row("  Exposed communication", [each.exposed_us for each in orders], format_time),
        _last("Lower bound", orders, format_time(findings.lower_bound_us), f"gap {findings.gap:.2%}"),
    ]
    rates = [findings.input_throughput] if isinstance(findings, Result) else []
    cells = list(map(throughput_cells, [*rates, findings.throughput]))
    for label in cells[0]:
        values, texts = zip(*(each[label] for each in cells), strict=True)
        rows.append((label, *texts, format_change(values[0], values[-1])))
    return _by_order(orders, rows)


def memory_table(findings: Analysis | Result) -> Table:
    orders, device = orders_of(findings), findings.device
    allocated, on_host = [each.temporary_bytes for each in orders], [each.host_bytes for each in orders]
    fit = list(map(device.fits, allocated))
    needed = (format_size(device.needed_bytes(each)) for each in allocated)
    rows = [
        ("Memory on each GPU", *needed, f"of {format_size(device.capacity_bytes)}"),
        _row("  Temporaries, allocated", allocated, format_size),
        _row("  Arguments", [device.argument_bytes] * len(orders), format_size),
        _row("  Results, not donated", [device.result_bytes] * len(orders), format_size),
        *([] if all(fit) else [("Fits the GPU", *("yes" if each else "no" for each in fit), "")]),
        _row("Temporaries alive at once", [each.live_bytes for each in orders], format_size),
        *([_row("Temporaries on the host", on_host, format_size)] if any(on_host) else []),
    ]
    if isinstance(findings, Result) and (floor := findings.lower_bound_bytes) is not None:
        gap = f"gap {allocated[-1] / floor - 1:.2%}" if floor else ""
        rows.append(_last("Lower bound on memory", orders, format_size(floor), gap))
    return _by_order(orders, rows)


def _row(label: str, values: Sequence[float], spelled: Callable[[Any], str]) -> tuple[str, ...]:
    texts = list(map(spelled, values))
    return label, *texts, format_change(values[0], values[-1]) if texts[0] != texts[-1] else ""


def _last(label: str, orders: Sequence[Figures], text: str, note: str) -> tuple[str, ...]:
    return label, *[""] * (len(orders) - 1), text, note


def _by_order(orders: Sequence[Figures], rows: list[tuple[str, ...]]) -> Table:
    return Table(("", "Before", "After", "Change"), "<>>>", rows) if len(orders) > 1 else Table((), "<>>", rows)


def robustness_table(robustness: Robustness) -> Table:
    spread = f"{robustness.least_gain:.1%} to {robustness.most_gain:.1%}"
    rows = [(f"If durations are off by {robustness.duration_error:.0%}", f"{robustness.median_gain:.1%}", spread)]
    for word, (kernel, collective), gain in (
        ("little", MILD, robustness.gain_with_mild_overlap),
        ("much", HARSH, robustness.gain_with_harsh_overlap),
    ):
        rows.append((f"If overlap costs {word}", f"{gain:.1%}", f"kernels {kernel:g}x, collectives {collective:g}x"))
    return Table(("How far to trust it", "Gain", ""), "<><", rows)


def rewrite_totals(result: Result) -> Table:
    rows = []
    for kind, count in Counter(each.kind for each in result.rewrites).items():
        own = [each for each in result.rewrites if each.kind == kind]
        cost_us = sum(each.cost_us for each in own)
        busy = f"{format_time(cost_us)} {_BUSY.get(kind, 'of more launches')}" if cost_us else ""
        rows.append((kind, f"{count:,}", format_size(sum(each.size_bytes for each in own)), busy))
    return Table(("Rewrite", "Count", "Size", "Takes in each step"), "<>><", rows)


def refusal_table(result: Result, most: int | None = None) -> Table:
    rows = [(e.instruction, e.kind, format_size(e.size_bytes), e.reason) for e in result.refusals[:most]]
    if others := result.refusals[len(rows) :]:
        rows.append((f"{len(others):,} more", "", format_size(sum(each.size_bytes for each in others)), ""))
    return Table(("Left alone", "Rewrite", "Size", "Because"), "<<><", rows)


def frontier_points(result: Result) -> list[tuple[FrontierPoint, bool]]:
    """With whether each is the result. One that other points beat is listed too, with no limit."""
    own = {each.name: getattr(result.output, each.name) for each in fields(Figures)}
    points = [(each, each == FrontierPoint(**own, memory_limit=each.memory_limit)) for each in result.frontier]
    if not any(is_result for _, is_result in points):
        points.append((FrontierPoint(**own, memory_limit=""), True))
    return sorted(points, key=lambda each: each[0].temporary_bytes)


def frontier_table(result: Result) -> Table:
    points = frontier_points(result)
    alike = Counter(format_size(each.temporary_bytes) for each, _ in points)
    rows = [
        (
            each.memory_limit,
            size if alike[size := format_size(each.temporary_bytes)] == 1 else f"{each.temporary_bytes:,} B",
            format_change(result.input.temporary_bytes, each.temporary_bytes),
            format_time(each.step_us),
            format_change(result.input.step_us, each.step_us),
            THIS_RESULT if is_result else "",
        )
        for each, is_result in points
    ]
    return Table(("--memory-limit", "Temporaries", "Change", "Step time", "Change", ""), "<>>>><", rows)
