"""The page that `compare --report` writes."""

from __future__ import annotations

from autoreorder.compare import output
from autoreorder.compare.comparison import Comparison
from autoreorder.report import markup
from autoreorder.report.text import Table


def comparison_page(comparison: Comparison, top: int) -> str:
    name = comparison.runs[0].module
    runs = [
        markup.section(output.run_title(run), *map(_block, output.run_blocks(run, comparison.cluster.name, top)))
        for run in comparison.runs
    ]
    warnings = [markup.tag("p", warning) for warning in comparison.warnings]
    return markup.document(
        "autoreorder report",
        f"{name} · autoreorder",
        markup.header(name, f"Measured against predicted, for {comparison.cluster.name}"),
        *map(_block, output.gain_blocks(comparison.gain)),
        *runs,
        markup.section("Fitted cluster", *map(_block, output.fit_blocks(comparison.fits))),
        markup.section("Warnings", *warnings) if warnings else "",
    )


def _block(block: output.Block) -> str:
    return markup.table(block) if isinstance(block, Table) else markup.tag("p", block)
