"""The cache of compiled code, on a small package of its own."""

import importlib
import os
import subprocess
import sys

import pytest

from autoreorder.model.simulator import simulate
from autoreorder.model.vectors import identity
from tests.solvers.samples import layers
from tests.tiny import FOLDER

CALLER = """
from autoreorder.model.compiled import compiled
from cached_helper import helper

@compiled
def answer():
    return helper()
"""
HELPER = """
from autoreorder.model.compiled import compiled_helper

@compiled_helper
def helper():
    return {}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Imports both modules afresh, and returns the answer and whether it came from the cache."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "cached_caller.py").write_text(CALLER)
    (tmp_path / "cached_helper.py").write_text(HELPER.format(1))

    def run():
        answer = importlib.import_module("cached_caller").answer
        found = answer(), bool(answer.stats.cache_hits)
        del sys.modules["cached_caller"], sys.modules["cached_helper"]
        return found

    assert run() == (1, False)
    return run


def test_a_change_to_a_helper_in_another_file_is_noticed(run, tmp_path):
    assert run() == (1, True)
    (tmp_path / "cached_helper.py").write_text(HELPER.format(22))
    assert run() == (22, False)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_file_is_replaced(run, tmp_path, suffix):
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert [run(), run()] == [(1, False), (1, True)]


def test_a_cache_that_can_be_neither_read_nor_written_is_done_without(run, tmp_path):
    [path] = tmp_path.rglob("*.nbi")
    path.unlink()
    path.mkdir()
    assert [run(), run()] == [(1, False), (1, False)]


UNTESTED = """
import sys, numba
numba.__version__ = "0.999.0"
from autoreorder.model.vectors import identity
from autoreorder.model.simulator import simulate
from tests.solvers.samples import layers
found = simulate(problem := layers(3), identity(len(problem)))
print(found.time, found.peak, "autoreorder.model.numba_internals" in sys.modules)
"""


def test_a_release_that_is_not_tested_gets_plain_numba_and_the_same_result(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", UNTESTED], env=environment, text=True, cwd=FOLDER.parent)
    expected = simulate(problem := layers(3), identity(len(problem)))
    assert printed.split() == [str(expected.time), str(expected.peak), "False"]
