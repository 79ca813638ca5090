import threading

import pytest

from autoreorder.figures import FrontierPoint
from autoreorder.search.frontier import _apart
from tests import tiny
from tests.report.explain import samples
from tests.report.explain.samples import printed, printed_json

# Two stages in turn, 36 us in all. One at a time, the first's arrays take 1.5 kB and the second's 2 kB. Hiding the
# first transfer holds two at once, 3 kB, and saves 10 us. Hiding the second takes 4 kB, and saves 5 us more.
STAGES = samples.Sample(
    """
    p = u16[30,25]{1,0} parameter(0)
    q = u16[40,25]{1,0} parameter(1)
    side = u16[30,25]{1,0} work(p)
    side_sum = u16[] work(side)
    move = u16[30,25]{1,0} gather(p)
    move_sum = u16[] work(move)
    half = u16[] work(side_sum, move_sum)
    wide = u16[40,25]{1,0} work(half)
    wide_sum = u16[] work(wide)
    far = u16[40,25]{1,0} gather(q), control-predecessors={half}
    far_sum = u16[] work(far)
    ROOT join = u16[] work(wide_sum, far_sum)
    """,
    {"side": 10, "move": 10, "wide": 5, "far": 5}
    | dict.fromkeys(["side_sum", "move_sum", "half", "wide_sum", "far_sum", "join"], 1),
)


@pytest.mark.parametrize("flags", [[], ["--memory-limit", "none"], ["--minimize", "memory"]])
def test_every_point_is_had_with_its_memory_limit(tmp_path, capsys, flags):
    command = "optimize", *STAGES.save(tmp_path), "--effort", "low"
    points = printed_json(capsys, *command, *flags, "--frontier")["frontier"]
    assert [(point["live_bytes"] // 1000, point["step_us"]) for point in points] == [(2, 36), (3, 26), (4, 21)]
    for point in points:
        limit = point.pop("memory_limit")
        assert printed_json(capsys, *command, "--memory-limit", limit)["output"] == point


def test_a_limit_in_gigabytes_is_spelled_with_its_unit(tmp_path, capsys):
    large = STAGES._replace(entry=STAGES.entry.replace(",25]", ",25000000]"))
    command = "optimize", *large.save(tmp_path), "--effort", "low"
    middle = printed_json(capsys, *command, "--frontier")["frontier"][1]
    assert middle["memory_limit"].endswith("GB")
    assert printed_json(capsys, *command, "--memory-limit", middle["memory_limit"])["output"]["step_us"] == 26


def test_the_curve_is_in_the_table_and_the_page(tmp_path, capsys):
    page = tmp_path / "step.html"
    text = printed(capsys, "optimize", *samples.MEMORY.save(tmp_path), "--frontier", "--report", page)
    rows = [line.split() for line in text.split("--memory-limit")[1].split("\n\n")[0].splitlines()[1:]]
    assert rows == [
        ["1282", "1.28", "kB", "23.0", "us", "this", "result"],
        ["none", "2.56", "kB", "+99.8%", "13.0", "us", "-43.5%"],
    ]
    assert "--memory-limit none, 2.56 kB, 13.0 us" in page.read_text(encoding="utf-8")


def test_of_two_points_with_all_but_the_same_peak_the_slower_is_dropped_unless_it_is_the_result():
    slow, fast = FrontierPoint(30, 0, 2_000_100, "2000100"), FrontierPoint(20, 0, 2_000_600, "none")
    assert _apart((slow, fast), fast) == (fast,)
    assert _apart((slow, fast), slow) == (slow, fast)


def test_with_nothing_to_trade_there_is_one_point(tmp_path, capsys):
    points = printed_json(capsys, "optimize", *samples.CHAIN.save(tmp_path), "--frontier")["frontier"]
    assert [(point["step_us"], point["temporary_bytes"]) for point in points] == [(21, 1024 + 1000)]


def test_a_stop_keeps_only_finished_points():
    stop = threading.Event()

    def stop_after_the_second_search(share):
        if share > 1 / 9:
            stop.set()

    options = {"memory_limit": 4000, "frontier": True, "stop": stop, "progress": stop_after_the_second_search}
    result = tiny.optimize(tiny.module(STAGES.entry), STAGES.costs, **options)
    assert [(point.memory_limit, point.step_us) for point in result.frontier] == [("4000", 26), ("none", 21)]
