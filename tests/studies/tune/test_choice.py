"""Which points are tried, how they are ranked, and what is said of them. The compiler is a formula here."""

import os
import shlex

import pytest

from autoreorder import cli
from autoreorder.studies import pools
from tests.manual import manual
from tests.studies.sweep.support import column
from tests.studies.tune.support import GATHERS, ROOM, SCATTERS, STEP, Formula, priced, tune

FIXED = "--flag", f"{GATHERS}=0"  # so that no flags are searched
BATCHES = STEP, "--vary", "batch=1,2,4,8", *FIXED
OVERLAP_LIMIT = "xla_gpu_experimental_parallel_collective_overlap_limit"


def by_batch(knobs, _flags):
    """A step takes 100 us more than its batch does. XLA's order fits up to a batch of 2, and ours up to 4."""
    batch = knobs["batch"]
    return priced(200 + 100 * batch, 100 + 100 * batch, 400 * batch, 250 * batch)


def by_flags(_knobs, flags):
    """We gain from gathers apart, large scatters and pipelining. XLA loses by pipelining, and gains from a limit."""
    gain = 100 * (flags.get(GATHERS) == "0") + 50 * (flags.get(SCATTERS) == str(256 << 20))
    pipelining = 30 * (flags.get("xla_gpu_pipeline_all_gather") == "on")
    return priced(1200 - gain + pipelining - 20 * (flags.get(OVERLAP_LIMIT) == "4"), 1000 - gain - pipelining)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "rows.csv"


def test_points_that_fit_come_first_by_tokens_a_second(output, monkeypatch, capsys):
    Formula(monkeypatch, by_batch)
    rows = tune(output, *BATCHES)
    found = [" ".join(row[name] for name in ("batch", "fits", "input_fits", "confirmed_bytes")) for row in rows]
    assert found == ["4 true false 1000", "2 true true 500", "1 true true 250", "8 false false 2000"]
    assert column(rows, "tokens_per_second")[0] == 4000 / 500e-6
    assert column(rows, "mfu")[0] == pytest.approx(8e5 / (500 * 1e4))
    assert "60.0% more tokens a second than the best that XLA reaches alone" in capsys.readouterr().out  # 2000 / 400


def scaling(knobs, _flags):
    """Each node has 8,000 tokens. A step takes 1 ms on one node and 1.25 on two, and half that on the faster GPUs."""
    us = (750 + 250 * knobs["nodes"]) / (2 if knobs["cluster"] == "dear" else 1)
    return priced(2 * us, us)


@pytest.mark.parametrize(
    ("price", "cheapest"),
    [
        (10.8, "The cheapest point is cheap, nodes=1, at 0.00100 for a million tokens"),
        (0, "The cheapest point in GPU hours is dear, nodes=1, with 2,000,000 tokens a second for each GPU"),
    ],
)
def test_more_nodes_are_the_fastest_but_not_the_cheapest(output, monkeypatch, capsys, price, cheapest):
    monkeypatch.chdir(output.parent)
    for name, base, hourly in (("cheap", "dgx-h100", 3.6), ("dear", "dgx-b200", price)):
        output.with_name(f"{name}.toml").write_text(f'extends = "{base}"\nprice_per_gpu_hour = {hourly}')
    pool = Formula(monkeypatch, scaling)
    pool.lowering = lambda _: {"argument_tokens": 5}
    machines = "--cluster", "cheap.toml", "--cluster", "dear.toml", "--nodes", 1, 2
    rows = tune(
        output, *machines, "--tokens-per-step", "1000*{gpus}", "--remat", "auto", "--", "python", "t.py", "n={nodes}"
    )
    assert [(row["cluster"], row["nodes"]) for row in rows] == [(c, n) for c in ("dear", "cheap") for n in "12"]
    assert column(rows, "tokens_per_gpu_second") == [2e6, 1.6e6, 1e6, 0.8e6]
    assert column(rows, "scaling_efficiency") == [1, 0.8, 1, 0.8]
    assert column(rows[2:], "price_per_million_tokens") == pytest.approx([0.001, 0.00125])  # a GPU second costs 0.001
    assert {task.options["remat"] for task in pool.tasks} == {"auto"}
    shown = capsys.readouterr().out
    assert "The fastest point is dear, nodes=2, with 25,600,000 tokens a second. That is 100.0% more" in shown
    assert cheapest in shown
    assert "--cluster dear.toml --only '^jit_step$' --remat auto --memory-limit device -- python t.py n=2\n" in shown


