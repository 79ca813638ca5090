"""The entries of a PGLE profile: XLA's ProfiledInstructionsProto, as text or binary. Like XLA:GPU, only `costs`.

Text is read with regular expressions: protobuf's own parser takes twenty times as long, 0.1 s for 5,000 entries.
"""

from __future__ import annotations

import re

from autoreorder.errors import InputError
from autoreorder.hlo.syntax import unquote

MAX_DURATION_US = 1e10  # 2.8 hours for one instruction

_SCHEMA = {"Profile": "repeated Cost costs = 1", "Cost": "string name = 1; double cost_us = 2"}
_GAP = r"(?:[\s,;]++|#[^\n]*+)*+"
_STRING = r""""(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'"""
_USUAL_ENTRY = r'costs\s*+\{\s*+name: "([^"\\\n]++)"\s++cost_us: ([\d.e+-]++)\s*+\}'
_ANY_ENTRY = rf"""(costs|latencies)\s*+:?\s*+[{{<]((?:[^{{}}<>"'#]++|{_STRING}|#[^\n]*+)*+)[}}>]"""
_ENTRY = re.compile(rf"{_GAP}(?:{_USUAL_ENTRY}|{_ANY_ENTRY})", re.IGNORECASE)
_FIELD = re.compile(rf"{_GAP}(\w++)\s*+:\s*+({_STRING}|[^\s;#]++)")
_BLANK = re.compile(_GAP)
_LOOKS_LIKE_ENTRY = re.compile(
    r"^[ \t]*+(?:(?:costs|latencies)[ \t]*+(?:[:{<]|$)|name:)|^[^#\n]*\bcost_us", re.M | re.I
)


def text_entries(text: str, source: str) -> list[tuple[str, float]]:
    """Names and microseconds in the file's order. Log lines before the first entry and after the last are dropped."""
    first = _LOOKS_LIKE_ENTRY.search(text)
    if not first:
        raise InputError(f'{source}: not a profile: it has no entry such as costs {{ name: "fusion.3" cost_us: 41.5 }}')
    entries, at = [], first.start()
    while match := _ENTRY.match(text, at):
        at = match.end()
        try:
            if match[1]:
                entries.append(_entry(match[1], match[2]))
            elif match[3].lower() == "costs":
                entries.append(_unusual_entry(match[4]))
        except ValueError as error:
            raise InputError(f"{_place(source, text, match.start())}: {error}") from None
    if _LOOKS_LIKE_ENTRY.search(text[at:]) or "costs".startswith(text[at:].strip() or "no entry was cut short"):
        found = text[_word_at(text, at) :].partition("\n")[0][:80]
        raise InputError(f"{_place(source, text, at)}: a malformed or truncated entry: {found}")
    entries = [entry for entry in entries if entry[0]]  # nsys-jax leaves the name of some kernels empty
    if not entries:
        raise InputError(f"{source}: the profile has no `costs` entries, and XLA:GPU ignores `latencies`")
    return entries


def binary_entries(data: bytes, source: str) -> list[tuple[str, float]]:
    """Nothing if the data is another kind of proto."""
    from autoreorder.protobuf import DecodeError, message_classes

    try:
        costs = message_classes(_SCHEMA)["Profile"].FromString(data).costs
    except DecodeError:
        return []
    if not any(cost.HasField("cost_us") for cost in costs):
        return []
    entries = []
    for number, cost in enumerate(costs, 1):
        try:
            entries.append(_entry(cost.name, repr(cost.cost_us)))
        except ValueError as error:
            raise InputError(f"{source}: entry {number}: {error}") from None
    return [entry for entry in entries if entry[0]]


def _unusual_entry(body: str) -> tuple[str, float]:
    fields, at = {}, 0
    while match := _FIELD.match(body, at):
        key, at = match[1].lower(), match.end()
        if key not in ("name", "cost_us") or key in fields:
            raise ValueError(f"an entry has one `name` and one `cost_us`, but here is `{match[1][:40]}`")
        fields[key] = match[2]
    if not _BLANK.fullmatch(body, at):
        raise ValueError(f"a malformed entry at: {body[at:].strip()[:80]}")
    if "name" not in fields:
        raise ValueError("an entry has no name")
    name = fields["name"]
    name = unquote(f'"{name[1:-1]}"') if name.startswith(('"', "'")) else name.rstrip(",")
    return _entry(name.strip(), fields.get("cost_us", "0").rstrip(","))  # protobuf leaves a zero out


def _entry(name: str, cost: str) -> tuple[str, float]:
    try:
        us = float(cost[:-1] if cost.endswith("f") and cost[-2:-1].isdigit() else cost)
    except ValueError:
        raise ValueError(f"{name}: cost_us must be a number such as 41.5, not {cost[:40]}") from None
    if not 0 <= us <= MAX_DURATION_US:
        cause = "negative" if us < 0 else "NaN" if us != us else f"above the limit of {MAX_DURATION_US:g} us"
        raise ValueError(f"{name}: the duration {cost[:40]} is {cause}")
    return name, us


def _word_at(text: str, offset: int) -> int:
    blank = _BLANK.match(text, offset)
    return blank.end() if blank else offset


def _place(source: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, _word_at(text, offset)) + 1
    return f"{source}:{line}"
