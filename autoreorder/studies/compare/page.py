"""The page that `compare --report` writes."""

from __future__ import annotations

from autoreorder.report import markup
from autoreorder.report.explorer import Explorer
from autoreorder.report.page import KIND
from autoreorder.report.text import Table
from autoreorder.studies.compare import output
from autoreorder.studies.compare.comparison import Comparison


def comparison_page(comparison: Comparison, top: int) -> str:
    name, explorer = comparison.runs[0].module, Explorer()
    for number, run in enumerate(comparison.runs, 1):
        which, simulated = f", run {number}" if len(comparison.runs) > 1 else "", run.prediction.explanations[0]
        explorer.add_measured(f"Measured{which}", run.timeline, simulated)
        explorer.add_simulated(f"Simulated{which}", simulated, run.prediction)
    blocks = [output.run_blocks(run, comparison.cluster.name, top) for run in comparison.runs]
    titles = list(map(output.run_title, comparison.runs))
    return markup.document(
        KIND,
        f"{name} · autoreorder",
        markup.header(name, f"Measured against predicted, for {comparison.cluster.name}"),
        markup.notices("Warnings", comparison.warnings),
        *map(_block, output.gain_blocks(comparison.gain)),
        *(markup.section(title, *map(_block, each[:2])) for title, each in zip(titles, blocks, strict=True)),
        markup.asset("timeline.html"),
        *(
            markup.section(f"Where the model is wrong: {run.trace}", *map(_block, each[2:]))
            for run, each in zip(comparison.runs, blocks, strict=True)
        ),
        markup.section("Fitted cluster", *map(_block, output.fit_blocks(comparison.fits))),
        explorer.scripts(),
    )


def _block(block: output.Block) -> str:
    return markup.box("fitted", markup.table(block)) if isinstance(block, Table) else markup.tag("p", block)
