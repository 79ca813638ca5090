"""A result in brief: the tables and sentences that the terminal and the page share."""

from __future__ import annotations

from autoreorder.explain.causes import Cause
from autoreorder.explain.peak import Peak
from autoreorder.explain.robustness import HARSH, MILD, Robustness
from autoreorder.explain.waits import Wait, time_by_cause
from autoreorder.findings import AnalysisData, Figures, Findings, ResultData
from autoreorder.lowering.device_memory import DeviceMemory
from autoreorder.report.text import Table, counted, format_change, format_time
from autoreorder.sizes import format_size

_NEGLIGIBLE_GAP = 0.0005
_NOTABLE_SHARE = 0.005  # of the step
_NO_ORDER_HELPS = "No order can make this step faster: the input is at the lower bound."
_REMEDIES = {
    Cause.MEMORY: "The memory limit accounts for {}: see `optimize --frontier`.",
    Cause.GROUP: "Scheduling groups account for {}: see `optimize --ignore-groups`.",
    Cause.EDGE: "Control edges and hazards account for {}: no order may break them.",
    Cause.SYNCHRONOUS: "Collectives that must stay synchronous account for {}.",
}


def heading(findings: Findings) -> str:
    return f"{findings.source.name}: {setting(findings)}"


def setting(findings: Findings) -> str:
    coverage, devices = findings.coverage, findings.devices
    source = "durations from the cost model"
    if coverage:
        share = f"{coverage.profiled_time_share:.0%} of the time"
        source = f"profile coverage {coverage.profiled:,} of {coverage.priced:,} instructions, {share}"
    machine = ""
    if overlap := findings.options.overlap:
        machine = " with free overlap" if overlap == (1, 1) else f" with overlap at {overlap[0]:g}x and {overlap[1]:g}x"
    return f"{counted(devices, 'GPU')} of {findings.options.cluster.name}, simulated{machine}; {source}"


def result_table(result: ResultData) -> Table:
    before, after = _cells(result.input), _cells(result.output)
    rows: list[tuple[str, ...]] = [
        (label, before[label][1], text, format_change(before[label][0], v)) for label, (v, text) in after.items()
    ]
    rows += _memory_rows(result.device, result.input, result.output)
    rows.append(("Lower bound", "", format_time(result.lower_bound_us), f"gap {result.gap:.2%}"))
    if (floor := result.lower_bound_bytes) is not None:
        gap = f"gap {result.output.temporary_bytes / floor - 1:.2%}" if floor else ""
        rows.append(("Lower bound on memory", "", format_size(floor), gap))
    return Table(("", "Before", "After", "Change"), "<>>>", rows)


def analysis_table(analysis: AnalysisData) -> Table:
    rows: list[tuple[str, ...]] = [(label, text, "") for label, (_, text) in _cells(analysis).items()]
    rows += _memory_rows(analysis.device, analysis)
    rows.append(("Lower bound", format_time(analysis.lower_bound_us), f"gap {analysis.gap:.2%}"))
    return Table((), "<>>", rows)


def _cells(figures: Figures) -> dict[str, tuple[float, str]]:
    return {
        "Step time": (figures.step_us, format_time(figures.step_us)),
        "Exposed communication": (figures.exposed_us, format_time(figures.exposed_us)),
        "Peak temporary memory": (figures.temporary_bytes, format_size(figures.temporary_bytes)),
    }


def _memory_rows(device: DeviceMemory, *orders: Figures) -> list[tuple[str, ...]]:
    """With a column for each order. They add up to what a GPU must hold."""
    rows = [("Host temporaries", *(format_size(each.host_bytes) for each in orders), "")]
    needed = (format_size(device.needed_bytes(each.temporary_bytes)) for each in orders)
    return [
        *(rows if any(each.host_bytes for each in orders) else ()),
        ("Arguments", *[format_size(device.argument_bytes)] * len(orders), ""),
        ("Results, not donated", *[format_size(device.result_bytes)] * len(orders), ""),
        ("On each GPU", *needed, f"of {format_size(device.capacity_bytes)}"),
    ]


