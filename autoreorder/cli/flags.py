"""Gives a command the flags of `Options`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Group, Parameter

from autoreorder.options import Keyword, Use, takes_options

_GROUP = Group("Options", sort_key=1)


def _flag(keyword: Keyword) -> Any:
    # A negative size or share should reach its own parser, which says what is wrong with it.
    is_word = keyword.flag_type in (str, str | None)
    parameter = Parameter(
        help=keyword.help, group=_GROUP, show_default=bool(keyword.default), allow_leading_hyphen=is_word
    )
    return Annotated[keyword.flag_type, parameter]


def takes_flags(use: Use, *without: str) -> Callable[[Callable[..., int | None]], Callable[..., int | None]]:
    """The command gets those that were given, as `**options`."""
    return takes_options(use, _flag, without)
