"""The timelines of a page and the lists that lead into them, as the data that its scripts draw.

A track is one step, simulated or measured. Its sequences are computations, with the entry last. Rows are arrays, and
texts are numbers in `strings`, which keeps the page small. Times are nanoseconds.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from autoreorder.durations.traces.timeline import MeasuredTimeline
from autoreorder.figures import Figures
from autoreorder.report import markup, wording
from autoreorder.report.explain.explanation import Explanation
from autoreorder.report.explain.layers import joined
from autoreorder.report.text import one_line
from autoreorder.report.timeline import Label, Picture, labels, timeline
from autoreorder.rewrites.records import Rewrite

_LONGEST_OP_NAME = 160  # JAX's names for operations reach thousands of characters, and their ends say most
_SCRIPTS = ("format.js", "model.js", "canvas.js", "view.js", "search.js", "lists.js", "controls.js")


class Explorer:
    def __init__(self) -> None:
        self._strings: dict[str, int] = {}
        self._labels: dict[Label, int] = {}
        self._tracks: list[dict[str, Any]] = []
        self._named: dict[tuple[int, int], dict[int, Label]] = {}  # by module and problem; orders share them

    def add_simulated(
        self,
        title: str,
        explanation: Explanation,
        figures: Figures,
        limit_bytes: int | None = None,
        rewrites: Sequence[Rewrite] = (),
    ) -> None:
        lowered, peak = explanation.lowered, explanation.peak
        drawn = [timeline(explanation, index) for index in range(len(lowered.step))]
        waits = [
            (each.problem, each.node, round(each.cost_us * 1000), each.runs, self._shares(each.shares_us),
             self._layers(each.layers),
             *self._texts(each.reason, each.detail, each.source, each.function, wording.reader_note(each)))
            for each in explanation.waits
        ]  # fmt: skip
        buffers = [
            (each.problem, drawn[each.problem].clock[each.first], drawn[each.problem].clock[each.last + 1],
             each.size_bytes, self._layers(each.layers),
             *self._texts(each.name, each.shape, each.last_user, each.source, each.mesh_axis, each.model_pass,
                          joined(each.layers)))
            for each in peak.buffers
        ]  # fmt: skip
        self._tracks.append(
            {
                "title": title,
                "summary": wording.step_in_parts(figures),
                "notes": {},
                "sequences": [self._sequence(explanation, index, each) for index, each in enumerate(drawn)],
                "waits": waits,
                "buffers": buffers,
                "rewrites": [self._rewrite(each) for each in rewrites],
                "memory": {
                    "allocated": figures.temporary_bytes,
                    "limit": limit_bytes,
                    "live": explanation.schedule.peak,
                    "peak": (peak.problem, drawn[peak.problem].clock[peak.position]),
                    "heading": one_line(wording.peak_heading(peak)),
                },
            }
        )

    def add_measured(
        self, title: str, summary: str, measured: MeasuredTimeline, like: Explanation, notes: Mapping[str, str]
    ) -> None:
        """`like` simulates the same module, and is added next. `notes` describe instructions, by their names."""
        problems = range(len(like.lowered.step))
        known = {label.name: label for index in problems for label in self._labels_of(like, index).values()}
        bars = [
            (self._label(known.get(each.name) or Label(each.name, "")), *self._texts(each.lane), each.begin,
             each.end - each.begin)
            for each in measured.bars
        ]  # fmt: skip
        sequence = {"title": "", "time": measured.time, "bars": bars, "pauses": [], "loops": [], "memory": []}
        own = {"isMeasured": True, "notes": notes}
        lists: dict[str, Any] = {"waits": [], "buffers": [], "rewrites": [], "memory": None}
        self._tracks.append({"title": title, "summary": summary, "sequences": [sequence], **own, **lists})

    def scripts(self) -> str:
        """They go at the end of a page that holds `timeline.html`, and may hold lists from `markup.listing`."""
        described = [self._texts(*label._replace(op_name=_shortened(label.op_name))) for label in self._labels]
        data = {"tracks": self._tracks, "labels": described, "strings": list(map(one_line, self._strings))}
        return markup.data_block(data) + markup.script(*_SCRIPTS)

    def _sequence(self, explanation: Explanation, index: int, drawn: Picture) -> dict[str, Any]:
        named, place = self._labels_of(explanation, index), {bar.node: at for at, bar in enumerate(drawn.bars)}
        return {
            "title": explanation.terms.passes.titles.get(explanation.lowered.step[index].name, ""),
            "time": drawn.time,
            "bars": [
                (self._label(named[node]), *self._texts(lane), begin, end - begin)
                for node, lane, begin, end in drawn.bars
            ],
            "pauses": [(place[node], begin, end - begin) for node, begin, end in drawn.pauses],
            "loops": [(place[each.node], each.trips, each.callees, each.held) for each in drawn.loops],
            "memory": drawn.memory,
            "waited": {each.node: place[each.node] for each in explanation.waits if each.problem == index},
        }

    def _rewrite(self, rewrite: Rewrite) -> tuple[Any, ...]:
        texts = self._texts(rewrite.kind, rewrite.instruction, rewrite.summary, rewrite.source)
        return rewrite.size_bytes, round(rewrite.cost_us * 1000), rewrite.added, *texts

    def _labels_of(self, explanation: Explanation, index: int) -> dict[int, Label]:
        key = id(explanation.lowered), index
        if key not in self._named:
            self._named[key] = labels(explanation, index)
        return self._named[key]

    def _shares(self, shares_us: dict[Any, float]) -> dict[str, int]:
        return {cause: round(us * 1000) for cause, us in shares_us.items()}

    def _layers(self, shares: dict[str, float]) -> list[tuple[int, float]]:
        return list(zip(self._texts(*shares), (round(share, 6) for share in shares.values()), strict=True))

    def _label(self, label: Label) -> int:
        return self._labels.setdefault(label, len(self._labels))

    def _texts(self, *texts: str) -> Iterable[int]:
        return [self._strings.setdefault(text, len(self._strings)) for text in texts]


def _shortened(op_name: str) -> str:
    return op_name if len(op_name) <= _LONGEST_OP_NAME else "…" + op_name[-_LONGEST_OP_NAME:]
