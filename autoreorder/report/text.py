"""Keeps a user's names and paths plain text."""

from __future__ import annotations


def printable(text: str) -> str:
    """Control characters are spelled out, so that none reaches a terminal. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
