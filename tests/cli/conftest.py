from typing import NamedTuple

import pytest

from autoreorder import cli
from tests import tiny

# 21 as written, and 11 with `sent` behind `busy`. Both orders need 2,000 bytes.
ENTRY = """
  x = A parameter(0)
  sent = A gather(x)
  busy = A work(x)
  ROOT use = A work(sent, busy)"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with `m.hlo` and its profile `m.pbtxt`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.hlo").write_text(tiny.text(ENTRY))
    (tmp_path / "m.pbtxt").write_text(tiny.profile_text({"sent": 10, "busy": 10, "use": 1}))
    return tmp_path


@pytest.fixture
def command(folder, capsys):
    return lambda line: Outcome(cli.run(line.split()), *capsys.readouterr())
