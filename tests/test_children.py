import os
import signal
import stat

import pytest

from autoreorder.job.children import Child, command_for


def ask(module, function, request):
    with Child(command_for(module, function, isolated=True), request) as child:
        return child.wait()


def test_a_reply_is_kept_apart_from_what_is_printed():
    ended = ask("builtins", "eval", b"print('noise') or b'x' * 200_000")
    assert ended == (b"x" * 200_000, 0, "noise\n")


def test_a_child_that_dies_gives_no_reply_and_its_last_words():
    ended = ask("builtins", "eval", b"print('bye', flush=True) or __import__('signal').raise_signal(9)")
    assert (ended.reply, ended.log) == (None, "bye\n")
    assert ended.cause.startswith("was killed by signal 9")


def test_no_stream_is_a_pipe_and_leaving_kills_it():
    with Child(["sleep", "60"]) as child:
        os.kill(child.pid, signal.SIGUSR1)  # the job's
        assert all(stat.S_ISREG(os.stat(f"/proc/{child.pid}/fd/{number}").st_mode) for number in range(3))
        assert os.waitpid(child.pid, os.WNOHANG) == (0, 0)
    with pytest.raises(ProcessLookupError):
        os.kill(child.pid, 0)
