"""Plain text: times, tables, and a user's names and paths."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple


class Table(NamedTuple):
    """For the terminal and the page alike. `sides` has `<` or `>` for each column."""

    header: Sequence[str]
    sides: str
    rows: Sequence[Sequence[str]]
    keys: int = 1  # how many columns name a row

    def without_empty_columns(self) -> Table:
        kept = [at for at in range(len(self.sides)) if any(row[at] for row in self.rows)]
        header, *rows = ([row[at] for at in kept] for row in (self.header, *self.rows))
        return Table(header, "".join(self.sides[at] for at in kept), rows, sum(at < self.keys for at in kept))


def printable(text: str) -> str:
    """Control characters are spelled out, so that none reaches a terminal. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def format_time(us: float) -> str:
    return f"{us / 1000:,.2f} ms" if us >= 1000 else f"{us:.1f} us"


def format_change(before: float, after: float) -> str:
    return f"{after / before - 1:+.1%}" if before and before != after else ""


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def aligned(table: Table) -> list[str]:
    rows = [list(map(one_line, row)) for row in (table.header, *table.rows) if row]
    widths = [max(map(_width, column)) for column in zip_longest(*rows, fillvalue="")]

    def padded(text: str, side: str, width: int) -> str:
        blanks = " " * (width - _width(text))
        return text + blanks if side == "<" else blanks + text

    return ["   ".join(map(padded, row, table.sides, widths)).rstrip() for row in rows]


def _width(text: str) -> int:
    """In a terminal's cells."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
