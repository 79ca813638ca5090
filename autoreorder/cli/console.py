"""What the commands share: messages, the progress bar, Ctrl-C, and a first look at their output paths."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from autoreorder.errors import InputError
from autoreorder.report.text import printable


def _refuse_option(_type: object, value: str | None) -> None:
    if value and value.startswith("-") and value != "-":
        raise InputError(f"unknown option {value}; see --help. Write a file of that name as ./{value}")


# `-` is a standard stream. Allowing it lets in every word that begins with a hyphen.
FILE_OR_STREAM = Parameter(allow_leading_hyphen=True, validator=_refuse_option)
InputFile = Annotated[str, FILE_OR_STREAM]


def complain(level: str, message: str) -> None:
    print(f"{level}: {printable(message)}", file=sys.stderr)


def check_writable(*paths: Path | None, inputs: Iterable[str | None] = ()) -> None:
    """Before the search, so that a mistyped name costs neither its result nor another file."""
    taken = {os.path.realpath(each) for each in filter(None, inputs)}
    for path in filter(None, paths):
        if os.path.isdir(path):
            raise InputError(f"{path}: cannot be written: it is a folder")
        if not os.path.isdir(path.parent):
            raise InputError(f"{path}: cannot be written: there is no folder {path.parent}")
        if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
            raise InputError(f"{path}: cannot be written: permission denied")
        if os.path.realpath(path) in taken and not path.is_char_device():
            raise InputError(f"{path}: cannot be written: the command also reads or writes it as another file")
        taken.add(os.path.realpath(path))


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
