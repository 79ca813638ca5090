"""A loop's body may use the room of a carried array between the last read of it and the making of the next."""

import pytest

from autoreorder.search.baseline import prepare
from tests import tiny

BIG = "u16[200,250]{1,0}"  # 100,000 bytes
STATE = f"({BIG}, A)"
LINES = {
    "read": "read = A work(weights, x)",
    "spike": f"spike = {BIG} work(read)\n y = A work(spike)",
    "fetch": f"next = {BIG} work(), after=read",
}


def loop(order):
    lines = "\n ".join(LINES[each] for each in order.split())
    others = f"""body {{
      state = {STATE} parameter(0)
      weights = {BIG} get-tuple-element(state), index=0
      x = A get-tuple-element(state), index=1
      {lines}
      ROOT result = {STATE} tuple(next, y)
    }}
    more {{
      asked = {STATE} parameter(0)
      ROOT go = pred[] constant(true)
    }}"""
    entry = f"""
      given = A parameter(0)
      first = {BIG} work(given)
      own = A work(given)
      initial = {STATE} tuple(first, own)
      loop = {STATE} while(initial), condition=more, body=body, trips=3
      last = A get-tuple-element(loop), index=1
      ROOT out = A work(last)"""
    return tiny.module(entry, others)


@pytest.mark.parametrize(("order", "thousands"), [("read spike fetch", 102), ("read fetch spike", 201)])
def test_the_search_counts_what_xla_holds(order, thousands):
    """Live bytes are the same in both: the state, `read` and `spike`."""
    start = prepare(loop(order), tiny.target()).start
    assert (start.schedule.peak, start.peak) == (202_000, thousands * 1000)
    assert start.allocation.fullest_bytes == start.peak


def test_the_solver_fetches_late_to_make_room():
    result = tiny.optimize(loop("read fetch spike"), {"read": 1}, minimize="memory")
    assert tiny.names(result.module, "body") == ["read", "spike", "y", "next"]
    assert result.output.temporary_bytes < 104_000