def test_without_tokens_the_shortest_step_is_first_and_a_warning_says_so(output, monkeypatch, capsys):
    Formula(monkeypatch, by_batch).lowering = lambda _: {}
    assert column(tune(output, *BATCHES), "batch") == [1, 2, 4, 8]
    assert "points are compared by step time" in capsys.readouterr().err


def test_stated_flops_go_with_the_tokens(output, monkeypatch, capsys):
    Formula(monkeypatch, by_batch)
    rows = tune(output, *BATCHES, "--model-flops", "1e5", "--tokens-per-step", 1000)
    assert column(rows, "mfu")[:2] == pytest.approx([4e5 / (500 * 1e4), 2e5 / (300 * 1e4)])
    tune(output, *BATCHES, "--model-flops", "1e5", status=2)
    assert "say with --tokens-per-step which one" in capsys.readouterr().err


def test_the_search_finds_the_best_flags_of_each_order_without_the_grid(output, monkeypatch):
    pool = Formula(monkeypatch, by_flags)
    rows = tune(output, STEP, "--nodes", 2)
    assert column(rows, "output_step_us")[0] == 1000 - 100 - 50 - 30
    assert min(column(rows, "input_step_us")) == 1200 - 100 - 50 - 20
    assert (rows[0][OVERLAP_LIMIT], rows[0]["xla_gpu_enable_while_loop_double_buffering"]) == ("1", "false")
    assert len(pool.tasks) == len(rows) < 50  # of a grid of 3 x 4 x 2 x 4 x 4 x 3 x 2


def test_flags_that_cannot_matter_are_not_tried(output, monkeypatch):
    Formula(monkeypatch, by_flags, opcodes=("fusion",))
    assert [name for name in tune(output, STEP)[0] if name.startswith("xla_gpu")] == [
        "xla_gpu_memory_limit_slop_factor"
    ]


@pytest.mark.parametrize(("waiting", "has_second_round"), [(0.009, False), (0.011, True)])
def test_a_step_that_hardly_waits_gets_no_second_round(output, monkeypatch, waiting, has_second_round):
    Formula(monkeypatch, lambda *_: priced(100, 100, waiting=waiting))
    assert any(row[GATHERS] != row[SCATTERS] for row in tune(output, STEP)) == has_second_round


def test_flags_are_searched_towards_fitting_and_then_tried_on_every_setting(output, monkeypatch):
    def price(knobs, flags):
        size = ROOM + (0 if flags.get(GATHERS) == "0" else knobs["batch"])
        return priced(100, 100, size, size)

    Formula(monkeypatch, price)
    best = tune(output, STEP, "--vary", "batch=1,2")[0]
    assert (best["batch"], best[GATHERS], best["fits"]) == ("2", "0", "true")


def test_a_policy_that_slice_fusion_undoes_is_not_overlooked(output, monkeypatch):
    def price(knobs, flags):
        saving = 300 * (flags.get("xla_gpu_enable_dynamic_slice_fusion") == "false") - 10
        us = 1000 - saving * (knobs["remat"] == "dots") - 100 * (flags.get(GATHERS) == "0")
        return priced(us, us)

    Formula(monkeypatch, price)
    best = tune(output, STEP, "--vary", "remat=full,dots")[0]
    assert (best["remat"], best["output_step_us"]) == ("dots", "610")


def test_where_nothing_fits_the_nearest_is_named(output, monkeypatch, capsys):
    Formula(monkeypatch, by_batch)
    tune(output, STEP, "--vary", "batch=8,5", *FIXED)
    shown = capsys.readouterr().out
    assert "The nearest is batch=5, all-gather-threshold=0, with 250 B too much. Try --remat auto." in shown
    assert "export" not in shown


def test_xlas_allocation_decides_whether_a_point_fits(output, monkeypatch):
    Formula(monkeypatch, lambda knobs, _: priced(2, 1, allocated_bytes=ROOM + (knobs["batch"] > 2)))
    assert [(row["batch"], row["fits"]) for row in tune(output, *BATCHES)][:3:2] == [("2", "true"), ("8", "false")]


def test_the_answer_can_be_pasted(output, monkeypatch, capsys):
    Formula(monkeypatch, lambda *_: priced(2, 1))
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=3 --xla_dump_to=dump")
    tune(output, STEP, *FIXED, "--rewrite", "all", "--overlap", "free", "--tokens-per-step", 5)
    shown = capsys.readouterr().out
    lines = shown[shown.index("# With autoreorder") :].split("\n\n")[0].splitlines()
    flags, *_, command = (shlex.split(line) for line in lines[1:])
    assert flags[1].removeprefix("XLA_FLAGS=").split()[3:] == ["--xla_gpu_autotune_level=3", f"--{GATHERS}=0"]
    assert " ".join(command) == (
        "autoreorder run --cluster dgx-h100 --only ^jit_step$ --overlap free --rewrite all --memory-limit device "
        "-- python train.py"
    )
    assert "nothing was autotuned" in shown
    assert "last digits" in shown


