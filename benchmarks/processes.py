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


def measure_python(*arguments: object) -> Measured:
    """A child's peak RSS starts from its parent's, so callers import nothing large."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        assert child.stdout
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    unit = 1 if sys.platform == "darwin" else 1024
    return Measured(json.loads(output or "{}"), time.perf_counter() - began, usage.ru_maxrss * unit)
