"""Pins the prediction of XLA's allocation, and the promise that rests on it, against the real compiler."""

import json

from tests.compiler.support import needs_gpu_compiler, start_python


@needs_gpu_compiler
def test_xla_allocates_to_the_byte_what_is_predicted_and_no_more_than_without_the_pass():
    """These programs have a loop, a branch and a barrier between them, and one also runs under a tighter limit."""
    logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "hlo_rematerialization=1"}
    process = start_python("-m", "benchmarks.allocation", "--first-seed=1", "--seeds=4", **logging)
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors
    rows = list(map(json.loads, output.splitlines()))
    assert [row["predicted"] for row in rows] == [row["allocated"] for row in rows]
    assert sum(row["outcome"] == "reordered" for row in rows) >= 3
    for ((count, limit),) in (row["rematerialization"] for row in rows):
        assert f"computation of size {count} but it already fits within the given memory limit ({limit})" in errors
