import pytest

from tests import tiny
from tests.report.explain import samples
from tests.report.explain.samples import printed_json

STUCK = "Only another sharding, pipelining or a faster link can remove 10.0 us of waiting."
AT_BOUND = "No order can make this step faster: the input is at the lower bound."


@pytest.fixture
def analyze(tmp_path, capsys):
    return lambda sample, *flags: printed_json(capsys, "analyze", *sample.save(tmp_path), *flags)


@pytest.mark.parametrize(
    ("sample", "reason", "detail"),
    [
        (samples.POOR_ORDER, "poor order", "side could run beside it"),
        (samples.CHAIN, "nothing independent to run", "the work left either feeds it or needs its result"),
        (samples.SATURATED, "network saturated", "it follows first, which occupies its stream (network)"),
        (samples.SCARCE, "too little work to hide all", "side could run beside it, but it already hides first"),
        (samples.MEMORY, "memory limit", "side could run beside it with more memory"),
        (samples.CONTROL_EDGE, "control edge or hazard", "a control edge keeps move before side"),
        (samples.HAZARD, "control edge or hazard", "a buffer hazard keeps move before side"),
        (samples.GROUP, "scheduling group", "group 4 does not admit side"),
    ],
)
def test_each_reason_is_named(analyze, sample, reason, detail):
    found = analyze(sample)
    assert [(w["name"], w["cost_us"], w["reason"], w["detail"]) for w in found["waits"]] == [
        ("move", 10, reason, detail)
    ]
    assert found["exposed_us_by_reason"] == {reason: 10}


@pytest.mark.parametrize(
    ("sample", "flags"), [(samples.MEMORY, ["--memory-limit", "none"]), (samples.GROUP, ["--ignore-groups"])]
)
def test_with_the_obstacle_lifted_the_order_is_to_blame(analyze, sample, flags):
    assert analyze(sample, *flags)["exposed_us_by_reason"] == {"poor order": 10}


def test_where_memory_is_the_aim_it_is_to_blame_for_the_waits_that_it_costs():
    module, costs = tiny.module(samples.MEMORY.entry), samples.MEMORY.costs
    result = tiny.optimize(module, costs, minimize="memory", memory_limit="none")
    assert [wait.shares_us for wait in result.waits] == [{"memory limit": 10}]


def test_a_collective_that_is_kept_synchronous():
    result = tiny.optimize(tiny.module(samples.POOR_ORDER.entry), samples.POOR_ORDER.costs, force_sync=["all-to-all"])
    assert [wait.shares_us for wait in result.waits] == [{"kept synchronous": 10}]


def test_a_wait_is_shared_among_its_reasons(analyze):
    (wait,) = analyze(samples.POOR_ORDER._replace(costs={"move": 10, "side": 3, "join": 1}))["waits"]
    assert wait["shares_us"] == {"poor order": 3, "nothing independent to run": 7}
    assert wait["reason"] == "nothing independent to run"


def test_one_kernel_is_offered_to_one_wait_only(analyze):
    entry = samples.POOR_ORDER.entry.replace("side = ", "again = A gather(p)\nside = ").replace(
        "(move,", "(move, again,"
    )
    found = analyze(samples.Sample(entry, samples.POOR_ORDER.costs | {"again": 10}), "--memory-limit", "none")
    assert (found["exposed_us"], found["exposed_us_by_reason"]["poor order"]) == (20, 10)


def test_a_slowed_kernel_hides_more_than_its_own_time(tmp_path, capsys):
    # At 1.5 and 1, the 4 us of `side` last 6. They hide 6 us of the wait, and the step gains 4.
    arguments = samples.POOR_ORDER._replace(costs={"move": 10, "side": 4, "join": 1}).save(tmp_path)
    arguments[-1] = "1.5,1"
    (wait,) = printed_json(capsys, "analyze", *arguments)["waits"]
    assert wait["shares_us"] == pytest.approx({"poor order": 6, "nothing independent to run": 4}, abs=0.01)
    assert wait["saving_us"] == pytest.approx(10 * 4 / 6)
    after = printed_json(capsys, "optimize", *arguments)["output"]
    assert (after["step_us"], after["overlap_us"], after["exposed_us"]) == (11, 2, 4)


