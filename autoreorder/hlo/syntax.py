"""The grammar of attribute lists, which instructions and the module's header share."""

from __future__ import annotations

import re

from autoreorder.hlo.limits import MAX_BRACKET_DEPTH

STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
BLANKS = r"\s*+(?:(?://[^\n]*+|/\*(?s:.*?)\*/)\s*+)*+"  # comments included
NAME = r"[\w.\-]++"
_USUAL_DEPTH = 6  # of the brackets that XLA prints
_PLAIN = r'[^"(){}\[\]]'


def _bracketed(depth: int) -> str:
    inner = f"|{_bracketed(depth - 1)}" if depth > 1 else ""
    return rf"[({{\[]{_PLAIN}*+(?:(?:{STRING}{inner}){_PLAIN}*+)*+[)}}\]]"


BRACKETED = _bracketed(MAX_BRACKET_DEPTH)
# Two values hold a blank outside brackets: a custom call's literal, which follows its shape, and a mesh replica group.
_LITERAL = r"(?<=literal=)\w++\[[^\]]*+\](?:\{[^{}]*+\})?+ ++(?!,)"
_MESH = r"mesh\[[^\[\]]*+\](?:,\s*+device_ids=\((?:[^()]|\([^()]*+\))*+\))?+\s*+\{[^{}]*+\}"
VALUE = rf'(?:{_MESH}|(?:{_LITERAL})?+(?:[^\s,"(){{}}\[\]/]++|{STRING}|{BRACKETED})++)'
ATTRIBUTE_LIST = rf"(?:{BLANKS},{BLANKS}{NAME}\s*+=\s*+{VALUE})*+"
METADATA = r', metadata=\{(?=\w++=")(?:\w++=(?:"[^"]*+(?<!\\)"|\d++) ?+)++\}(?![^,\n])'  # as XLA prints it

_ATTRIBUTE = re.compile(rf"{BLANKS},?{BLANKS}({NAME})\s*+=\s*+({VALUE})")
_ESCAPE = re.compile(r"((?:\\[0-7]{1,3})++)|\\(.)", re.DOTALL)


class Nested:
    """A pattern with `BRACKETED` in it. Each takes 4 ms to compile at the full depth, which few files need.

    A shallow match counts only if `ending` follows, since it may have stopped at a deeper bracket.
    """

    def __init__(self, pattern: str, ending: str = "") -> None:
        self.pattern = pattern
        self._shallow = re.compile(pattern.replace(BRACKETED, _bracketed(_USUAL_DEPTH)) + f"(?={ending})")

    def match(self, text: str, at: int) -> re.Match[str] | None:
        return self._shallow.match(text, at) or re.compile(self.pattern).match(text, at)


def parse_attributes(text: str) -> dict[str, str]:
    """`, a=1, b={2}` as `{"a": "1", "b": "{2}"}`: each value as the text spells it."""
    found, at = {}, 0
    while match := _ATTRIBUTE.match(text, at):
        found[match[1]] = match[2]
        at = match.end()
    return found


def format_attributes(attributes: dict[str, str]) -> str:
    return "".join([f", {key}={value}" for key, value in attributes.items()])


def unquote(value: str) -> str:
    """A quoted value without its quotes and C escapes. Any other is returned as it is."""
    if not value.startswith('"'):
        return value
    return _ESCAPE.sub(_unescaped, value[1:-1]) if "\\" in value else value[1:-1]


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1]:  # XLA spells each byte of a UTF-8 character in octal
        return bytes(int(code, 8) & 0xFF for code in escape[1].split("\\")[1:]).decode(errors="replace")
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[2], escape[2])


def quote(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def integers(value: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,19}", value)))
