"""Waits and buffers in words, the same for the terminal and the page."""

from __future__ import annotations

from autoreorder.figures import Figures
from autoreorder.report.explain.layers import joined
from autoreorder.report.explain.peak import Peak
from autoreorder.report.explain.waits import Wait
from autoreorder.report.text import counted, format_time
from autoreorder.sizes import format_size

NO_SOURCES = (
    "This module has no source lines. To get them, dump the step from the JAX program itself, with "
    "XLA_FLAGS=--xla_dump_to=DIR and without --xla_dump_disable_metadata."
)


def step_in_parts(figures: Figures) -> str:
    parts = (figures.kernels_us, "of kernels"), (figures.overlap_us, "lost to overlap"), (figures.exposed_us, "waiting")
    listed = " + ".join(f"{format_time(us)} {name}" for us, name in parts if us)
    return f"{format_time(figures.step_us)} = {listed}" if listed else format_time(figures.step_us)


def transfer_of(wait: Wait) -> str:
    if wait.size_bytes is None:
        return f"{wait.kind} on a stream of its own ({wait.limiting_link})"
    axis = "" if wait.mesh_axis in ("", wait.group, wait.limiting_link) else f" along {wait.mesh_axis}"
    return f"{wait.kind} of {format_size(wait.size_bytes)}{axis}, {route(wait.group, wait.limiting_link)}"


def route(group: str, limiting_link: str) -> str:
    return f"limited by {limiting_link}" if group in ("", "host") else f"{group}, limited by {limiting_link}"


def origin_of(wait: Wait) -> str:
    """Its place in the user's model. Empty if the dump does not say."""
    layer, function = joined(wait.layers), f" in {wait.function}" if wait.function else ""
    line = f"{reader_note(wait) or 'from'} {short_source(wait.source)}{function}" if wait.source else ""
    return ", ".join(filter(None, (wait.model_pass, "" if layer in wait.function else layer, line)))


def reader_note(wait: Wait) -> str:
    return "needed at" if wait.source_is_of_reader else ""


def short_source(source: str) -> str:
    """An installed package's path begins with its name."""
    return source.rpartition("-packages/")[2]


def peak_heading(peak: Peak) -> str:
    size = format_size(sum(each.size_bytes for each in peak.buffers))
    place = f"{peak.instruction} in the {without_trips(peak.loop)}" if peak.loop else peak.instruction
    return f"{counted(len(peak.buffers), 'buffer')} of {size} at the peak, during {place}"


def without_trips(loop: str) -> str:
    return loop.partition(",")[0]
