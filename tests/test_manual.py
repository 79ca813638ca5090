"""The examples that need JAX, Dask or a loop are run by the tests of those parts."""

import re
import shlex
from pathlib import Path

import pytest

import autoreorder
from tests.cost_models.samples import TABLE, nccl_log
from tests.durations.traces import plane, xspace
from tests.manual import PAGES, REPOSITORY, example, examples, manual
from tests.report.explain.samples import POOR_ORDER, printed

NUMBER = r"[\d,]+\.\d+"


@pytest.fixture
def files_of_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    POOR_ORDER.save(tmp_path)
    module = Path("step.hlo").read_bytes()
    kernels = [("tiny", name, "kernel", None, us) for name, us in POOR_ORDER.costs.items()]
    contents = {
        "original.hlo": module,
        "reordered.hlo": module,
        "dump/module_0001.tiny.sm_9.0_gpu_after_optimizations.txt": module,
        "trace_folder/host.xplane.pb": xspace(plane("/device:GPU:0", kernels)),
        "all_reduce_2n.log": nccl_log().encode(),
        "all_gather_8n.log": nccl_log("all-gather", nodes=8).encode(),
        "cases.csv": TABLE.encode(),
        "measured.csv": TABLE.encode(),
    }
    for name, data in contents.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data)


@pytest.mark.usefixtures("files_of_the_examples")
@pytest.mark.parametrize("page", ["check", "clusters", "cost-models", "offline", "search", "usage"])
def test_commands_succeed(page, capsys):
    lines = re.findall(r"(?m)^autoreorder ([^>\n]*)", "".join(examples(f"{page}.md", "sh")))
    assert lines
    for line in lines:
        assert printed(capsys, *shlex.split(line, comments=True))


@pytest.mark.usefixtures("files_of_the_examples")
def test_the_library_example(capsys):
    names = {}
    exec(example("usage.md", "autoreorder.load"), names)
    assert names["result"].output.step_us < names["result"].input.step_us
    assert printed(capsys, "check", "step.hlo", "faster.hlo")


def test_the_architectures_example(tmp_path):
    _, _, profile, *_ = POOR_ORDER.save(tmp_path)
    module = autoreorder.load(*examples("architecture.md", "hlo"))
    result = autoreorder.optimize(module, profile=profile, overlap="free")
    assert (result.input.step_us, result.output.step_us, result.lower_bound_us) == (21, 11, 11)


def test_the_cost_model_example():
    names = {}
    exec(example("cost-models.md", "import cost_models"), names)
    cost = names["cost"]
    assert cost.bus_gb_per_s == pytest.approx(2 * 63 / 64 * 2**30 / cost.time_us / 1e3)


def test_the_cluster_file_example(tmp_path, capsys):
    (tmp_path / "ours.toml").write_text(*examples("clusters.md", "toml"))
    assert {'gpu = "H200"', 'nic = "RoCE"'} <= set(printed(capsys, "clusters", tmp_path / "ours.toml").splitlines())


def test_the_readme_shows_a_real_result(monkeypatch, capsys):
    """It shows some of the lines. Another release of OR-Tools may end at a slightly different choice."""
    monkeypatch.chdir(REPOSITORY)
    command, *shown, _ = examples("README.md", "console")[0].splitlines()
    assert command.removeprefix("$ ") in (REPOSITORY / "Makefile").read_text()
    found = {words(line): sizes(line) for line in printed(capsys, *command.split()[2:]).splitlines()}
    for line in shown:
        assert found[words(line)] == pytest.approx(sizes(line), rel=0.05), line


def words(line):
    return tuple(re.sub(f"[-+]?{NUMBER}", "", line).split())


def sizes(line):
    return [float(number.replace(",", "")) for number in re.findall(f"({NUMBER}) (?:ms|GB)", line)]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", manual(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", manual(path.name))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_the_readme_lists_every_page():
    tables = manual("README.md").partition("## Manual")[2]
    assert set(re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", tables)) == set(PAGES) - {"README.md"}
