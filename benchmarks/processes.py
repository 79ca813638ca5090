"""Runs one whole process, and measures it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple


class Measured(NamedTuple):
    report: dict[str, Any]  # the JSON that it printed; empty if it printed none
    seconds: float
    rss_bytes: int
    cpu_seconds: float  # of all its threads and children


def measure_python(*arguments: object, python: object = sys.executable, **environment: str) -> Measured:
    """A child's peak RSS starts from its parent's, so callers import nothing large."""
    began = time.perf_counter()
    command = list(map(str, (python, *arguments)))
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as child:
        assert child.stdout
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    unit = 1 if sys.platform == "darwin" else 1024
    seconds, cpu_seconds = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    return Measured(json.loads(output or "{}"), seconds, usage.ru_maxrss * unit, cpu_seconds)
