import itertools
import operator

import pytest

from autoreorder.errors import InputError
from autoreorder.hlo import loops
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module

STATE = "(s32[], s32[])"


def looping(first=0, step=1, limit=3, direction="LT", config="", start=None, compared="a, b", dtype="s32"):
    """The limit travels in the state, and the comparison is fused, as XLA leaves them."""
    text = f"""HloModule m
compared {{
  a = s32[] parameter(0)
  b = s32[] parameter(1)
  ROOT c = pred[] compare({compared}), direction={direction}
}}
test {{
  t = {STATE} parameter(0)
  ti = s32[] get-tuple-element(t), index=0
  tn = s32[] get-tuple-element(t), index=1
  ROOT go = pred[] fusion(ti, tn), kind=kLoop, calls=compared
}}
body {{
  s = {STATE} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=1
  step = s32[] constant({step})
  next = s32[] add(step, i)
  ROOT state = {STATE} tuple(next, n)
}}
ENTRY main {{
  first = s32[] {start or f"constant({first})"}
  copied = s32[] copy(first)
  limit = s32[] constant({limit})
  initial = {STATE} tuple(copied, limit)
  ROOT loop = {STATE} while(initial), condition=test, body=body{config}
}}
"""
    return parse_module(text.replace("s32", dtype), "m.hlo")


def trips(module):
    return loops.trip_count(module, module.entry, module.entry.root)


@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE", "NE", "EQ"])
def test_a_counter_gives_as_many_trips_as_running_the_loop(direction):
    holds = getattr(operator, direction.lower())
    for first, step, limit in itertools.product((-4, 0, 5), (-3, 0, 1, 2), (0, 5)):
        expected = next((n for n in range(20) if not holds(first + n * step, limit)), None)
        assert trips(looping(first, step, limit, direction)) == expected, (first, step, limit)


def test_the_counter_may_stand_on_the_right():
    assert trips(looping(limit=7, step=2, direction="GT", compared="b, a")) == 4


def test_no_count_for_an_unknown_start_or_a_counter_that_overflows():
    assert trips(looping(start="parameter(0)")) is None
    assert trips(looping(limit=127, direction="LE", dtype="s8")) is None
    assert trips(looping(limit=127, dtype="s8")) == 127


def test_a_condition_runs_only_where_xla_does_not_know_the_count():
    assert loops.run_counts(looping()) == {"main": 1, "test": 4, "body": 3}
    known = looping(config=', backend_config={"known_trip_count":{"n":"3"}}')
    assert loops.run_counts(known) == {"main": 1, "test": 0, "body": 3}


@pytest.mark.parametrize("name", ["loop", "%loop", "body"])
def test_the_users_count_wins_and_is_not_written(name):
    module = looping()
    counted = loops.with_trip_counts(module, {name: 50})
    assert trips(counted) == 50
    assert loops.blocks_host(counted, counted.entry.root)
    assert format_module(counted) == format_module(module)


def test_a_count_for_no_loop_lists_the_loops():
    with pytest.raises(InputError, match=r"given for lop, which is not a loop; its loops are loop$"):
        loops.with_trip_counts(looping(), {"lop": 5})
    assert trips(loops.with_trip_counts(looping(), {"lop": 5}, must_match=False)) == 3
