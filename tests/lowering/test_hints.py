import pytest

import autoreorder
from autoreorder import InputError, NoLegalOrderError
from tests import tiny

EARLIEST, LATEST = ", schedule=SCHEDULE_EARLIEST", ", schedule=SCHEDULE_LATEST"


def early(hint):
    """`hinted` could hide behind `sent`, but not if it must directly follow `made`."""
    return tiny.module(f"""
        x = A parameter(0)
        made = A work(x)
        hinted = A work(made){hint}
        sent = A gather(made)
        ROOT out = (A, A) tuple(hinted, sent)""")


def late(hint):
    """`hinted` could hide behind `sent`, but not if it must directly precede `user`."""
    return tiny.module(f"""
        x = A parameter(0)
        sent = A gather(x)
        hinted = A work(x){hint}
        ROOT user = A work(hinted, sent)""")


COSTS = {"made": 1, "user": 1, "hinted": 10, "sent": 10}


@tiny.EACH_SOLVER
@pytest.mark.parametrize(("build", "hint"), [(early, EARLIEST), (late, LATEST)], ids=["earliest", "latest"])
def test_a_hint_holds_although_it_costs_time(build, hint, solver):
    assert tiny.best_us(build(hint), COSTS, solver=solver) == 21
    assert tiny.best_us(build(""), COSTS, solver=solver) == 11


def test_check_names_the_hint():
    assert tiny.faults(early(EARLIEST), "made sent hinted") == [
        "hinted is not where schedule=SCHEDULE_EARLIEST puts it"
    ]
    assert tiny.faults(late(LATEST), "hinted sent user") == ["hinted is not where schedule=SCHEDULE_LATEST puts it"]


@tiny.EACH_SOLVER
def test_control_edges_are_anchors_too(solver):
    source = tiny.module(f"""
        x = A parameter(0)
        last = A work(x){LATEST}
        a = A work(x)
        b = A work(a)
        c = A work(b), after=last
        first = A work(x){EARLIEST}, after=a
        ROOT out = (A, A, A) tuple(first, last, c)""")
    assert tiny.names(tiny.optimize(source, {"a": 1}, solver=solver).module) == ["a", "first", "b", "last", "c"]


@tiny.EACH_SOLVER
def test_hints_that_compete_keep_their_input_order(solver):
    source = tiny.module(f"""
        x = A parameter(0)
        made = A work(x)
        other = A work(made)
        one = A work(made){EARLIEST}
        two = A work(made){EARLIEST}
        ROOT out = (A, A, A) tuple(other, one, two)""")
    assert tiny.names(tiny.optimize(source, COSTS, solver=solver).module) == ["made", "one", "two", "other"]
    assert tiny.faults(source, "made two one other") != []


def test_as_in_xla_a_call_with_no_anchor_is_not_moved():
    source = tiny.module(f"""
        x = A parameter(0)
        unused = A work(x){LATEST}
        ROOT made = A work(x)
        sourceless = A work(){EARLIEST}""")
    assert tiny.names(tiny.optimize(source, COSTS).module) == ["unused", "made", "sourceless"]


# As written, at most two arrays are alive at once. Hoisted, `hinted` lives beside `a` and `b`.
UNDONE = f"""
  x = A parameter(0)
  a = A work(x)
  b = A work(a)
  c = u8[] work(b)
  hinted = A work(x){EARLIEST}
  ROOT out = A work(hinted, c)"""


@tiny.EACH_SOLVER
def test_the_baseline_and_the_default_limit_come_from_the_input_with_its_hints_applied(solver):
    source = tiny.module(UNDONE)
    assert autoreorder.analyze(source).live_bytes == 2000
    result = tiny.optimize(source, {"a": 1}, solver=solver, memory_limit="input")
    assert result.input.live_bytes == result.output.live_bytes == 3000
    assert result.input.temporary_bytes == result.memory_limit_bytes == result.output.temporary_bytes
    assert tiny.names(result.module)[0] == "hinted"


@tiny.EACH_SOLVER
def test_a_hint_counts_against_the_memory_limit(solver):
    """The result has room for one of the arrays."""
    given = {"solver": solver, "jax_version": "0.12.1"}
    with pytest.raises(NoLegalOrderError, match="2,049 bytes"):
        tiny.optimize(tiny.module(UNDONE), {"a": 1}, memory_limit=2000, **given)
    free = tiny.optimize(tiny.module(UNDONE.replace(EARLIEST, "")), {"a": 1}, memory_limit=2000, **given)
    assert free.output.live_bytes == 2000


SOON = [', backend_config={"force_earliest_schedule":true}', ', frontend_attributes={scheduler_hint="force_delay"}']


@tiny.EACH_SOLVER
@pytest.mark.parametrize("leaning", SOON, ids=["force_earliest_schedule", "force_delay"])
def test_a_leaning_only_breaks_ties(leaning, solver):
    assert tiny.best_us(early(leaning), COSTS, solver=solver) == 11
    tied = f"\n x = A parameter(0)\n a = A work(x)\n b = A work(x){leaning}\n ROOT out = (A, A) tuple(a, b)"
    assert tiny.names(tiny.optimize(tiny.module(tied), {"a": 1}, solver=solver).module) == ["b", "a"]


@tiny.EACH_SOLVER
def test_force_early_means_late_as_it_does_in_xla(solver):
    source = tiny.module("""
        x = A parameter(0)
        a = A work(x), frontend_attributes={scheduler_hint="force_early"}
        b = A work(x)
        ROOT out = (A, A) tuple(a, b)""")
    assert tiny.names(tiny.optimize(source, {"a": 1}, solver=solver).module) == ["b", "a"]


def timed(nanoseconds):
    return tiny.module(f"""
        x = A parameter(0)
        sent = A gather(x), frontend_attributes={{latency_metadata="30000"}}
        busy = A work(x), frontend_attributes={{latency_metadata="{nanoseconds}"}}
        ROOT out = (A, A) tuple(sent, busy)""")


@tiny.EACH_SOLVER
def test_latency_metadata_is_a_duration_in_nanoseconds(solver):
    result = autoreorder.optimize(timed(12_500), solver=solver, effort="low", overlap="free")
    assert (result.input.step_us, result.output.step_us) == (42.5, 30)
    assert autoreorder.analyze(result.module, overlap="free").step_us == 30


def test_a_profile_outranks_latency_metadata():
    assert tiny.analyze(timed(12_500), {"busy": 1}).step_us == 31


@pytest.mark.parametrize("value", ["-5", "soon", "1e3", ""])
def test_a_malformed_latency_is_an_error(value):
    with pytest.raises(InputError, match="busy: latency_metadata must be a whole number of nanoseconds"):
        autoreorder.analyze(timed(value))


def test_check_and_the_search_agree_on_a_hint_before_a_stream_call_that_shares_an_addend():
    source = tiny.module(
        f"""
        x = A parameter(0)
        hinted = A work(x){LATEST}
        gemm = A custom-call(x, x, hinted), custom_call_target="__cublas$lt$matmul", backend_config={{"beta":1}}
        side = A call(hinted), to_apply=f, frontend_attributes={{_xla_stream_annotation="1"}}
        ROOT out = (A, A) tuple(gemm, side)""",
        "f {\n given = A parameter(0)\n ROOT inner = A work(given)\n}",
    )
    assert tiny.best_us(source, {"hinted": 1, "gemm": 10, "inner": 10}) == 11
