import json
import re
import shlex

import pytest

from autoreorder.report.chart import Dot, Polyline, Titles, line_charts
from autoreorder.report.terminal import format_result
from tests.manual import examples, manual
from tests.report.explain import samples
from tests.report.explain.samples import printed, printed_json
from tests.search.test_rewrite_option import idle, smallest


def slices(path, process):
    events = [each for each in json.loads(path.read_text())["traceEvents"] if each["pid"] == process]
    threads = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    return {(threads[e["tid"]], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"}


def test_the_trace_has_a_process_for_each_order(tmp_path, capsys):
    trace = tmp_path / "step.json"
    printed(capsys, "optimize", *samples.POOR_ORDER.save(tmp_path), "--trace", trace)
    move = "network", "move", 0, 10
    waited = "exposed waits", "move", 0, 10
    assert slices(trace, 1) == {move, waited, ("compute", "side", 10, 10), ("compute", "join", 20, 1)}
    assert slices(trace, 2) == {move, ("compute", "side", 0, 10), ("compute", "join", 10, 1)}
    counters = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "C" and e["pid"] == 1]
    assert [(each["ts"], each["args"]["bytes"]) for each in counters] == [(0, 1000), (10, 2000)]


def test_the_trace_nests_a_loops_first_trip(tmp_path, capsys):
    printed(capsys, "analyze", *samples.LOOP.save(tmp_path), "--trace", tmp_path / "step.json")
    expected = {("compute", "loop", 1, 55), ("network", "inner", 1, 4), ("compute", "side", 5, 6)}
    assert expected < slices(tmp_path / "step.json", 1)


def test_minimizing_memory_shows_its_bound(tmp_path, capsys):
    command = "optimize", *samples.CHAIN.save(tmp_path), "--jax-version", "0.12.1"
    assert printed_json(capsys, *command)["lower_bound_bytes"] is None
    assert "Lower bound on memory" not in printed(capsys, *command)
    assert printed_json(capsys, *command, "--minimize", "memory")["lower_bound_bytes"] == 1000
    text = printed(capsys, *command, "--minimize", "memory")
    assert re.search(r"Lower bound on memory +1.00 kB +gap 0.00%", text)
    assert "No order, however slow, needs less memory than this one." in text


def test_the_bound_on_memory_may_need_a_slower_order(tmp_path, capsys):
    overlapped = tmp_path / "overlapped.hlo"
    module, *profile = samples.MEMORY.save(tmp_path)
    printed(capsys, "optimize", module, *profile, "--memory-limit", "none", "-o", overlapped)
    text = printed(capsys, "optimize", overlapped, *profile, "--minimize", "memory")
    assert "No order, however slow, needs less memory than 1.00 kB." in text


def test_top_limits_the_lists(tmp_path, capsys):
    text = printed(capsys, "analyze", *samples.LOOP.save(tmp_path), "--top", 1)
    assert "The costliest 1 of 2 waits" in text
    assert re.search(r"2.00 kB +2 more", text)


def test_rewrites_are_printed():
    text = " ".join(format_result(smallest(idle())).split())
    assert "Temporaries on the host 0 B 50.00 MB" in text
    assert re.search(r"Takes in each step offload 1 50.00 MB 2.0\d ms of the host link", text)
    assert "The largest Rewrite Size Source kept offload 50.00 MB model.py:7" in text


def test_an_exported_profile_gives_the_same_step(tmp_path, capsys):
    module, exported = samples.LOOP.save(tmp_path)[0], tmp_path / "ours.pbtxt"
    modelled = printed_json(capsys, "analyze", module, "--export-profile", exported)
    profiled = printed_json(capsys, "analyze", module, "--profile", exported, "--cluster", "pcie-box")
    assert profiled["step_us"] == modelled["step_us"]


@pytest.mark.parametrize(
    ("heights", "ticks"),
    [((100, 140), ["100", "110", "120", "130", "140"]), ((110, 2100), ["100", "200", "500", "1,000", "2,000"])],
)
def test_a_wide_range_gets_a_logarithmic_axis(heights, ticks):
    (chart,) = line_charts([Polyline("", [Dot(x, y, "") for x, y in enumerate(heights)])], Titles("x", "ms"), [0, 1])
    assert re.findall(r">([^<]+)</text>", chart) == ["0", "1", *ticks]


def test_the_manuals_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    samples.SCANNED.save(tmp_path)
    for line in "".join(examples("explain.md", "sh")).splitlines():
        printed(capsys, *shlex.split(line, comments=True)[1:])
    for session in examples("explain.md", "console"):
        command, _, expected = session.partition("\n")
        assert printed(capsys, *command.split()[2:]) == expected


def keys(value):
    if isinstance(value, list):
        return {key for each in value for key in keys(each)}
    if not isinstance(value, dict):
        return set()
    by_name = re.compile(r"_by_(?!reason)|^layers$")  # their keys are the user's
    return {*value, *keys([each for key, each in value.items() if not by_name.search(key)])}


def test_the_manual_has_every_key_of_the_json(tmp_path, capsys):
    arguments = samples.LOOP.save(tmp_path)
    outputs = [printed_json(capsys, "analyze", *arguments), printed_json(capsys, "optimize", *arguments, "--frontier")]
    outputs.append(json.loads(smallest(idle()).to_json()))
    assert keys(outputs) - set(re.findall(r"[`.]([\w ]+)(?=`)", manual("explain.md"))) == set()
    assert [each["version"] for each in outputs] == [1, 1, 1]


@pytest.mark.parametrize(("rewrite", "is_said"), [("all", True), ("none", False)])
def test_it_is_said_when_rewrites_were_allowed_and_none_was_made(tmp_path, capsys, rewrite, is_said):
    text = printed(capsys, "optimize", *samples.CHAIN.save(tmp_path), "--rewrite", rewrite)
    assert ("No rewrite was found to help." in text) == is_said
