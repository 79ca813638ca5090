"""Fills that nothing reads. `test_same_bits.py` runs the result, and one with a fill too few."""

import pytest

import autoreorder
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.rewrites.stacks.unfilling import drop_fills, find_fills
from tests import tiny
from tests.rewrites.programs import hook_bytes
from tests.rewrites.scans import scans

# The first slice is written by a kernel of its own, into zeros.
ZEROS = (
    "fill = STACK fusion(x), kind=kLoop, calls=padded",
    """zeros = STACK fusion(), kind=kLoop, calls=blank
       fill = STACK fusion(zeros, x, nought), kind=kLoop, calls=write""",
)
BLANK = ("sine {", "blank { b.0 = f32[] constant(0)  ROOT b.all = STACK broadcast(b.0), dimensions={} }\n\nsine {")


def test_a_fill_goes_where_each_slice_is_written_before_it_is_read():
    source = scans(ZEROS, BLANK)
    (fill,) = find_fills(source, 1).candidates
    found = drop_fills(source, [fill])
    assert (fill.instruction, fill.size_bytes) == ("zeros", 4 * 3 * 8 * 4)
    assert set(tiny.names(source)) ^ set(tiny.names(found)) == {"zeros", "stack"}
    assert autoreorder.check(source, found) == []
    assert not find_fills(found, 1).candidates


def test_a_fill_stays_where_a_loop_stops_short_and_check_says_so():
    short = ("COUNTED(2,1)", "COUNTED(1,1)")
    source = scans(ZEROS, BLANK, short)
    assert not find_fills(source, 1).candidates
    assert autoreorder.check(source, drop_fills(source, find_fills(scans(ZEROS, BLANK), 1).candidates))


def test_a_fill_that_writes_the_first_slice_stays():
    assert not find_fills(scans(), 1).candidates


@pytest.mark.parametrize("rewrite", ["unfill", "all"])
def test_the_search_saves_the_time_of_the_fills(rewrite):
    source = parse_proto(hook_bytes("rolled"))
    fills = {each.instruction: 1000 for each in find_fills(source).candidates}
    plain, found = (
        tiny.with_profile(autoreorder.optimize, source, fills, effort="low", rewrite=each) for each in ("none", rewrite)
    )
    assert sorted(each.instruction for each in found.rewrites) == sorted(fills) != []
    assert found.output.step_us == pytest.approx(plain.output.step_us - 1000 * len(fills), abs=10)
    assert found.lower_bound_us <= found.output.step_us
