"""The one way to start a process of ours. It is here because the job's own Python needs it too.

A job may fork at any moment, for its data loaders, and a fork would keep a pipe open for as long as it lives. So a
child's three streams are files with no name, and `posix_spawn` starts it: `subprocess` would open a pipe of its own.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple, NoReturn

_PARENT = "AUTOREORDER_PARENT"
_WATCH_SECONDS = 0.05
_LOG_BYTES = 1 << 16  # of its end
_END = b"\0end of reply\0"  # a child may be killed while it writes
# Slurm sends these to every process of a step, to tell the job that it should save its state or that time runs out.
_THE_JOBS_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

_replies: list[IO[bytes]] = []  # in a child: its real standard output


class Ended(NamedTuple):
    reply: bytes | None  # None unless it gave a whole one
    status: int  # negative for a signal
    log: str  # the end of all else that it printed

    @property
    def cause(self) -> str:
        """To follow the child's name in a message."""
        if self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"ended with status {self.status}"


def end_of(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
    return log.read().decode(errors="replace")


def command_for(module: str, function: str, isolated: bool = False) -> list[str]:
    """Runs `function(request: bytes) -> bytes` in this Python, and with this copy of the package.

    An isolated one is deaf to PYTHONPATH, where a job may have another protobuf or numpy.
    """
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    code = (
        f"import sys; {root!r} in sys.path or sys.path.insert(0, {root!r}); "
        f"from autoreorder.job.children import serve; serve({module!r}, {function!r})"
    )
    return [sys.executable, "-EP" if isolated or sys.flags.ignore_environment else "-P", "-c", code]


class Child:
    """Started at once. Leaving the `with` kills it, and all that it started, unless it has ended."""

    def __init__(
        self,
        command: Sequence[str],
        request: bytes = b"",
        environment: Mapping[str, str] | None = None,
        folder: str | None = None,
    ) -> None:
        """Raises `OSError` if it cannot be started. The terminal's signals and the job's do not reach it.

        `folder` takes the place of the temporary one, which a container may not have.
        """
        self._status: int | None = None
        with ExitStack() as opened:
            self._streams = [opened.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3)]
            self._streams[0].write(request)
            self._streams[0].flush()
            self._streams[0].seek(0)
            self.pid = os.posix_spawnp(
                command[0],
                list(command),
                {**(os.environ if environment is None else environment), _PARENT: str(os.getpid())},
                file_actions=[(os.POSIX_SPAWN_DUP2, each.fileno(), at) for at, each in enumerate(self._streams)],
                setpgroup=0,
                setsigmask=_THE_JOBS_SIGNALS,
            )
            self._opened = opened.pop_all()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        with self._opened:
            if self._status is None:
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._reap()

    def wait(self) -> Ended:
        status = self._reap()
        _, output, log = self._streams
        output.seek(0)
        data = output.read()
        return Ended(data[: -len(_END)] if data.endswith(_END) else None, status, end_of(log))

    def _reap(self) -> int:
        if self._status is None:
            try:
                self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            except ChildProcessError:  # it has ended, but the job ignores SIGCHLD or has reaped it
                self._status = 0
        return self._status


def serve(module: str, function: str) -> NoReturn:
    """The child's side. It ends when its parent does."""
    for descriptor in map(int, os.listdir("/dev/fd")):  # the job's libraries let children inherit sockets and pipes
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
    threading.Thread(target=_end_with, args=(int(os.environ.pop(_PARENT)),), daemon=True).start()
    _replies.append(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints must not get into the reply
    answer: Callable[[bytes], bytes] = getattr(importlib.import_module(module), function)
    reply(answer(sys.stdin.buffer.read()))


def reply(data: bytes) -> NoReturn:
    """Ends a child, from any thread. Its parent waits, and freeing all objects would take time."""
    with _replies[0] as output:
        output.writelines((data, _END))
    sys.stdout.flush()
    os._exit(0)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
