"""Sizes in bytes, as people type and read them."""

from __future__ import annotations

import re
from decimal import Decimal

from autoreorder.errors import InputError

_SIZE = re.compile(r"\+?((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(?:([kmgt])(i?)b?|b|bytes?)?")
_PREFIXES = "kmgt"


def parse_size(text: str) -> int:
    """`40GB`, `37.5 GiB`, `4e10`. Units are powers of 1000, and with an `i` of 1024; letter case does not matter."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        comma = "; a comma could be a decimal point or part thousands, so leave it out" if "," in text else ""
        raise InputError(f"{text!r} is not a size such as 40GB, 37.5GiB or 4e10{comma}")
    factor = (1024 if match[3] else 1000) ** (_PREFIXES.index(match[2]) + 1) if match[2] else 1
    return int(Decimal(match[1].replace("_", "")) * factor)


def format_size(size: int) -> str:
    for power, prefix in reversed(list(enumerate("kMGT", 1))):
        if abs(size) >= 1000**power:
            return f"{size / 1000**power:.2f} {prefix}B"
    return f"{size} B"
