"""The command line. Exit status: 0 done, 1 no legal order or a failed check, 2 bad input."""

from __future__ import annotations

import errno
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from cyclopts import App, CycloptsError, Parameter

from autoreorder.cli.console import complain
from autoreorder.errors import InputError, NoLegalOrderError
from cost_models import CostModelError

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for these signals
# Each with its module in this folder, in the order of `--help`.
_COMMANDS = {
    **dict.fromkeys(("optimize", "analyze", "check"), "optimize_commands"),
    "run": "run_command",
    "compare": "compare_command",
    "sweep": "sweep_commands",
    "tune": "tune_command",
    **dict.fromkeys(("clusters", "calibrate", "predict"), "cost_commands"),
}


def _version() -> str:
    from importlib.metadata import version

    return version("autoreorder")


def _app(wanted: str) -> App:
    """Only the command that is wanted is imported, if there is one of that name."""
    app = App(
        name="autoreorder",
        help="Make an XLA:GPU step faster or smaller: reorder it, and choose what to offload, recompute and split.",
        version=_version,
        default_parameter=Parameter(negative=()),
    )
    for rank, name in enumerate([wanted] if wanted in _COMMANDS else _COMMANDS):
        app.command(getattr(import_module(f"{__name__}.{_COMMANDS[name]}"), name), sort_key=rank)
    return app


def run(arguments: Sequence[str]) -> int:
    try:
        app = _app(arguments[0] if arguments else "")
        command, bound, _ = app.parse_args(list(arguments), exit_on_error=False, print_error=False)
        return int(command(*bound.args, **bound.kwargs) or 0)
    except (CycloptsError, InputError, CostModelError, NoLegalOrderError) as error:
        if isinstance(error, CycloptsError):
            error.verbose = False
        complain("error", str(error))
        return 1 if isinstance(error, NoLegalOrderError) else 2
    except MemoryError:
        complain("error", "out of memory; see the limits in docs/offline.md for how much a module needs")
        return 2
    except KeyboardInterrupt:
        complain("error", "interrupted")
        return _INTERRUPTED


def _prepare_streams() -> None:
    """Output is buffered, so that a short write is an error, and spells out what the locale has no letter for."""
    for descriptor, mode in enumerate((os.O_WRONLY, os.O_RDONLY, os.O_WRONLY)):
        if (sys.stdin, sys.stdout, sys.stderr)[descriptor] is None:
            os.dup2(os.open(os.devnull, mode), descriptor)  # using a closed input or output then fails with a cause
    encoding = getattr(sys.stdout, "encoding", None)
    sys.stdout = open(1, "w", encoding=encoding, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115


def main() -> int:
    # A module is a million objects that all stay alive: collecting takes a third of the time.
    gc.set_threshold(3_000_000)
    if sys.argv[1:2] != ["run"]:  # whose job gets our environment
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here needs its threads, which are slow to start
    _prepare_streams()
    status = 0
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if error.errno == errno.EPIPE:
            return _BROKEN_PIPE
        place = error.filename or "standard output: cannot be written"
        if error.errno is None:  # from no system call: a library says why it cannot be loaded
            complain("error", str(error))
        elif status != 2:  # else the command has said so already
            complain("error", f"{place}: {error.strerror or error}")
        return 2
    gc.freeze()  # nor is a last collection worth its time
    return status
