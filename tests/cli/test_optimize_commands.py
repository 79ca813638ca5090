import gzip
import io
import json
import lzma
import os

import pytest

import autoreorder
from tests import tiny

OPTIMIZE = "optimize m.hlo --profile m.pbtxt --overlap free"
BEST = ["sent.start", "busy", "sent", "use"]


def words(text):
    return " ".join(text.split())


def test_optimize_prints_a_table_and_writes_a_module_that_passes_check(command):
    status, out, err = command(f"{OPTIMIZE} -o out.hlo")
    assert (status, err) == (0, "")
    for expected in ("Step time 21.0", "11.0", "Exposed communication", "2.02 kB", "Lower bound", "3 of 3", "out.hlo"):
        assert expected in words(out)
    assert tiny.names(autoreorder.load("out.hlo")) == BEST
    assert command("check m.hlo out.hlo") == (0, "out.hlo is a legal reordering of m.hlo.\n", "")


def test_the_verdict_says_what_the_memory_limit_costs(command, folder):
    """Hiding `sent` behind `busy` keeps both alive at once: 11 us instead of 21, for 1,000 more bytes."""
    entry = """
      x = A parameter(0)
      sent = A gather(x)
      sum = f32[] work(sent)
      busy = A work(x)
      ROOT use = f32[] work(sum, busy)"""
    (folder / "m.hlo").write_text(tiny.text(entry))
    (folder / "m.pbtxt").write_text(tiny.profile_text({"sent": 10, "sum": 0, "busy": 10, "use": 1}))
    assert f"More memory could gain up to {10 / 21:.1%}" in command(OPTIMIZE).out
    assert "More memory" not in command(f"{OPTIMIZE} --memory-limit 3kB").out


def test_a_plan_warns_of_inlined_calls(command, folder):
    callee = "\nf {\n p = A parameter(0)\n ROOT q = A work(p)\n}"
    (folder / "calls.hlo").write_text(tiny.text("\n x = A parameter(0)\n ROOT c = A call(x), to_apply=f", callee))
    assert "p.json has the module's calls inlined" in command("optimize calls.hlo --plan p.json").err
    assert command(f"{OPTIMIZE} --plan p.json").err == ""


def test_without_an_output_nothing_is_written(command):
    assert command(OPTIMIZE).status == 0
    assert sorted(os.listdir()) == ["m.hlo", "m.pbtxt"]


def test_a_module_may_replace_itself_and_then_no_order_helps(command):
    command(f"{OPTIMIZE} -o m.hlo")
    assert "No order within the memory limit can make this step faster" in command(OPTIMIZE).out
    assert "No order can make this step faster" in command("analyze m.hlo --profile m.pbtxt --overlap free").out


def test_json_is_one_object_and_warnings_go_to_standard_error(command):
    status, out, err = command(f"{OPTIMIZE} --json --time-limit 60 -o out.hlo --export-model m.lp")
    result = json.loads(out)
    assert (status, result["lower_bound_us"]) == (0, 11)
    assert result["input"] == {
        "step_us": 21,
        "exposed_us": 10,
        "overlap_us": 0,
        "temporary_bytes": 2024,
        "live_bytes": 2000,
        "host_bytes": 0,
    }
    assert result["output"] == {
        "step_us": 11,
        "exposed_us": 0,
        "overlap_us": 0,
        "temporary_bytes": 2536,
        "live_bytes": 2000,
        "host_bytes": 0,
    }
    assert "warning: a time limit gives up determinism" in err


def test_analyze_gives_the_figures_of_the_input(command):
    status, out, _ = command("analyze m.hlo --profile m.pbtxt --overlap free --json --export-profile again.pbtxt")
    figures = json.loads(out)
    assert (status, figures["step_us"], figures["temporary_bytes"], figures["lower_bound_us"]) == (0, 21, 2024, 11)
    assert json.loads(command("analyze m.hlo --profile again.pbtxt --overlap free --json").out) == figures


@pytest.mark.parametrize(
    ("options", "step_us"),
    [
        ("--cluster dgx-a100 --memory-limit none --effort high --solver cp-sat", 11),
        ("--memory-limit 3KiB --minimize memory --effort low --solver local-search", 21),  # 11 packs worse
        ("--keep-collective-order --max-in-flight 1 --ignore-groups", 11),
        ("--force-sync all-reduce --force-sync ALL_TO_ALL", 21),
        ("--force-sync all-reduce,all-to-all", 21),
    ],
)
def test_options(command, options, step_us):
    assert json.loads(command(f"{OPTIMIZE} --json {options}").out)["output"]["step_us"] == step_us


def test_every_extra_file_is_written(command, folder):
    assert command(f"{OPTIMIZE} --plan p.json --report r.html --trace t.json --frontier").status == 0
    assert all((folder / name).stat().st_size for name in ("p.json", "r.html", "t.json"))


def test_a_failed_check_names_the_rule_with_status_1(command):
    command(f"{OPTIMIZE} -o out.hlo")
    expected = "out.hlo is not a legal reordering of m.hlo:\n  sent must be synchronous\n"
    assert command("check m.hlo out.hlo --force-sync all-to-all") == (1, expected, "")


def assert_refused(outcome, cause, status=2):
    assert (outcome.status, outcome.out) == (status, "")
    assert outcome.err.startswith("error: ")
    assert outcome.err.count("\n") == 1
    assert cause in outcome.err
    assert not os.path.exists("out.hlo")


