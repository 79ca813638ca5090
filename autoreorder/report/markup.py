"""The pieces of a self-contained page. Text goes in only through `text`, so that a user's names stay text."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from importlib import resources

from autoreorder.report.text import Table, one_line

# The page loads nothing, and the browser is told to hold it to that.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_MOST_OPEN = 3


def text(value: str) -> str:
    return html.escape(one_line(value))


def tag(name: str, value: str, style: str = "") -> str:
    opening = f'{name} class="{style}"' if style else name
    return f"<{opening}>{text(value)}</{name}>"


def box(style: str, *parts: str) -> str:
    return f'<div class="{style}">{"".join(parts)}</div>'


def header(title: str, subtitle: str) -> str:
    return f"<header>{tag('h1', title)}{tag('p', subtitle)}</header>"


def section(title: str, *parts: str) -> str:
    return f"<section>{tag('h2', title)}{''.join(parts)}</section>"


def folded(title: str, *parts: str, is_open: bool = False) -> str:
    return f"<details{' open' if is_open else ''}>{tag('summary', title)}{''.join(parts)}</details>"


def notices(title: str, lines: Sequence[str]) -> str:
    """For the top of a page. A long list is folded, so that it does not push the answer out of sight."""
    listed = folded(f"{title} ({len(lines):,})", *(tag("p", line) for line in lines), is_open=len(lines) <= _MOST_OPEN)
    return box("notices", listed) if lines else ""


def listing(name: str) -> str:
    """The place of a list that `lists.js` fills."""
    return f'<div id="{name}" class="listing"></div>'


def verdict(*sentences: str) -> str:
    return box("verdict", *(tag("p", each) for each in sentences if each))


def commands(lines: Sequence[str]) -> str:
    """For a shell. `copy.js` adds a button."""
    return box("commands", "<pre>" + "\n".join(map(text, lines)) + "</pre>")


def table(content: Table) -> str:
    """Several columns of keys are also given as one, for narrow windows."""
    keys = content.keys if content.keys > 1 else 0

    def row(name: str, cells: Sequence[str]) -> str:
        styles = ["key" if at < keys else "number" if side == ">" else "" for at, side in enumerate(content.sides)]
        styles[0] = "part" if cells[0].startswith(" ") and not keys else styles[0]
        joined = tag(name, " · ".join(cells[:keys]), "name") if keys else ""
        return f"<tr>{joined}{''.join(tag(name, cell, style) for cell, style in zip(cells, styles, strict=True))}</tr>"

    head = f"<thead>{row('th', content.header)}</thead>" if content.header else ""
    return box("scroll", f"<table>{head}<tbody>{''.join(row('td', cells) for cells in content.rows)}</tbody></table>")


def block(content: Table | str) -> str:
    return box("fitted", table(content)) if isinstance(content, Table) else tag("p", content)


def data_block(data: object) -> str:
    """With `<` spelled as an escape, nothing in it can end the element."""
    spelled = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script id="data" type="application/json">{spelled}</script>'


def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def script(*names: str) -> str:
    return f'<script>"use strict";\n{"".join(map(asset, names))}</script>'


def opening(kind: str) -> str:
    """How every page of a kind begins."""
    return f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="{kind}">'


def document(kind: str, title: str, *parts: str) -> str:
    return (
        f'{opening(kind)}<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{tag("title", title)}'
        f"<style>\n{asset('page.css')}</style></head>\n<body><main>{''.join(parts)}</main></body></html>\n"
    )
