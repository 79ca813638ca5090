"""Saves a module in the form that it was read from."""

from __future__ import annotations

from autoreorder import files
from autoreorder.hlo.module import Module
from autoreorder.hlo.text_writer import format_module


def write_module(module: Module, path: files.PathLike) -> None:
    files.write_bytes(path, format_module(module).encode())
