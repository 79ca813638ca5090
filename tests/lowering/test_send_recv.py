import pytest

import autoreorder
from autoreorder import InputError
from tests import tiny

SENDING, RECEIVED = "(A, u32[], token[])", "(A, token[])"


def settings(validation=None, pairs="{{0,1}}"):
    more = "" if validation is None else f",_xla_send_recv_validation={validation}"
    return f"channel_id=1, frontend_attributes={{_xla_send_recv_source_target_pairs={pairs}{more}}}"


def exchange(second, done):
    """`b` is ready at once, but in the input it comes after `a`, which waits for `slow`."""
    return tiny.module(f"""
        x = A parameter(0)
        ready = token[] after-all()
        slow = A work(x)
        a = {SENDING} send(slow, ready), {settings()}
        a.done = token[] send-done(a), channel_id=1
        b = {second}
        b.done = {done}
        ROOT out = (A) tuple(slow)""")


@tiny.EACH_SOLVER
@pytest.mark.parametrize(
    "second",
    [
        (f"{SENDING} send(x, ready), {settings()}", "token[] send-done(b), channel_id=1"),
        (f"{SENDING} recv(ready), {settings()}", f"{RECEIVED} recv-done(b), channel_id=1"),
        ("(A, A) begin(x)", "A finish(b)"),
    ],
    ids=["send", "recv", "collective"],
)
def test_nothing_on_the_network_passes_a_send(second, solver):
    """It would take 20 with `b` behind `slow`, and the peer, which keeps the input's order, would hang."""
    source = exchange(*second)
    assert tiny.best_us(source, {"slow": 10, "a": 10, "b": 10}, solver=solver) == 30
    assert tiny.faults(source, "b slow b.done a a.done")[0].startswith("a must precede b: the order of s")


RING = f"""
  x = A parameter(0)
  ready = token[] after-all()
  recv = {SENDING} recv(ready), {settings()}
  send = {SENDING} send(x, ready), {settings()}
  recv.done = {RECEIVED} recv-done(recv), channel_id=1
  send.done = token[] send-done(send), channel_id=1
  ROOT busy = A work(x)"""


@tiny.EACH_SOLVER
def test_a_send_and_a_recv_overlap_with_work(solver):
    assert tiny.best_us(tiny.module(RING), {"recv": 5, "send": 5, "busy": 10}, solver=solver) == 10


def test_a_rank_does_not_wait_for_its_recv_before_it_has_sent():
    """If every rank of a ring did, none would ever send."""
    source = tiny.module(RING)
    assert tiny.faults(source, "recv recv.done send send.done") == [
        "send must precede recv.done: the order of side effects"
    ]
    assert tiny.faults(source, "recv send send.done recv.done") == []


def test_a_scheduling_group_may_bring_a_done_before_the_start_of_a_stranger():
    grouped = RING.replace(
        "recv(ready), channel_id=1, frontend_attributes={",
        'recv(ready), frontend_attributes={_scheduling_group_id="1",',
    )
    source = tiny.module(grouped.replace("recv-done(recv), channel_id=1", "recv-done(recv), group=1"))
    assert "recv recv.done" in " ".join(tiny.names(tiny.optimize(source, {"recv": 5}).module))


def test_a_side_effect_stays_after_a_done():
    source = tiny.module(RING + ", custom_call_has_side_effect=true")
    assert tiny.best_us(source, {"recv": 5, "send": 5, "busy": 10}) == 20


def loop(validation, pairs="{{0,1}}"):
    """Eight iterations: 1 of work, and then a send of 10."""
    body = f"""
      body {{
        x = A parameter(0)
        ready = token[] after-all()
        ROOT busy = A work(x)
        send = {SENDING} send(busy, ready), {settings(validation, pairs)}
        done = token[] send-done(send), channel_id=1
      }}
      more {{
        state = A parameter(0)
        ROOT go = pred[] constant(true)
      }}"""
    return tiny.module("\n init = A parameter(0)\n ROOT loop = A while(init), condition=more, body=body, trips=8", body)