@pytest.mark.parametrize("line", ["optimize bad -o out.hlo --json", "analyze bad", "check m.hlo bad"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (None, "bad: cannot be read: No such file"),
        (lambda _: b"", "bad: the file is empty"),
        (lambda data: data[:-30], "truncated"),
        (lambda data: lzma.compress(data)[:-30], "bad: the compressed data is truncated"),
        (lambda _: b"a shopping list\n", "HloModule"),
        (lambda _: bytes(range(256)), "bad: "),
    ],
    ids=["missing", "empty", "truncated", "truncated xz", "not HLO", "binary"],
)
def test_a_bad_file_gives_one_message(command, folder, line, spoil, cause):
    if spoil:
        (folder / "bad").write_bytes(spoil((folder / "m.hlo").read_bytes()))
    assert_refused(command(line), cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--cluster dgx-h101", "dgx-h100"),
        ("--profile nowhere", "nowhere: cannot be read"),
        ("--profile m.hlo", "m.hlo"),
        ("--memory-limit plenty", "memory-limit must be input, device, none or a size"),
        ("--memory-limit -5GB", "memory-limit must be input, device, none or a size"),
        ("--memory-limit 1,5GB", "a comma could be a decimal point"),
        ("--effort extreme", "extreme"),
        ("--time-limit 0", "time-limit must be a positive number"),
        ("--max-in-flight 0", "max-in-flight must be a whole number of at least 1"),
        ("--force-sync gossip", "'gossip' is none of all-gather"),
        ("--export-model model.xyz", "end the name in .pbtxt"),
        ("--report nowhere/r.html", "there is no folder nowhere"),
        ("--report m.hlo", "also reads or writes it"),
        ("--report out.hlo", "also reads or writes it"),
        ("--bad", "--bad"),
    ],
)
def test_a_bad_option_gives_one_message(command, options, cause):
    assert_refused(command(f"optimize m.hlo -o out.hlo {options}"), cause)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("optimize --bad", "unknown option --bad"),
        ("optimize --bad m.hlo", "--bad"),
        ("analyze -x", "unknown option -x"),
        ("check m.hlo --bad", "unknown option --bad"),
        ("check - -", "only one of the two modules can come from standard input"),
        ("optimize", "MODULE"),
        ("optimise m.hlo", "optimise"),
        ("optimize m.hlo -o --json", "-o"),
        ("optimize m.hlo -o - --json", "both need standard output"),
        ("optimize m.hlo -o .", "it is a folder"),
        ("optimize m.hlo -o out.pb", "is text, and is written as text"),
        (f"{OPTIMIZE} -o m.pbtxt", "also reads or writes it"),
    ],
)
def test_a_bad_command_line_gives_one_message(command, line, cause):
    assert_refused(command(line), cause)
    assert sorted(os.listdir()) == ["m.hlo", "m.pbtxt"]


def test_the_cluster_file_is_not_overwritten(command, folder):
    (folder / "mine.toml").write_text(command("clusters dgx-h100").out)
    assert_refused(command(f"{OPTIMIZE} --cluster mine.toml -o mine.toml"), "also reads or writes it")


def test_an_impossible_memory_limit_gives_one_message_and_status_1(command):
    assert_refused(command(f"{OPTIMIZE} -o out.hlo --memory-limit 1999"), "the lowest found needs 2.02 kB", 1)


def test_from_standard_input_to_standard_output(command, folder, monkeypatch):
    command(f"{OPTIMIZE} -o out.hlo.xz")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress((folder / "m.hlo").read_bytes()))))
    status, out, err = command("optimize - --profile m.pbtxt --overlap free -o -")
    assert (status, out.encode()) == (0, lzma.decompress((folder / "out.hlo.xz").read_bytes()))
    assert "Step time" in err
    assert not (folder / "-").exists()


def test_a_dump_folder_gives_its_largest_final_module_and_says_which(command, folder):
    (dump := folder / "dump").mkdir()
    (folder / "m.hlo").rename(dump / "module_0002.jit_step.sm_9.0_gpu_after_optimizations.txt")
    (dump / "module_0001.jit_f.sm_9.0_gpu_after_optimizations.txt").write_text(tiny.text("\n x = A parameter(0)"))
    (dump / "module_0002.jit_step.before_optimizations.txt").write_text("larger " * 1000)
    status, out, err = command("optimize dump --profile m.pbtxt --overlap free --json")
    assert (status, json.loads(out)["output"]["step_us"]) == (0, 11)
    assert "reading module_0002.jit_step.sm_9.0_gpu_after_optimizations.txt" in err


def solve_with_cp_sat(path):
    from ortools.sat.python import cp_model

    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    assert model.proto.parse_text_format(path.read_text())
    solver.parameters.num_workers = 1
    assert solver.solve(model) == cp_model.OPTIMAL
    return solver.objective_value


def solve_with_highs(path):
    import highspy

    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    assert solver.readModel(str(path)) == highspy.HighsStatus.kOk
    solver.run()
    assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return solver.getInfo().objective_function_value


@pytest.mark.parametrize(
    ("name", "solve", "optimum"),
    [("x.pbtxt", solve_with_cp_sat, 11), ("x.mps", solve_with_highs, 1), ("x.lp", solve_with_highs, 1)],
)
def test_an_outside_solver_finds_our_optimum_in_the_exported_model(command, folder, name, solve, optimum):
    """CP-SAT counts in the durations' common divisor, and the MILP in shares of the time that we reached."""
    assert command(f"{OPTIMIZE} --export-model {name}").status == 0
    assert solve(folder / name) == pytest.approx(optimum)
