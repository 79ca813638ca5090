"""The README and the docs, as tests read them."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
PAGES = {path.name: path for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}


def manual(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", manual(page))


def example(page, containing):
    return next(block for block in examples(page, "python") if containing in block)
