"""Two arrays of 4 MB are needed at once, so only the room of an idle argument can make the step smaller."""

import pytest

from autoreorder import NoLegalOrderError
from autoreorder.hlo.text_writer import format_module
from tests import tiny
from tests.search.test_rewrite_option import replayed

MB = 1_000_000
COSTS = {"a": 1000, "b": 1000, "loss": 1000, "m.new": 10, "v.new": 10}
DONATED = ", is_scheduled=true, input_output_alias={ {0}: (1, {}, may-alias), {1}: (2, {}, may-alias) }"


def step(moment_megabytes=4):
    moment, activation = f"f32[{moment_megabytes * MB // 4}]{{0}}", "f32[1000000]{0}"
    entry = f"""
      x = A parameter(0)
      m = {moment} parameter(1)
      v = {moment} parameter(2)
      a = {activation} work(x)
      b = {activation} work(a)
      loss = A work(b)
      m.new = {moment} work(m, loss), output_to_operand_aliasing={{{{}}: (0, {{}})}}
      v.new = {moment} work(v, loss), output_to_operand_aliasing={{{{}}: (0, {{}})}}
      ROOT out = ({moment}, {moment}) tuple(m.new, v.new)"""
    return tiny.module(entry, header=DONATED)


@pytest.mark.parametrize(("limit", "parked"), [(9 * MB, 0), (5 * MB, 1), (1 * MB, 2)])
def test_as_many_arguments_go_as_must(limit, parked):
    result = tiny.optimize(step(), COSTS, rewrite="all", memory_limit=limit)
    assert result.output.temporary_bytes // MB == 8 - 4 * parked
    assert result.output.host_bytes // MB == 4 * parked


@pytest.mark.parametrize(
    ("source", "options"),
    [(step(3), {}), (step(), {"rewrite": "recompute"}), (step(), {"host_memory_limit": 3 * MB})],
    ids=["too small", "not allowed", "no room on the host"],
)
def test_otherwise_the_limit_is_out_of_reach(source, options):
    with pytest.raises(NoLegalOrderError, match="within the memory limit"):
        tiny.optimize(source, COSTS, **{"rewrite": "all", "memory_limit": 5 * MB} | options)


def test_a_plan_replays_it(tmp_path):
    result = tiny.optimize(step(), COSTS, rewrite="all", memory_limit=MB)
    result.save_plan(tmp_path / "plan.json")
    assert format_module(replayed(step(), tmp_path / "plan.json").module) == format_module(result.module)
