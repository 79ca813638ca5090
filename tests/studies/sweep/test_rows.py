"""What a sweep computes, saves and redoes. The points run in this process."""

import lzma
import re
import shlex

import pytest

from autoreorder import api, cli, search
from autoreorder.figures import Figures
from autoreorder.studies import runner
from autoreorder.studies.rows import Priced, Row
from autoreorder.studies.sweep.curves import curves
from tests.manual import REPOSITORY, examples, manual
from tests.report.explain import samples
from tests.report.explain.samples import printed
from tests.studies.sweep.support import STEP, TWO_NODES, arguments, column, read_rows, run_in_this_process, sweep

NICS = "--vary", "nic_gbit_per_gpu=100,400,1600"


@pytest.fixture(autouse=True)
def jobs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return run_in_this_process(monkeypatch)


def test_kernels_are_kept_and_the_transfer_is_repriced(tmp_path, capsys):
    rows = sweep("rows.csv", *arguments(tmp_path), "--vary", "nic_gbit_per_gpu=50,100,400,800,1600")
    transfers = column(rows, "input_exposed_us")
    assert transfers == sorted(set(transfers), reverse=True)
    assert 8000 < transfers[0] < 16000  # half of 100 MB at 50 Gbit/s, and the link's losses
    assert column(rows, "input_step_us") == pytest.approx([us + 2100 for us in transfers])
    assert column(rows, "output_step_us") == pytest.approx([max(us, 2000) + 100 for us in transfers])
    assert column(rows, "output_exposed_us") == pytest.approx([max(us - 2000, 0) for us in transfers])
    assert column(rows, "lower_bound_us") == column(rows, "output_step_us")
    assert column(rows, "output_temporary_bytes") == [200e6 + 512] * 5  # with the two tables of a start
    text = capsys.readouterr().out
    assert re.search("nic_gbit_per_gpu +stops mattering above 400", text)
    assert "A dump fixes the device count and the sharding." in text
    assert (tmp_path / "rows.html").read_text(encoding="utf-8").count('<i class="ring"') == 1


@pytest.mark.parametrize(
    ("flags", "kernels_us"),
    [([], [2100, 1050]), (["--keep-kernel-times"], [2100, 2100]), (["--profile-cluster", "fast.toml"], [4200, 2100])],
)
def test_kernels_are_rescaled_to_a_memory_twice_as_fast(tmp_path, flags, kernels_us):
    adding = STEP._replace(entry=STEP.entry.replace("work(p)", "negate(p)").replace("work(move", "add(move"))
    given = arguments(tmp_path, adding)
    for name, rate in (("pair", 100), ("fast", 200)):
        (tmp_path / f"{name}.toml").write_text(f"{TWO_NODES}hbm_gb_per_s = {rate}")
    rows = sweep("rows.csv", *given, "--vary", "hbm_gb_per_s=100,200", *flags)
    busy = [float(row["input_step_us"]) - float(row["input_exposed_us"]) for row in rows]
    assert busy == pytest.approx(kernels_us, rel=0.01)


def test_every_axis_is_crossed_and_each_module_is_read_once(tmp_path, monkeypatch):
    read, load = [], api.load
    monkeypatch.setattr(api, "load", lambda path: read.append(path) or load(path))
    modules = [samples.CHAIN.save(tmp_path, "a")[0], samples.MEMORY.save(tmp_path, "b")[0]]
    axes = "--cluster dgx-h100 --cluster aws-p5 --vary gpu=a100,b200 --memory-limit input,none"
    rows = sweep("rows.csv", *modules, *axes.split())
    assert [tuple(row.values())[:4] for row in rows] == [
        (module, cluster, gpu, limit)
        for module in ("a.hlo", "b.hlo")
        for cluster in ("dgx-h100", "aws-p5")
        for gpu in ("A100", "B200")
        for limit in ("input", "none")
    ]
    assert read == modules


def test_a_proto_gives_the_rows_of_its_text(tmp_path):
    stem = REPOSITORY / "tests/hlo/dumps/jax0.11.2_gpu_control"
    (tmp_path / "step.pb").write_bytes(lzma.decompress(stem.with_name(f"{stem.name}.hlo.pb.xz").read_bytes()))
    proto, text = sweep("rows.csv", "step.pb", f"{stem}.txt.xz", "--effort", "low")
    assert proto | {"module": ""} == text | {"module": "", "error": ""}


def test_a_row_does_not_depend_on_the_other_points(tmp_path):
    given = arguments(tmp_path)
    assert sweep("one.csv", *given, "--vary", "nic_gbit_per_gpu=100") == sweep("all.csv", *given, *NICS)[:1]


def test_points_start_from_the_unvaried_clusters_order(tmp_path, monkeypatch):
    starts, optimize = [], search.run

    def noting(*given, warm_start):
        starts.append(warm_start is not None)
        return optimize(*given, warm_start=warm_start)

    monkeypatch.setattr(search, "run", noting)
    sweep("rows.csv", *arguments(tmp_path), *NICS)
    assert starts == [False, True, True]


