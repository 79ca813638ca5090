"""Options' values as people type them. Each function checks one, and also takes its own results."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from autoreorder.errors import InputError, as_input_error
from autoreorder.goal import MemoryLimit
from autoreorder.hlo.limits import MAX_TRIP_COUNT
from autoreorder.hlo.opcodes import COLLECTIVES
from autoreorder.rewrites.candidates import SPLIT_SUMS, WORDS
from autoreorder.sizes import parse_size

if TYPE_CHECKING:
    from autoreorder.durations.profile import Profile
    from cost_models import Cluster

_MOST_SLOWDOWN = 1000  # as in a cluster file


@as_input_error()
def parse_cluster(given: Any) -> Cluster:
    from cost_models import load_cluster

    return load_cluster(given)


def parse_profile(given: Any) -> Profile | None:
    from autoreorder.durations.profile import Profile, read_profile

    return given if given is None or isinstance(given, Profile) else read_profile(given)


def parse_memory_limit(limit: str | float | None) -> MemoryLimit:
    word = str(limit).strip().lower()
    if word in ("input", "device"):
        return "input" if word == "input" else "device"
    try:
        return None if word == "none" else parse_size(str(limit))
    except InputError as error:
        raise InputError(f"memory-limit must be input, device, none or a size: {error}") from None


def parse_share(given: str | float | None) -> float | None:
    if given is None:
        return None
    text = str(given).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not share >= 0:
        raise InputError(f"max-slowdown must be a share of at least 0, such as 1% or 0.01, not {given!r}")
    return share


def parse_seconds(given: float | None) -> float | None:
    if given is not None and not 0 < given < math.inf:
        raise InputError(f"time-limit must be a positive number of seconds, not {given!r}")
    return given


def parse_count(given: str | int | None) -> int | None:
    if given is not None and not (str(given).isdecimal() and int(given) >= 1):
        raise InputError(f"max-in-flight must be a whole number of at least 1, not {given!r}")
    return None if given is None else int(given)


def parse_amount(name: str, example: str, given: str | float | None) -> float | None:
    if given is None:
        return None
    with suppress(ValueError):
        if 1 <= (amount := float(str(given))) < math.inf:
            return amount
    raise InputError(f"{name} must be a number of at least 1, such as {example}, not {given!r}")


def parse_tokens(given: str | float | None) -> int | None:
    amount = parse_amount("tokens-per-step", "4194304", given)
    if amount is not None and not amount.is_integer():
        raise InputError(f"tokens-per-step must be a whole number, not {given!r}")
    return None if amount is None else int(amount)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [given]
    return list(given) if isinstance(given, Iterable) else [given] if given else []


def parse_words(name: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    """A flag may be repeated, or list its values with commas."""
    listed = _listed(given)
    if not all(isinstance(each, str) for each in listed):
        raise InputError(f"{name} must be a word or a list of words, not {given!r}")
    return tuple(sorted({word.strip() for each in listed for word in each.split(",")}))


def parse_overlap(given: str | Iterable[float] | None) -> tuple[float, float] | None:
    if given is None:
        return None
    words = given.strip().lower().replace("free", "1,1").split(",") if isinstance(given, str) else given
    with suppress(ValueError, TypeError):
        kernel, collective = map(float, words)
        if 1 <= kernel <= _MOST_SLOWDOWN and 1 <= collective <= _MOST_SLOWDOWN:
            return kernel, collective
    raise InputError(f"overlap must be free, or two factors from 1 to {_MOST_SLOWDOWN} such as 1.7,1.1, not {given!r}")


def parse_trip_counts(given: Any) -> tuple[tuple[str, int], ...]:
    """`LOOP=N`, a list of those, or a mapping."""
    counts = {}
    for each in _listed(given.items() if isinstance(given, Mapping) else given):
        is_pair = isinstance(each, tuple | list) and len(each) == 2
        name, count = map(str, each) if is_pair else str(each).rpartition("=")[::2]
        if not (name.strip() and re.fullmatch(r"\s*[0-9]{1,18}\s*", count) and int(count) <= MAX_TRIP_COUNT):
            raise InputError(f"trip-count must be LOOP=N, with N from 0 to {MAX_TRIP_COUNT:,}, not {each!r}")
        counts[name.strip()] = int(count)
    return tuple(sorted(counts.items()))


def parse_collectives(given: str | Iterable[str] | None) -> tuple[str, ...]:
    kinds = {word.lower().replace("_", "-") for word in parse_words("force-sync", given)}
    if unknown := sorted(kinds - COLLECTIVES):
        raise InputError(f"force-sync: {unknown[0]!r} is none of {', '.join(sorted(COLLECTIVES))}")
    return tuple(sorted(kinds))


def parse_rewrites(given: str | Iterable[str] | None) -> tuple[str, ...]:
    kinds = {word.lower().replace("_", "-") for word in parse_words("rewrite", given)}
    if unknown := sorted(kinds - {"none", "all", *WORDS}):
        raise InputError(f"rewrite: {unknown[0]!r} is none of none, all, {', '.join(WORDS)}")
    if "none" in kinds and len(kinds) > 1:
        raise InputError(f"rewrite: none contradicts {min(kinds - {'none'})}")
    return tuple(kind for kind in WORDS if kind in kinds or ("all" in kinds and kind != SPLIT_SUMS))


def parse_host_memory_limit(given: str | float | None) -> int | None:
    try:
        return None if str(given).strip().lower() == "none" else parse_size(str(given))
    except InputError as error:
        raise InputError(f"host-memory-limit must be none or a size: {error}") from None


def parse_reserve(given: str | float | None) -> int:
    try:
        return parse_size(str(given or 0))
    except InputError as error:
        raise InputError(f"reserve must be a size: {error}") from None


def parse_jax_version(given: str | None) -> str:
    found = re.fullmatch(r"(?:v?(\d+\.\d+)(\.\d+\S*)?)?", str(given or "").strip())
    if not found:
        raise InputError(f"jax-version must be a release such as 0.11.2, not {given!r}")
    return found[1] + (found[2] or ".0") if found[1] else ""
