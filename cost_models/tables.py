"""Tables of collective timings, in CSV as spreadsheets save it. docs/cost-models.md lists the columns."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cost_models.errors import CostModelError
from cost_models.measurement import MAX_SIZE_BYTES, Hardware, Measurement, check_shape, check_time, op_named
from cost_models.numbers import GBIT_UNITS, MICROSECOND_UNITS, decimal_mark, parse_bytes, parse_number
from cost_models.ops import PERMUTE

MAX_TABLE_ROWS = 1_000_000
PREDICTED_COLUMN = "predicted_us"
_DELIMITERS = ",;\t|"
_HEADER_LINES = 200  # how far down the header may stand
_NUMERIC = ("nodes", "gpus_per_node", "ranks", "nic_gbit_per_gpu", "bytes", "time_us")
_COLUMNS = ("gpu", "nic", "op", "group_layout", *_NUMERIC)
_BY_LETTERS = {column.replace("_", ""): column for column in _COLUMNS} | {"sizebytes": "bytes"}
_PERMUTE_LAYOUTS = {"": "", "shift": "shift", "pairs": "pairs", "oneway": "one-way"}
_NOT_GIVEN = ("", "-", "n/a", "na", "#n/a", "none", "null")
_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")

_T = TypeVar("_T")


@dataclass(frozen=True)
class QueryTable:
    """Each row as it was written, its line, and what it says. `hardware` keeps the table's spellings."""

    source: str
    header: list[str]
    cells: list[list[str]]
    lines: list[int]
    rows: list[Measurement]
    has_nodes: bool  # if not, each row says one node


def is_table(text: str) -> bool:
    return _find_header(text) is not None


def parse_table(text: str, source: str, needed: Sequence[str] = ()) -> QueryTable:
    """`needed` are the columns that must be there, beside `op`, `bytes` and the group's size."""
    found = _find_header(text)
    if not found:
        raise CostModelError(f"{source}: no header row with the columns `op` and `bytes` was found")
    skipped, delimiter = found
    (header_line, header), *records = _records(text, source, skipped, delimiter)
    columns = _columns(header, needed, f"{source}:{header_line}")
    records = [(line, cells) for line, cells in records if cells != header]  # tables joined end to end
    while records and sum(map(bool, records[-1][1][1:])) < len(columns) / 4 and not _is_cut_short(records, columns):
        records.pop()  # a footnote or a log line
    if records and re.fullmatch(r"(?i)(?:grand )?total|sum|average|mean", records[-1][1][0]):
        records.pop()
    if not records:
        raise CostModelError(f"{source}: the table has no rows")
    numbers = (cells[columns[name]] for _, cells in records for name in _NUMERIC if columns.get(name, 1e9) < len(cells))
    mark = decimal_mark(numbers) or ("" if delimiter == ";" else ".")
    rows = []
    for line, cells in records:
        try:
            if len(cells) <= max(columns[name] for name in columns if name != "group_layout") or any(
                cells[len(header) :]
            ):
                raise ValueError(f"{len(cells)} cells under a header of {len(header)}")
            cells[:] = (cells + [""] * len(header))[: len(header)]
            rows.append(_Row({name: cells[at] for name, at in columns.items()}, mark).measurement())
        except ValueError as error:
            raise CostModelError(f"{source}:{line}: {error}") from None
    has_nodes = "nodes" in columns or "gpus_per_node" in columns
    return QueryTable(source, header, [cells for _, cells in records], [line for line, _ in records], rows, has_nodes)


def format_table(table: QueryTable, predicted_us: Sequence[float]) -> str:
    """The table with a last column `predicted_us`, in place of any that it had."""
    kept = [at for at, name in enumerate(table.header) if _letters(name) != _letters(PREDICTED_COLUMN)]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow([*(_as_text(table.header[at]) for at in kept), PREDICTED_COLUMN])
    for cells, us in zip(table.cells, predicted_us, strict=True):
        writer.writerow([*(_as_text(cells[at]) for at in kept), f"{us:.3f}"])
    return output.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(cell) else cell


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFKC", name).lower().replace("\u03bc", "u"))


def _find_header(text: str) -> tuple[int, str] | None:
    """The lines above the header, and its delimiter."""
    for number, line in enumerate(text.split("\n", _HEADER_LINES)[:_HEADER_LINES]):
        for delimiter in _DELIMITERS:
            names = {_BY_LETTERS.get(_letters(name)) for name in line[:10_000].split(delimiter)} - {None}
            if {"op", "bytes"} <= names or len(names) > 3:
                return number, delimiter
    return None