@pytest.mark.parametrize(
    ("file", "old", "new", "flags", "redone"),
    [
        ("step.hlo", "", "", NICS, 0),
        ("step.hlo", "", "", ["--vary", "nic_gbit_per_gpu=100,200,400"], 1),
        ("step.hlo", "", "", [*NICS, "--memory-limit", "input,none"], 3),
        ("step.hlo", "2000,", "4000,", NICS, 3),
        ("step.pbtxt", "2000", "3000", NICS, 3),
        ("pair.toml", "node = 1", "node = 1\nnic_latency_us = 50", NICS, 3),
        ("pair.toml", "node = 1", "node = 1  # a remark", NICS, 0),
    ],
)
def test_only_what_is_new_or_changed_is_redone(tmp_path, jobs, file, old, new, flags, redone):
    given = arguments(tmp_path)
    sweep("rows.csv", *given, *NICS)
    jobs.clear()
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    resumed = sweep("rows.csv", *given, *flags)
    assert len(jobs) == redone
    assert resumed == sweep("fresh.csv", *given, *flags)


def test_another_effort_or_other_code_redoes_a_point(tmp_path, jobs, monkeypatch):
    given = arguments(tmp_path)
    sweep("rows.csv", *given)
    sweep("rows.csv", *given[:-1], "normal")
    monkeypatch.setattr(runner, "code_digest", lambda: "edited, at the same version")
    sweep("rows.csv", *given)
    assert len(jobs) == 3


@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda _: b""])
def test_a_damaged_point_is_redone(tmp_path, jobs, damage):
    given = arguments(tmp_path)
    rows = sweep("rows.csv", *given, *NICS)
    saved = min((tmp_path / "rows.points").iterdir())
    saved.write_bytes(damage(saved.read_bytes()))
    assert sweep("rows.csv", *given, *NICS) == rows
    assert len(jobs) == 4


def test_a_failed_point_is_a_row(tmp_path, capsys):
    failed, passed = sweep("rows.csv", *arguments(tmp_path), "--memory-limit", "1MB", "--memory-limit", "1GB")
    assert failed["error"].startswith("step.hlo: no order was found within the memory limit of 1.00 MB")
    assert (failed["input_step_us"], failed["output_step_us"]) == (passed["input_step_us"], "")
    assert (passed["output_step_us"], passed["error"]) == ("2100", "")
    assert "warning: memory_limit=1MB: step.hlo: no order" in capsys.readouterr().err


def test_a_crash_is_a_row_and_is_tried_again_next_time(tmp_path, monkeypatch):
    def crash(*_, **__):
        raise MemoryError("too large")

    given = arguments(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(search, "run", crash)
        errors = [row["error"] for row in sweep("rows.csv", *given, *NICS, status=1)]
    follower = "the point it starts from failed: MemoryError: too large"
    assert errors == [follower, "MemoryError: too large", follower]
    assert [row["error"] for row in sweep("rows.csv", *given, *NICS)] == [""] * 3


def test_someone_elses_page_is_not_replaced(tmp_path, capsys):
    (tmp_path / "rows.html").write_text("mine")
    assert cli.run(["sweep", *arguments(tmp_path), "-o", "rows.csv"]) == 2
    assert "is not a sweep's page" in capsys.readouterr().err
    assert (tmp_path / "rows.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("steps_us", "finding"),
    [
        ((200, 150, 101, 100), "stops mattering above 3"),
        ((100, 102, 103, 200), "stops mattering below 2"),
        ((400, 300, 200, 100), "matters throughout this range"),
        ((101, 100, 101, 100), "does not matter in this range"),
    ],
)
def test_where_a_key_stops_mattering(steps_us, finding):
    rows = [Row({"key": at}, Priced(output=Figures(us, 0, 0))) for at, us in enumerate(steps_us, 1)]
    assert [curve.finding for curve in curves(rows, "key")] == [finding]


def test_the_manuals_examples(tmp_path, capsys):
    STEP.save(tmp_path)
    (tmp_path / "study.toml").write_text(*examples("tune.md", "toml"))
    lines = "".join(examples("tune.md", "sh")).splitlines()
    commands = [
        shlex.split(line)[1:] for line in lines if line.startswith("autoreorder sweep") and "--scheduler" not in line
    ]
    for command in commands:
        printed(capsys, *command)
    tables = [read_rows(command[-1]) for command in commands]
    assert [len(rows) for rows in tables] == [4, 24, 12]
    assert not any(row["error"] for rows in tables for row in rows)
    assert set(tables[0][0]) <= set(re.findall(r"`(\w+)`", manual("tune.md")))
    assert tables[0][0]["format_version"] == "1"


def test_options_come_from_the_file_or_from_flags_and_are_in_the_key(tmp_path, jobs):
    (tmp_path / "study.toml").write_text('overlap = [2, 1]\nrewrite = "all"\nmax-slowdown = "1%"')
    given = *arguments(tmp_path), "--vary", "nic_gbit_per_gpu=100"
    (slowed,) = sweep("rows.csv", "study.toml", *given)
    (free,) = sweep("rows.csv", "study.toml", *given, "--overlap", "free")
    chosen = [(job.target.overlap, job.goal.max_slowdown, job.anchor) for job in jobs]
    assert chosen == [((2, 1), 0.01, None), ((1, 1), 0.01, None)]
    assert jobs[0].goal.rewrite[:2] == ("offload", "recompute")
    assert free["output_step_us"] == slowed["output_step_us"]  # at half speed too, the kernel ends before the transfer
    assert float(slowed["output_exposed_us"]) < float(free["output_exposed_us"])
