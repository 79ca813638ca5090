"""Numbers and sizes as people and spreadsheets write them in a table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

_GROUPING = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_LEADING_NUMBER = re.compile(r"[+-]?[\d.,]*")
_WITH_UNIT = re.compile(r"(.*?[\d.])\s*([^\W\d_][^\d]*)?")
MICROSECOND_UNITS = {"": 1, "ns": 1e-3, "us": 1, "\u00b5s": 1, "\u03bcs": 1, "ms": 1e3, "s": 1e6}
GBIT_UNITS = dict.fromkeys(("", "g", "gbit", "gbit/s", "gbps"), 1)


def decimal_mark(cells: Iterable[str]) -> str:
    """`.` or `,` if the cells show which one is the decimal mark and agree on it, else the empty string."""
    marks = {_shown_mark(cell) for cell in cells if "." in cell or "," in cell} - {""}
    return marks.pop() if len(marks) == 1 else ""


def parse_bytes(text: str, mark: str = ".", bare_prefix: int = 1024) -> float:
    """`40GB`, `37.5 GiB`, `4e10`. A bare K, M, G or T is by default binary, as in nccl-tests. Raises ValueError."""
    bases = {"b": 1000, "ib": 1024, "i": 1024, "": bare_prefix}
    units = {prefix + end: base**power for power, prefix in enumerate("kmgt", 1) for end, base in bases.items()}
    return parse_number(text, mark, units | dict.fromkeys(("", "b", "byte", "bytes"), 1))


def parse_number(cell: str, mark: str, units: Mapping[str, float] | None = None) -> float:
    """`mark` settles a number such as 1.234, which reads two ways. Raises ValueError."""
    text = _GROUPING.sub("", cell.strip().lstrip("'").replace("\u2212", "-"))
    if text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        return float(text)
    match = _WITH_UNIT.fullmatch(text) if len(text) < 100 else None
    unit = (match[2] or "").lower() if match else ""
    if not match or unit not in (units or {"": 1}):
        raise ValueError(f"{cell[:40]!r} is not a number" + (" with a unit that is known" if unit and units else ""))
    digits = match[1]
    if _EITHER_WAY.fullmatch(digits) and not mark:
        whole, part = digits[:-4], digits[-3:]
        raise ValueError(f"{digits} may mean {whole}{part} or {whole}.{part}0; write one of these")
    mark = _shown_mark(digits) or mark or "."
    group = "," if mark == "." else "."
    if group in digits and not re.fullmatch(
        rf"[+-]?\d{{1,3}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}(?:[{mark}]\d*)?", digits
    ):
        raise ValueError(f"{cell[:40]!r} is not a number")
    try:
        return float(Decimal(digits.replace(group, "").replace(mark, ".")) * Decimal(str(units[unit] if units else 1)))
    except ArithmeticError:
        raise ValueError(f"{cell[:40]!r} is not a number") from None


def _shown_mark(cell: str) -> str:
    text = _GROUPING.sub("", cell.strip().lstrip("'"))
    leading = _LEADING_NUMBER.match(text)
    digits = leading[0] if leading else ""
    marks = [character for character in digits if character in ".,"]
    has_exponent = text[len(digits) :].lower().startswith("e")
    if not marks or (_EITHER_WAY.fullmatch(digits) and not has_exponent):
        return ""
    if len(marks) > 1 and len(set(marks)) == 1:  # repeated, so it groups digits
        return "," if marks[0] == "." else "."
    return marks[-1]
