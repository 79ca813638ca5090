import itertools
import subprocess
import sys

from benchmarks.growth import unrolled
from tests import tiny
from tests.manual import REPOSITORY
from tests.report.explain.samples import POOR_ORDER


def test_the_scoreboard_gives_each_method_its_share_of_the_inputs_time(tmp_path):
    POOR_ORDER.save(tmp_path)
    methods = [f"--method={name}" for name in ("post-order", "list", "whole-graph")]
    command = [sys.executable, "-m", "benchmarks.scoreboard", tmp_path, "--overlap=free", *methods]
    table = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| step")]
    best = f"{11 / 21:.4f}"
    assert {row[1]: row[2] for row in rows} == {
        "default": best,
        "post-order": "1.0000",
        "list": best,
        "whole-graph": best,
    }


def test_unrolled_steps_hand_on_what_is_donated():
    entry = """
      weights = A parameter(0)
      updated = A work(weights)
      ROOT out = (A) tuple(updated)"""
    steps = unrolled(tiny.module(entry, header=", is_scheduled=true, input_output_alias={ {0}: (0, {}) }"), 3)
    kernels = [steps.entry.by_name[name] for name in tiny.names(steps)]
    assert len(kernels) == 3
    for earlier, later in itertools.pairwise(kernels):
        source = steps.entry.operands_of(later)[0]
        while source.opcode in ("get-tuple-element", "tuple"):
            source = steps.entry.operands_of(source)[0]
        assert source is earlier
