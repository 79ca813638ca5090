"""TOML as people type and paste it, checked by a pydantic model. Each fault is reported with its line."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from cost_models.errors import CostModelError

FORMAT_VERSION = 1
MAX_CHARACTERS = 1 << 22
_MOST_LINES_AROUND = 200  # that may be a title or a log
_TYPOGRAPHY = str.maketrans("\u00a0\u201c\u201d", ' ""')
_TOML_LINE = re.compile(r"""[^\w#]*+[\w.-]++\s*+=|\s*+(?:["']|\[+[\w ]++\]+\s*+$|[\d.,\s]*+\]\s*+$)""")
_KEY_AND_COLON = re.compile(r"[^\w#]*+(?!(?i:info|debug|warn\w*|error|note):)[^\W\d][\w-]*+ *:(?: *+[^\s:]++){1,3} *$")


class TomlFile(BaseModel):
    """The base of a file's model, whose fields are the file's keys. Case, blanks and hyphens in a key do not matter."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, defer_build=True)
    noun: ClassVar[str]
    synonyms: ClassVar[Mapping[str, str]] = {}

    format_version: int = Field(default=FORMAT_VERSION, ge=1, strict=True)

    @classmethod
    def from_text(cls, text: str, source: str, context: object = None) -> Self:
        """Raises CostModelError."""
        return cls.checked(cls._parse(text, source), lambda key: cls.place(key, text, source), context)

    @classmethod
    def checked(cls, values: Mapping[str, object], place: Callable[[str], str], context: object = None) -> Self:
        """One CostModelError lists every fault. `place` says where a key stands."""
        spellings: dict[str, str] = {}
        for spelling in values:
            if spellings.setdefault(cls.key(spelling), spelling) != spelling:
                raise CostModelError(f"{place(spelling)}: {cls.key(spelling)} is given twice")
        try:
            return cls.model_validate({key: values[spelling] for key, spelling in spellings.items()}, context=context)
        except ValidationError as error:
            faults = [each for each in error.errors() if each["loc"] == ("format_version",)] or error.errors()
            faults.sort(key=lambda each: list(spellings).index(str(each["loc"][0])))
            lines = (f"{place(spellings[str(each['loc'][0])])}: {cls._cause(each)}" for each in faults)
            raise CostModelError("\n".join(lines)) from None

    @classmethod
    def key(cls, spelling: object) -> str:
        key = re.sub(r"[\s-]+", "_", str(spelling).strip().lower())
        return cls.synonyms.get(key, key)

    @staticmethod
    def place(key: str, text: str, source: str) -> str:
        """The file and the line on which the key is set."""
        spellings = r"[\s_-]+".join(map(re.escape, key.split("_")))
        found = re.search(rf"(?im)^[ \t\[\"']*{spellings}(?![\w-])", text)
        return f"{source}:{text.count(chr(10), 0, found.start()) + 1}" if found else source

    @classmethod
    def hint(cls, unknown_key: str) -> str:
        return suggestion(unknown_key, cls.model_fields)

    @field_validator("format_version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"{version} is newer than {FORMAT_VERSION}, which this release reads; upgrade autoreorder")
        return version

    @classmethod
    def _cause(cls, fault: Any) -> str:
        where = "".join(f"entry {step + 1}: " if isinstance(step, int) else f"{step}: " for step in fault["loc"])
        if fault["type"] == "extra_forbidden":
            return f"{where}not a key of {cls.noun}{cls.hint(fault['loc'][-1])}"
        given = "" if fault["type"] in ("missing", "value_error") else f" (given: {str(fault['input'])[:60]})"
        return where + re.sub("^(Input|Value error,) ", "", fault["msg"]) + given

    @classmethod
    def _parse(cls, text: str, source: str) -> dict[str, Any]:
        if len(text) > MAX_CHARACTERS:
            raise CostModelError(f"{source}: longer than the limit of {MAX_CHARACTERS:,} characters")
        try:
            with suppress(ValueError):
                return tomllib.loads(text)
            text = cls._as_pasted(text)
            return tomllib.loads(text)
        except RecursionError:
            raise CostModelError(f"{source}: not valid TOML: its brackets nest too deeply") from None
        except ValueError as error:
            at = re.search(r" \(at line (\d+), column \d+\)", str(error))
            number = int(at[1]) if at else text.count("\n") + 1
            line = text.split("\n")[number - 1].strip()[:80]
            raise CostModelError(
                f"{source}:{number}: not valid TOML: {str(error).partition(' (at ')[0]}: `{line}`. "
                'Write key = 1.5 or key = "text", with no unit, and begin a comment with #'
            ) from None

    @classmethod
    def _as_pasted(cls, text: str) -> str:
        """Without what pasting adds: a title or log lines around the keys, colours, typographic quotes, `True`."""
        text = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", re.sub(r"\r+\n|\r", "\n", text.translate(_TYPOGRAPHY)))
        lines = re.sub(r"(?im)=[ \t]*(true|false)(?=[ \t]*(?:#|$))", lambda found: found[0].lower(), text).split("\n")
        inner = range(_MOST_LINES_AROUND, len(lines) - _MOST_LINES_AROUND)
        own = [at for at, line in enumerate(lines) if at in inner or cls._may_set_a_key(line[:200])]
        return "\n" * own[0] + "\n".join(lines[own[0] : own[-1] + 1]) if own else text

    @classmethod
    def _may_set_a_key(cls, line: str) -> bool:
        """Such a line is never dropped as a title, even if it is not TOML."""
        if _TOML_LINE.match(line) or _KEY_AND_COLON.match(line):
            return True
        words = re.findall(r"^\W*(\w[\w-]*)", line) + re.findall(r"(\w[\w-]*)\W?\s+=\s", line)
        is_like_a_key = (difflib.get_close_matches(cls.key(word), cls.model_fields, 1, 0.8) for word in words)
        return not line.lstrip().startswith("#") and any(is_like_a_key)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """`; did you mean X?`, or nothing."""
    word, choices = word.lower()[:100], list(choices)
    close = difflib.get_close_matches(word, choices, n=1) or [each for each in choices if word in each]
    return f"; did you mean {close[0]}?" if close else ""