def _records(text: str, source: str, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    body = io.StringIO(text.split("\n", skipped)[-1])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        for count, cells in enumerate(reader):
            if count > MAX_TABLE_ROWS:
                raise CostModelError(f"{source}: more rows than the limit of {MAX_TABLE_ROWS:,}")
            stripped = [cell.strip() for cell in cells]
            if not count or (any(cell.strip("-:") for cell in stripped) and not stripped[0].startswith("# ")):
                yield skipped + reader.line_num, stripped
    except csv.Error as error:
        raise CostModelError(f"{source}:{skipped + reader.line_num}: not valid CSV: {error}") from None


def _is_cut_short(records: list[tuple[int, list[str]]], columns: dict[str, int]) -> bool:
    """Whether the last row begins as the one before it does, and so is no footnote."""
    last, before = records[-1][1], records[-2][1] if len(records) > 1 else [""]
    return bool(last[0]) and len(last) <= max(columns.values()) and before[0].startswith(last[0])


def _columns(header: list[str], needed: Sequence[str], place: str) -> dict[str, int]:
    columns: dict[str, int] = {}
    for at, spelling in enumerate(header):
        if (name := _BY_LETTERS.get(_letters(spelling))) and columns.setdefault(name, at) != at:
            raise CostModelError(f"{place}: there are two columns `{name}`")
    size = () if "ranks" in columns else ("gpus_per_node",) if "nodes" in columns else ("ranks",)
    if missing := [name for name in ("op", "bytes", *size, *needed) if name not in columns]:
        raise CostModelError(f"{place}: no column {' or '.join(f'`{name}`' for name in missing)} in the header")
    return columns


@dataclass(frozen=True)
class _Row:
    cells: dict[str, str]
    mark: str

    def measurement(self) -> Measurement:
        op = self._read("op", op_named)
        nodes, ranks = self._shape()
        rate = self._read("nic_gbit_per_gpu", self._rate) if self._has("nic_gbit_per_gpu") else 0.0
        hardware = Hardware(self.cells.get("gpu", ""), self.cells["nic"] if self._has("nic") else "", rate)
        time_us = self._read("time_us", self._time) if self._has("time_us") else None
        layout = self._read("group_layout", lambda cell: _layout(cell, op)) if self._has("group_layout") else ""
        return Measurement(op, nodes, ranks, self._read("bytes", self._size), time_us, layout, hardware)

    def _shape(self) -> tuple[int, int]:
        nodes, per_node, ranks = (self._read(name, self._count) if self._has(name) else 0 for name in _NUMERIC[:3])
        if not (nodes or per_node) and "nodes" in self.cells:
            raise ValueError("nodes: the cell is empty")
        ranks = ranks or (nodes or 1) * per_node
        nodes = nodes or (max(ranks // per_node, 1) if per_node else 1)
        if per_node and nodes * per_node != ranks:
            raise ValueError(f"nodes x gpus_per_node is {nodes * per_node}, but ranks is {ranks}")
        check_shape(nodes, ranks)
        return nodes, ranks

    def _has(self, column: str) -> bool:
        return self.cells.get(column, "").lower() not in _NOT_GIVEN

    def _read(self, column: str, parse: Callable[[str], _T]) -> _T:
        try:
            return parse(self.cells[column])
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None

    def _count(self, cell: str) -> int:
        count = parse_number(cell, self.mark)
        if not (count >= 1 and count.is_integer()):
            raise ValueError(f"{cell[:40]} is not a positive whole number")
        return int(count)

    def _size(self, cell: str) -> int:
        size = parse_bytes(cell, self.mark)
        if not 0 <= size <= MAX_SIZE_BYTES or not (size.is_integer() or cell[-1].isalpha()):
            raise ValueError(f"{cell[:40]} is not a whole number of bytes from 0 to the limit of 1 PiB")
        return round(size)

    def _time(self, cell: str) -> float:
        time_us = parse_number(cell, self.mark, MICROSECOND_UNITS)
        check_time(time_us)
        return time_us

    def _rate(self, cell: str) -> float:
        rate = parse_number(cell, self.mark, GBIT_UNITS)
        if not (rate == 0 or 1e-3 <= rate <= 1e6):
            raise ValueError(f"{cell[:40]} is not a rate from 0 to 1,000,000 Gbit/s")
        return rate


def _layout(cell: str, op: str) -> str:
    """For a permute, its pattern. For the rest, a label such as `2x4`, which only tells measurements apart."""
    letters = _letters(cell.replace("\u00d7", "x"))
    if letters.isdigit():
        raise ValueError(f"{cell[:40]} is no layout; if it belongs to the time before it, write a decimal point")
    if op == PERMUTE and letters not in _PERMUTE_LAYOUTS and not re.fullmatch(r"\d+x\d+", letters):
        raise ValueError(f"{cell[:40]!r} is not shift, pairs or one-way")
    return _PERMUTE_LAYOUTS.get(letters, letters)
