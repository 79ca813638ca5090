"""The page that `compare --report` writes."""

from __future__ import annotations

from autoreorder.report import markup
from autoreorder.report.explorer import Explorer
from autoreorder.report.page import KIND
from autoreorder.report.text import format_time
from autoreorder.studies.compare import output
from autoreorder.studies.compare.comparison import Comparison

_ALONE = (
    "These are times alone: means over all steps, without what overlap and waiting for other GPUs added. A bar of the "
    "timeline is one run as it happened, so it can differ."
)


def comparison_page(comparison: Comparison, top: int) -> str:
    name, explorer = comparison.runs[0].module, Explorer()
    for number, run in enumerate(comparison.runs, 1):
        which, simulated = f", run {number}" if len(comparison.runs) > 1 else "", run.prediction.explanations[0]
        notes = {
            each.name: f"{format_time(each.measured_us)} alone, over all steps; model {format_time(each.modelled_us)}"
            for each in run.misses
        }
        drawn = _drawn(run.timeline.time / 1000, run.measured_step_us, len(run.steps_us))
        explorer.add_measured(f"Measured{which}", drawn, run.timeline, simulated, notes)
        explorer.add_simulated(f"Simulated{which}", simulated, run.prediction)
    blocks = [output.run_blocks(run, comparison.cluster.name, top) for run in comparison.runs]
    titles = list(map(output.run_title, comparison.runs))
    return markup.document(
        KIND,
        f"{name} · autoreorder",
        markup.header(name, f"Measured against predicted, for {comparison.cluster.name}"),
        markup.notices("Warnings", comparison.warnings),
        *map(markup.block, output.gain_blocks(comparison.gain)),
        *(markup.section(title, *map(markup.block, each[:2])) for title, each in zip(titles, blocks, strict=True)),
        markup.asset("timeline.html"),
        *(
            markup.section(
                f"Where the model is wrong: {run.trace}",
                markup.tag("p", _ALONE, "muted"),
                markup.block(each[2]),
                markup.box("misses", *map(markup.block, each[3:])),
            )
            for run, each in zip(comparison.runs, blocks, strict=True)
        ),
        markup.section("Fitted cluster", *map(markup.block, output.fit_blocks(comparison.fits))),
        explorer.scripts(),
    )


def _drawn(drawn_us: float, median_us: float, steps: int) -> str:
    drawn, median = format_time(drawn_us), format_time(median_us)
    if drawn == median:
        return f"{drawn}: the median step, on its slowest GPU"
    return f"{drawn}: of {steps} steps, the one just below their median of {median}, on its slowest GPU"