def test_a_step_that_cannot_be_lowered_is_one_row(output, monkeypatch):
    pool = Formula(monkeypatch, by_flags)
    pool.lowering = lambda knobs: {"error": "no such batch"} if knobs["batch"] == 3 else {}
    rows = tune(output, STEP, "--vary", "batch=3,1")
    assert [row["error"] for row in rows if row["batch"] == "3"] == [rows[-1]["error"]] == ["no such batch"]
    assert tune(output, STEP, "--vary", "batch=3", status=1)[0]["fits"] == "false"


def test_only_what_changed_is_redone(output, monkeypatch):
    pool = Formula(monkeypatch, by_batch)

    def jobs_and_compiles(*flags):
        pool.tasks.clear(), pool.compiled.clear()
        assert len(tune(output, *BATCHES[:3], "--flag", f"{GATHERS}=0,1", *flags)) == 8
        return len(pool.tasks), len(pool.compiled)

    assert [jobs_and_compiles(), jobs_and_compiles(), jobs_and_compiles("--effort", "low")] == [(8, 8), (4, 0), (8, 8)]
    usual = pool.lowering
    pool.lowering = lambda knobs: usual(knobs) | ({"digest": "edited"} if knobs["batch"] == 1 else {})
    assert jobs_and_compiles() == (5, 2)


def test_the_manual_names_every_column(output, monkeypatch):
    Formula(monkeypatch, by_batch)
    names = tune(output, *BATCHES)[0].keys() - {"batch", GATHERS}
    assert [name for name in names if f"`{name}`" not in manual("tune.md")] == []


def test_workers_are_sized_to_what_a_compile_took(output, monkeypatch):
    pool = Formula(monkeypatch, by_batch)
    tune(output, *BATCHES)
    assert (pool.worker_bytes[0], pool.worker_bytes[-1]) == (4 << 30, 2 << 30)
    monkeypatch.setattr(pools, "_memory_bytes", lambda: 7 << 30)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    for chosen, capacity in ((None, 2), (5, 5)):
        local = pools.LocalPool(chosen)
        local.fit(3 << 30)
        local.close()
        assert local.capacity == capacity


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("batch=1,2", [1, 2]),
        ("batch = 1, 2, 1,", [1, 2]),
        ("batch=1;2", [1, 2]),
        ("remat=none,True,0.5,4x8", ["none", True, 0.5, "4x8"]),
    ],
)
def test_knobs_as_people_type_them(output, monkeypatch, words, values):
    pool = Formula(monkeypatch, lambda *_: priced(2, 1))
    tune(output, STEP, "--vary", words, *FIXED)
    assert repr([task.setting.coordinates[words[:5]] for task in pool.tasks]) == repr(values)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{STEP.removesuffix(':build')}", "name the function"),
        ("absent.py:build", "absent.py"),
        ("step.hlo", "not StableHLO"),
        ("step.mlir --vary batch=1", "StableHLO has no knobs"),
        (f"{STEP} --nodes 0", "whole numbers from 1"),
        (f"{STEP} --vary nodes=1,2", "write --nodes"),
        (f"{STEP} --vary batch", "write KEY=V1,V2"),
        (f"{STEP} --vary batch=1,000", "write 1000"),
        (f"{STEP} --vary mesh=(4,8),(8,4)", "commas part the values"),
        (f"{STEP} --vary batch=[1,2]", "commas part the values"),
        (f"{STEP} --vary batch=1 --vary batch=2", "varied twice"),
        (f"{STEP} --vary fits=1", "the results have such a column"),
        (f"{STEP} --vary {GATHERS}=1", "goes after --flag"),
        (f"{STEP} --flag batch=1", "goes after --vary"),
        (f"{STEP} --flag xla_gpu_autotune_level=4", "autotuning needs a GPU"),
        (f"{STEP} --tokens-per-step 4*{{bacth}}", "neither a number nor a knob"),
        ("--vary batch=1 -- python train.py {bacth}", "no argument of the command has {batch}"),
        ("-- absent train.py", "absent: no such command"),
        ("step.mlir --remat auto", "needs a function or a command"),
        ("", "name the step"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step.hlo").write_text("HloModule step")
    (tmp_path / "step.mlir").write_text("func.func @main")
    assert cli.run(["tune", "-o", "rows.csv", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["step.hlo", "step.mlir"]
