"""What the commands share: messages, the progress bar, Ctrl-C, and a first look at their output paths."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, Token

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo.dump_folder import final_modules_in
from autoreorder.report.text import printable


def _refuse_option(_type: object, value: str | None) -> None:
    if value and value.startswith("-") and value != "-":
        raise InputError(f"unknown option {value}; see --help. Write a file of that name as ./{value}")


# `-` is a standard stream. Allowing it lets in every word that begins with a hyphen.
FILE_OR_STREAM = Parameter(allow_leading_hyphen=True, validator=_refuse_option)
InputFile = Annotated[str, FILE_OR_STREAM]


def complain(level: str, message: str) -> None:
    print(f"{level}: {printable(message)}", file=sys.stderr)


def _output_path(_type: object, tokens: Sequence[Token]) -> Path:
    if tokens[0].value.endswith(os.sep):  # a Path would drop the slash
        raise InputError(f"{tokens[0].value}: cannot be written: it names a folder")
    return Path(tokens[0].value)


OutputFile = Annotated[Path, Parameter(converter=_output_path)]


def check_writable(*paths: files.PathLike | None, inputs: Iterable[files.PathLike | None] = ()) -> None:
    """Before the search, so that a mistyped name costs neither its result nor another file."""
    taken = {os.path.realpath(each) for given in filter(None, inputs) for each in _files_read(given)}
    for path in filter(None, paths):
        if files.standard_stream(path) is not None:
            continue
        if cause := _obstacle(path, taken):
            raise InputError(f"{path}: cannot be written: {cause}")
        taken.add(os.path.realpath(path))


def _files_read(given: files.PathLike) -> list[files.PathLike]:
    """Of a folder, all that a command may pick from it: modules, profiles and traces."""
    if not os.path.isdir(given):
        return [given]
    folder = Path(given)
    patterns = ("?" * 32 + ".pb*", "**/*.xplane.pb*", "*.zip", "*/trace.parquet")
    return [*final_modules_in(folder), *(path for pattern in patterns for path in folder.glob(pattern))]


def _obstacle(path: files.PathLike, taken: set[str]) -> str:
    folder = Path(path).parent
    if os.path.isdir(path) or os.fspath(path).endswith(os.sep):
        return "it is a folder" if os.path.isdir(path) else "it names a folder"
    if not os.path.isdir(folder):
        return f"there is no folder {folder}"
    if os.path.islink(os.path.realpath(path)):
        return "its symbolic links form a loop"
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        return "permission denied"
    is_taken = os.path.realpath(path) in taken and not Path(path).is_char_device()
    return "the command also reads or writes it as another file" if is_taken else ""


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done. Only a terminal shows the bar."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=1.0)
        yield lambda share: bar.update(task, completed=share)


@contextmanager
def stop_on_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event. A second one ends the program."""
    stop = threading.Event()

    def handle(_signal: int, _frame: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, previous)
