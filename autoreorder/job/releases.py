"""Releases of JAX, by their version strings. The job and our process both go by them."""

from __future__ import annotations

import re


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def is_before_0_12(jax_version: str) -> bool:
    """That release changed how XLA spells, runs and allocates slice copies. No version stands for the newest."""
    return bool(jax_version) and release_of(jax_version) < (0, 12)
