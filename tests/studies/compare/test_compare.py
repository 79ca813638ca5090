import json
import tarfile
import zipfile
from pathlib import Path

import pytest

import autoreorder
from autoreorder.cli import run
from autoreorder.hlo.streams import MULTI_STREAMING_FLAG
from autoreorder.studies.compare.inputs import read_pairs
from cost_models import load_cluster
from tests.durations.traces import plane, xspace
from tests.manual import examples
from tests.studies.compare import job
from tests.studies.compare.job import steps

BOTH = steps(0), steps(1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("step.hlo").write_text(job.MODULE)
    Path("round.toml").write_text(job.CLUSTER)
    Path("t.xplane.pb").write_bytes(job.xplane(*BOTH))
    job.archive("job.zip", {"": job.table(*BOTH)})


@pytest.fixture
def compared(capsys):
    def compared(*arguments, cluster=("--cluster", "round.toml")):
        assert run(["compare", *arguments, *cluster, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return compared


def unpacked():
    zipfile.ZipFile("job.zip").extractall("job")
    return ["job"]


def an_archive_for_each_process():
    Path("all").mkdir()
    for rank in (0, 1):
        job.archive(f"all/{rank}.zip", {"": job.table(steps(rank), clock_us=rank * 12345)})
    return ["all"]


def a_trace_for_each_host():
    Path("hosts").mkdir()
    for rank in (0, 1):
        Path(f"hosts/{rank}.xplane.pb").write_bytes(job.xplane(steps(rank)))
    return ["step.hlo", "hosts"]


def cut_at_both_ends():
    Path("cut.xplane.pb").write_bytes(job.xplane(*([own[0][4:], *own[1:], [("uneven", 9e5, 5)]] for own in BOTH)))
    return ["step.hlo", "cut.xplane.pb"]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: ["step.hlo", "t.xplane.pb"],
        lambda: ["job.zip"],
        lambda: ["step.hlo", "job.zip"],
        lambda: [job.archive("new.zip", {"": job.table(*BOTH, is_new=True)})],
        lambda: [job.archive("combined.zip", {f"/{r}": job.table(steps(r), clock_us=r * 999) for r in (0, 1)})],
        unpacked,
        an_archive_for_each_process,
        a_trace_for_each_host,
        cut_at_both_ends,
    ],
)
def test_every_form_of_the_trace_gives_the_same_figures(compared, arguments):
    found = compared(*arguments())
    (only,) = found["runs"]
    assert only["module"] == "step"
    assert (only["gpus"], only["steps_us"], only["measured_step_us"]) == (2, [1850] * 3, 1850)
    assert (only["measured_exposed_us"], only["measured_idle_us"], only["measured_wait_us"]) == (100, 0, 500)
    assert (only["replayed_step_us"], only["replayed_exposed_us"]) == (1850, 100)
    assert found["overlap"]["kernel"] == 1.5
    worst = only["misses"][0]
    assert (worst["name"], worst["measured_us"], worst["modelled_us"], worst["error_us"]) == (
        "uneven",
        1100,
        100,
        -1000,
    )


def test_a_trace_as_the_profile_loses_its_slowdown_and_its_waiting():
    module = autoreorder.load("step.hlo")
    analysis = autoreorder.analyze(module, cluster="round.toml", profile="job.zip")
    analysis.save_profile("out.pbtxt")
    times = {line.split('"')[1]: float(line.split()[-2]) for line in Path("out.pbtxt").read_text().splitlines()[:-1]}
    assert times == {"uneven": 1100, "start": 550} | dict.fromkeys(("alone", "b1", "b2", "b3", "last"), 100)
    serial = autoreorder.analyze(autoreorder.load(job.SERIAL), cluster="round.toml", profile="job.zip")
    assert serial.step_us == 1100 + 4 * 100 + 550 + 100
    for overlap in ("free", "2,1.25"):  # whatever the machine, the traced order takes the traced time
        assert autoreorder.analyze(module, profile="job.zip", overlap=overlap).step_us == pytest.approx(1850)


def test_waiting_for_a_gpu_outside_the_trace_is_not_a_collective_to_hide(compared):
    job.archive("one.zip", {"": job.table(steps(0, lags=(30_000, 0, 100, 200)))})
    found = compared("one.zip")
    (only,) = found["runs"]
    assert next(each["measured_us"] for each in only["misses"] if each["name"] == "start") == 550
    assert only["measured_step_us"] == 950
    assert only["replayed_step_us"] == pytest.approx(950, rel=0.1)
    assert any("shows 1 of 2 GPUs" in warning for warning in found["warnings"])


@pytest.mark.parametrize(("b_us", "comment"), [(100, ""), (150.001, ""), (100.001, "# times alone\n")])
def test_times_that_a_profiler_took_beside_collectives_are_not_slowed_again(b_us, comment):
    costs = {"uneven": 1100, "alone": 100, "b1": b_us, "b2": b_us, "b3": b_us, "start": 550 + b_us % 1, "last": 100}
    Path("p.pbtxt").write_text(comment + "".join(f'costs {{ name: "{k}" cost_us: {v} }}\n' for k, v in costs.items()))
    analysis = autoreorder.analyze(autoreorder.load("step.hlo"), cluster="round.toml", profile="p.pbtxt")
    assert (analysis.step_us, analysis.exposed_us) == pytest.approx((1850, 100), abs=0.01)
    assert any("measured on several GPUs" in warning for warning in analysis.warnings) == (b_us > 150)


def test_two_runs_give_the_measured_gain_beside_the_predicted(compared, capsys):
    job.archive("serial.zip", {"": job.table(*(steps(rank, is_serial=True) for rank in (0, 1)))}, job.SERIAL)
    found = compared("serial.zip", "step.hlo", "t.xplane.pb")
    before, after = found["runs"]
    assert (before["measured_step_us"], after["measured_step_us"]) == (2150, 1850)
    assert found["gain"] == pytest.approx({
        "measured": 300 / 2150, "uncertainty": 0, "predicted_from_trace": 300 / 2150,
        "predicted": 1 - after["predicted_step_us"] / before["predicted_step_us"],
    })  # fmt: skip
    assert run(["compare", "job.zip", "serial.zip"]) == 0
    assert capsys.readouterr().out.endswith("The second run's step is 16.2% longer.\n")


def test_the_fitted_cluster_is_written_and_replaces_a_stated_slowdown(compared):
    Path("fast.toml").write_text('extends = "round.toml"\nhbm_gb_per_s = 2000\noverlap_slowdown = 1.3\n')
    fits = {
        each["key"]: each for each in compared("job.zip", "-o", "ours.toml", cluster=("--cluster", "fast.toml"))["fits"]
    }
    ours = load_cluster("ours.toml")
    assert (ours.nvlink_overlap_kernel, ours.network_overlap_kernel) == (1.5, 1.3)
    assert (ours.hbm_efficiency, ours.kernel_gap_us, ours.rank_wait_us) == (0.5, 0, 0)  # `uneven` is an outlier
    kernel = fits["nvlink_overlap_kernel"]
    assert (kernel["instructions"], kernel["samples"], kernel["time_us"]) == (3, 9, 9 * 150)


def test_the_manuals_commands_run(capsys):
    job.archive("serial.zip", {"": job.table(*(steps(rank, is_serial=True) for rank in (0, 1)))}, job.SERIAL)
    commands = examples("trial.md", "sh")[-1].replace("trace_off trace_on", "serial.zip job.zip")
    assert [run(line.split()[1:]) for line in commands.splitlines()] == [0, 0, 0], capsys.readouterr().err
    assert "uneven" in Path("compare.html").read_text()


def test_the_cluster_follows_the_traces_gpu_unless_one_is_named(compared):
    job.archive("a100.zip", {"": job.table(*BOTH)}, gpu="NVIDIA A100-SXM4-80GB")
    assert compared("a100.zip", cluster=())["cluster"] == "dgx-a100"
    assert "recorded on an NVIDIA A100" in compared("a100.zip")["warnings"][0]


@pytest.mark.parametrize("inside", [[], [("turn", 110, 80)]])
def test_a_call_counts_once_whether_or_not_the_trace_shows_its_contents(compared, inside):
    Path("graph.hlo").write_text(f"""HloModule m, is_scheduled=true
    body {{ x = {job.ARRAY} parameter(0)\n ROOT turn = {job.ARRAY} negate(x) }}
    ENTRY main {{ p = {job.ARRAY} parameter(0)\n first = {job.ARRAY} abs(p)
      ROOT graph = {job.ARRAY} call(first), to_apply=body }}""")
    events = [("m", name, name, None, us, t) for name, t, us in [("first", 0, 100), ("graph", 100, 100), *inside]]
    Path("graph.xplane.pb").write_bytes(xspace(plane("/device:GPU:0", events)))
    (only,) = compared("graph.hlo", "graph.xplane.pb")["runs"]
    assert (only["measured_step_us"], only["matched_share"]) == ((190, 1) if inside else (200, 0.5))


def test_a_trace_shows_the_trip_count_that_the_module_does_not(compared):
    Path("loop.hlo").write_text(f"""HloModule m, is_scheduled=true
    body {{ x = {job.ARRAY} parameter(0)\n ROOT turn = {job.ARRAY} negate(x) }}
    test {{ y = {job.ARRAY} parameter(0)\n ROOT go = pred[] constant(true) }}
    ENTRY main {{ p = {job.ARRAY} parameter(0)\n loop = {job.ARRAY} while(p), condition=test, body=body
      ROOT last = {job.ARRAY} abs(loop) }}""")
    names = ["turn"] * 7 + ["last"]
    events = [("m", name, name, None, 100, 5000 * at + 100 * i) for at in range(3) for i, name in enumerate(names)]
    Path("loop.xplane.pb").write_bytes(xspace(plane("/device:GPU:0", events)))
    found = compared("loop.hlo", "loop.xplane.pb", "--overlap", "free")
    assert (found["runs"][0]["steps_us"], found["runs"][0]["predicted_step_us"]) == ([800] * 3, 800)
    assert found["overlap"] == {"kernel": None, "collective": None, "link": None}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "one run or two"),
        (["job.zip"] * 4, "put the traces of one job's processes in a folder"),
        (["step.hlo"], "step.hlo: a module with no trace after it"),
        (["step.hlo", "p.pbtxt"], "a PGLE profile has no timestamps"),
        (["t.xplane.pb"], "does not hold its module step"),
        (["other.hlo", "job.zip"], "no kernel of the trace is an instruction of other.hlo"),
        (["short.zip"], "short.zip: the archive is truncated"),
        (["empty.zip"], "not an archive of nsys-jax"),
        (["damaged.zip"], "trace.parquet: the Parquet table is truncated or damaged"),
        (["step.hlo", "job.tar.gz"], "job.tar.gz: this is a tar archive; unpack it"),
        (["job.tar.gz", "job.zip"], "job.tar.gz: this is a tar archive; unpack it"),
        (["step.hlo", "host.trace.json"], "name the .xplane.pb beside it"),
        (["job.zip", "-o", "job.zip"], "job.zip: cannot be written"),
        ([".", "--report", "job.zip"], "job.zip: cannot be written"),
        (["-"], "needs its module before it"),
        (["job.zip", "--trip-count", "loop=3"], "not a loop"),
    ],
)
def test_faults_are_named(capsys, arguments, message):
    Path("p.pbtxt").write_text('costs { name: "b1" cost_us: 5 }')
    Path("other.hlo").write_text("HloModule step\nENTRY e { p = f32[4] parameter(0)\n ROOT x = f32[4] abs(p) }")
    Path("short.zip").write_bytes(Path("job.zip").read_bytes()[:-40])
    job.archive("empty.zip", {})
    Path("host.trace.json").write_text('{"traceEvents": []}')
    with tarfile.open("job.tar.gz", "w:gz") as packed:
        packed.add("t.xplane.pb")
    job.archive("damaged.zip", {"": job.table(*BOTH)[:-9]})
    assert run(["compare", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("number", "expected"), [("0003", True), ("0001", False)])
def test_an_archive_tells_whether_its_module_was_compiled_for_multi_streaming(number, expected):
    with zipfile.ZipFile("job.zip", "a") as archive:
        archive.writestr(f"dump/module_{number}.step.debug_options", f"{MULTI_STREAMING_FLAG}: true\n")
    assert read_pairs(["job.zip"])[0].module.multi_streaming == expected
