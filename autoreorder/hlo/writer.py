"""Saves a module in the form that it was read from."""

from __future__ import annotations

import os
import re

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo.module import Module


def write_module(module: Module, path: files.PathLike) -> None:
    check_output_name(module, path)
    if module.origin:
        from autoreorder.hlo.proto_writer import format_proto

        files.write_bytes(path, format_proto(module))
    else:
        from autoreorder.hlo.text_writer import encode_module

        files.write_bytes(path, encode_module(module))


def check_output_name(module: Module, path: files.PathLike) -> None:
    """Refuses a name that asks for the other form: neither can be made from the other without XLA."""
    ending = re.search(r"\.(pb|hlo|txt)(?:\.[gx]z)?$", os.fspath(path), re.IGNORECASE)
    if not ending or (ending[1].lower() == "pb") == bool(module.origin):
        return
    form, endings = ("a proto", ".pb") if module.origin else ("text", ".hlo or .txt")
    raise InputError(f"{path}: {module.source} is {form}, and is written as {form}; end the name in {endings}")


def output_warnings(module: Module) -> list[str]:
    """What one must know before running the module as it is written."""
    holders = (each.prototype for each in module.computations.values() if "constant" in each.opcodes)
    elided = sum(each.literal == "{...}" for computation in holders for each in computation.instructions)
    warning = (
        f"{module.source}: {elided} constants are elided as {{...}}, so the output is fit for analysis and plans "
        "but not for running; dump with --xla_dump_large_constants=true to keep them"
    )
    return [warning] if elided else []
