"""Tokens a second, MFU and the split of compute, for the tables that the terminal and the page share."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from autoreorder.report.explain.compute import Throughput
from autoreorder.report.results import Analysis, Result
from autoreorder.report.text import Table, format_time


def throughput_cells(rates: Throughput) -> dict[str, tuple[float, str]]:
    """By label, each value and its text: those that were asked for."""
    cells = {}
    if rates.tokens_per_second is not None:
        cells["Tokens a second"] = rates.tokens_per_second, f"{rates.tokens_per_second:,.0f}"
    if rates.mfu is not None:
        cells["MFU"] = rates.mfu, f"{rates.mfu:.1%}"
    return cells


def compute_table(findings: Analysis | Result) -> Table:
    """It has no rows for a module with no GEMM, convolution or attention."""
    compute = findings.compute
    parts = {
        "GEMMs": compute.gemm_us,
        "Attention": compute.attention_us,
        "Recomputation": compute.recomputation_us,
        "Other kernels": compute.other_us,
    }
    unknown = [] if compute.is_recomputation_known else [("Recomputation among these", "not known", "no scopes")]
    if unknown:
        parts["Other kernels"] += parts.pop("Recomputation")
    total_us = sum(parts.values()) or 1.0
    rows = [(label, format_time(us), f"{us / total_us:.0%}") for label, us in parts.items() if us] + unknown
    rows.append(("Hardware FLOPs, all GPUs", f"{compute.hardware_flops:.3g}", f"{findings.throughput.hfu:.1%} of peak"))
    return Table(("Compute", "Each step", "Share"), "<>>", rows if compute.hardware_flops else [])


def compute_keys(findings: Analysis | Result) -> dict[str, Any]:
    """For the JSON."""
    before = {"input_throughput": asdict(findings.input_throughput)} if isinstance(findings, Result) else {}
    return {"compute": asdict(findings.compute), "throughput": asdict(findings.throughput), **before}