def test_the_time_lost_to_overlap_counts_in_every_trip(tmp_path, capsys):
    # A trip's `inner` runs for 4 us beside `side`, which meanwhile does 4 / 1.6 us of its work.
    arguments = [*samples.LOOP.save(tmp_path)[:-1], "1.6,1"]
    rows = [" ".join(line.split()) for line in samples.printed(capsys, "optimize", *arguments).splitlines()]
    assert rows[3:7] == [
        "Step time 67.0 us 54.5 us -18.7%",
        "Kernels alone 37.0 us 37.0 us",
        "Lost to overlap 0.0 us 7.5 us",
        "Exposed communication 30.0 us 10.0 us -66.7%",
    ]


def test_trip_counts_rank_a_short_wait_in_a_loop_first(analyze):
    found = analyze(samples.LOOP)
    ranked = [(w["name"], w["computation"], w["runs"], w["cost_us"]) for w in found["waits"]]
    assert ranked == [("inner", "layer", 5, 20), ("outer", "main", 1, 10)]
    assert found["exposed_us"] == 30


def test_a_wait_describes_its_transfer(analyze):
    (wait,) = analyze(samples.POOR_ORDER)["waits"]
    assert (wait["kind"], wait["size_bytes"], wait["group"]) == ("all-to-all", 1000, "1 group of 2, inside a node")
    assert (wait["limiting_link"], wait["source"], wait["op_name"]) == (
        "latency",
        "lib/model.py:7",
        "jit(step)/shuffle",
    )


@pytest.mark.parametrize(
    ("sample", "verdict"),
    [
        (samples.POOR_ORDER, "Reordering can gain at most 47.6% (10.0 us)."),
        (samples.CHAIN, f"{AT_BOUND} {STUCK}"),
        (samples.SATURATED, f"{AT_BOUND} {STUCK}"),
        (samples.LOOP, f"Reordering can gain at most 29.9% (20.0 us). {STUCK}"),
        (samples.HAZARD, f"{AT_BOUND} Control edges and hazards account for 10.0 us: no order may break them."),
        (
            samples.MEMORY,
            "Reordering can gain at most 43.5% (10.0 us). "
            "The memory limit accounts for 10.0 us: see `optimize --frontier`.",
        ),
    ],
)
def test_verdicts(analyze, sample, verdict):
    assert analyze(sample)["verdict"] == verdict


def test_the_peak_lists_the_buffers_of_a_loop_and_of_its_caller(analyze):
    found = analyze(samples.LOOP)
    peak = found["peak"]
    assert (peak["instruction"], peak["computation"], found["live_bytes"]) == ("side", "layer", 3000)
    listed = {(each["name"], each["computation"], each["size_bytes"], each["last_user"]) for each in peak["buffers"]}
    assert listed == {
        ("seed", "main", 1000, "outer"),
        ("inner", "layer", 1000, "join"),
        ("side", "layer", 1000, "join"),
    }


def test_the_parts_of_a_real_dump_add_up(capsys):
    found = printed_json(capsys, "analyze", samples.REAL_DUMP)
    costs, by_reason = [wait["cost_us"] for wait in found["waits"]], found["exposed_us_by_reason"]
    assert costs == sorted(costs, reverse=True)
    assert sum(costs) == pytest.approx(found["exposed_us"]) == sum(by_reason.values())
    saved_us = sum(w["shares_us"].get("poor order", 0) * w["saving_us"] / w["cost_us"] for w in found["waits"])
    assert 0 < saved_us <= found["step_us"] - found["lower_bound_us"] + 0.001
    for term in ("mesh_axis", "model_pass", "layer"):
        assert sum(found[f"exposed_us_by_{term}"].values()) == pytest.approx(found["exposed_us"])
        assert sum(found["peak"][f"bytes_by_{term}"].values()) == pytest.approx(found["live_bytes"])
    assert set(found["exposed_us_by_mesh_axis"]) == {"f", "t"}
    assert sum(each["size_bytes"] for each in found["peak"]["buffers"]) == found["live_bytes"]
    assert all("models.py:" in wait["source"] for wait in found["waits"][:10])
