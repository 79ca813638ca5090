"""Sizes in bytes, as people type and read them."""

from __future__ import annotations

from autoreorder.errors import InputError
from autoreorder.job.sizes import format_size

__all__ = ["format_size", "parse_size"]


def parse_size(text: str) -> int:
    """`40GB`, `37.5 GiB`, `4e10`. Units are powers of 1000, and with an `i` of 1024; letter case does not matter."""
    from cost_models.numbers import parse_bytes

    comma = "; a comma could be a decimal point or part thousands, so leave it out" if "," in text else ""
    try:
        size = -1 if comma else int(parse_bytes(text, bare_prefix=1000))
    except (ValueError, OverflowError):
        size = -1
    if size < 0:
        raise InputError(f"{text!r} is not a size such as 40GB, 37.5GiB or 4e10{comma}")
    return size