@tiny.EACH_SOLVER
@pytest.mark.parametrize(
    ("validation", "pairs", "transfers"),
    [
        (None, "{{0,1}}", 8),
        ('"invalid"', "{{0,1}}", 0),
        ("{{2,3}}", "{{0,1}}", 2),
        ('"{{2, 3}}"', "{{0,1}}", 2),
        ("{{6,99}}", "{{0,1}}", 2),
        ("{{1,0}}", "{{0,1}}", 0),
        ("{{0,2},{2,4}}", "{{0,1},{1,0}}", 5),
    ],
)
def test_skipped_iterations_cost_nothing(validation, pairs, transfers, solver):
    result = tiny.optimize(loop(validation, pairs), {"busy": 1, "send": 10}, solver=solver)
    assert result.input.step_us == result.output.step_us == 8 + 10 * transfers
    assert result.lower_bound_us <= result.output.step_us


@pytest.mark.parametrize(
    ("validation", "cause"),
    [
        ('"sometimes"', 'must be "invalid" or ranges'),
        ('""', 'must be "invalid" or ranges'),
        ("{{1,2,3}}", 'must be "invalid" or ranges'),
        ("{{-1,2}}", 'must be "invalid" or ranges'),
        ("{{0,1},{2,3}}", "has 2 ranges for 1 source-target pairs"),
    ],
)
def test_a_malformed_validation_is_an_error(validation, cause):
    with pytest.raises(InputError, match=rf"tiny.hlo:\d+: send: _xla_send_recv_validation {cause}"):
        autoreorder.analyze(loop(validation))


def test_the_price_follows_the_pairs():
    def step_us(pairs):
        text = tiny.text(RING.replace("{{0,1}}", pairs)).replace("partitions=2", "partitions=16")
        return autoreorder.analyze(tiny.parse_module(text.replace("[20,25]", "[8192,8192]"))).exposed_us

    assert step_us("{{0,8}}") > 3 * step_us("{{0,1}}") > 0  # InfiniBand against NVLink


STATE = f"({SENDING}, A, A)"
PIPELINED_BODY = f"""
  body {{
    state = {STATE} parameter(0)
    pending = {SENDING} get-tuple-element(state), index=0
    x = A get-tuple-element(state), index=1
    done = {RECEIVED} recv-done(pending), channel_id=1
    arrived = A get-tuple-element(done), index=0
    use = A work(arrived)
    busy = A work(x)
    ready = token[] after-all()
    recv = {SENDING} recv(ready), {settings()}
    ROOT next = {STATE} tuple(recv, busy, use)
  }}
  more {{
    tested = {STATE} parameter(0)
    ROOT go = pred[] constant(true)
  }}"""
PIPELINED = f"""
  a = A parameter(0)
  b = A parameter(1)
  first.ready = token[] after-all()
  first = {SENDING} recv(first.ready), {settings()}
  init = {STATE} tuple(first, a, b)
  ROOT loop = {STATE} while(init), condition=more, body=body, trips=4
  left = {SENDING} get-tuple-element(loop), index=0
  last = {RECEIVED} recv-done(left), channel_id=1"""


@tiny.EACH_SOLVER
def test_a_pipelined_recv_starts_once_its_buffer_has_been_read(solver):
    """`use` reads what the next recv overwrites, so only `busy` can hide: 3 + 10 a trip, not 10."""
    source = tiny.module(PIPELINED, PIPELINED_BODY)
    result = tiny.optimize(source, {"first": 10, "recv": 10, "use": 3, "busy": 7}, solver=solver)
    assert (result.input.step_us, result.output.step_us) == (10 + 4 * 20, 10 + 4 * 13)
    assert [name for name in tiny.names(result.module, "body") if name != "ready"] == ["done", "use", "recv", "busy"]
