"""Opens whatever a user points at: text or a proto, compressed or not, standard input, or a dump folder."""

from __future__ import annotations

from autoreorder import files
from autoreorder.hlo.module import Module
from autoreorder.hlo.text_reader import parse_module


def read_module(path: files.PathLike) -> Module:
    return parse_module(files.read_text(path), files.display_name(path))