def result_verdict(result: ResultData) -> str:
    if result.interrupted:
        return "The search was stopped early; this is the best order so far."
    if (floor := result.lower_bound_bytes) is not None:
        least = format_size(floor) if floor < result.output.temporary_bytes else "this one"
        return f"No order, however slow, needs less memory than {least}."
    unlimited_us = result.unlimited_bound_us
    if unlimited_us >= (1 - _NOTABLE_SHARE) * result.lower_bound_us:
        return _time_verdict(result)
    most = 1 - unlimited_us / result.output.step_us
    return f"{_time_verdict(result)} More memory could gain up to {most:.1%}: try --memory-limit none."


def _time_verdict(result: ResultData) -> str:
    within = "" if result.memory_limit_bytes is None else " within the memory limit"
    if result.gap > _NEGLIGIBLE_GAP:
        most = 1 - result.lower_bound_us / result.output.step_us
        return f"No order{within} is more than {most:.2%} faster than this one."
    if result.output.step_us == result.input.step_us:
        return _NO_ORDER_HELPS.replace("No order", f"No order{within}")
    return f"This order is optimal{within}" + (f", to {_NEGLIGIBLE_GAP:.2%}." if result.gap else ".")


def analysis_verdict(analysis: AnalysisData) -> list[str]:
    gain_us, notable_us = analysis.step_us - analysis.lower_bound_us, _NOTABLE_SHARE * analysis.step_us
    can_gain, by_cause = analysis.gap > _NEGLIGIBLE_GAP, time_by_cause(analysis.waits)
    found = [_NO_ORDER_HELPS]
    if can_gain:
        found = [f"Reordering can gain at most {gain_us / analysis.step_us:.1%} ({format_time(gain_us)})."]
    inherent_us = by_cause.get(Cause.SATURATED, 0.0) + by_cause.get(Cause.DEPENDENT, 0.0)
    if (stuck_us := min(analysis.exposed_us - gain_us, inherent_us)) > notable_us:
        found.append(
            f"Only another sharding, pipelining or a faster link can remove {format_time(stuck_us)} of waiting."
        )
    notable = [cause for cause in _REMEDIES if by_cause.get(cause, 0.0) > notable_us]
    return found + [_REMEDIES[cause].format(format_time(by_cause[cause])) for cause in notable]


def robustness_table(robustness: Robustness) -> Table:
    spread = f"{robustness.least_gain:.1%} to {robustness.most_gain:.1%}"
    rows = [(f"If durations are off by {robustness.duration_error:.0%}", f"{robustness.median_gain:.1%}", spread)]
    for word, (kernel, collective), gain in (
        ("little", MILD, robustness.gain_with_mild_overlap),
        ("much", HARSH, robustness.gain_with_harsh_overlap),
    ):
        rows.append((f"If overlap costs {word}", f"{gain:.1%}", f"kernels {kernel:g}x, collectives {collective:g}x"))
    return Table(("How far to trust it", "Gain", ""), "<><", rows)


def frontier_table(result: ResultData) -> Table:
    rows = [
        (
            each.memory_limit,
            format_size(each.temporary_bytes),
            format_change(result.input.temporary_bytes, each.temporary_bytes),
            format_time(each.step_us),
            format_change(result.input.step_us, each.step_us),
        )
        for each in result.frontier
    ]
    return Table(("--memory-limit", "Peak", "Change", "Step time", "Change"), "<>>>>", rows)


def cause_table(waits: list[Wait]) -> Table:
    by_cause = time_by_cause(waits)
    total = sum(by_cause.values())
    rows = [(cause, format_time(us), f"{us / total:.0%}") for cause, us in by_cause.items()]
    return Table(("Reason for waiting", "Each step", "Share"), "<>>", rows)


def transfer_of(wait: Wait) -> str:
    size = "" if wait.size_bytes is None else f" of {format_size(wait.size_bytes)}"
    return ", ".join(filter(None, (wait.kind + size, wait.group, f"limited by {wait.limiting_link}")))


def peak_heading(peak: Peak) -> str:
    return f"{counted(len(peak.buffers), 'buffer')} alive at the peak, during {peak.instruction} in {peak.computation}"


def peak_table(peak: Peak, most: int) -> Table:
    rows = [
        (format_size(each.size_bytes), each.name, each.shape, each.last_user, each.source)
        for each in peak.buffers[:most]
    ]
    if others := peak.buffers[most:]:
        rows.append((format_size(sum(each.size_bytes for each in others)), f"{len(others):,} more", "", "", ""))
    return Table(("Size", "Made by", "Shape", "Last used by", "Source"), "><<<<", rows)
