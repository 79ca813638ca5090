import json
from dataclasses import asdict

import pytest

import autoreorder
from autoreorder.cli import run
from autoreorder.compiler import trial
from autoreorder.compiler.solver import Solver
from autoreorder.job.compile_facts import Facts
from autoreorder.job.machine import Machine
from autoreorder.job.trial import verdicts
from cost_models import load_cluster
from tests.compiler.support import needs_hook
from tests.studies.compare import job

TRIAL = {
    "devices": 32, "platform": "gpu", "xla_step_us": 1_204_000, "our_step_us": 1_086_000,
    "predicted_xla_step_us": 1_250_000, "predicted_our_step_us": 1_110_000, "same_bits": True, "differing": [],
    "promised_same_bits": True, "difference": 0, "unrepeatable": [], "is_refined": False, "used": "ours", "reason": "",
}  # fmt: skip


def test_the_line_of_a_trial():
    assert verdicts.sentence(TRIAL) == (
        "measured on 32 GPUs: XLA 1,204 ms, ours 1,086 ms (-9.8%; predicted -11.2%); the same bits; ours is used"
    )
    other = {"same_bits": False, "promised_same_bits": False, "differing": ["w"], "difference": 0.004}
    assert "other bits, as --remat allows, in 'w', by up to 0.004" in verdicts.sentence(TRIAL | other)


def test_a_gain_counts_only_beyond_the_noise():
    steady = [100, 100, 100, 100, 900]  # one run stalled
    assert verdicts.is_faster([99] * 5, steady)
    assert not verdicts.is_faster([99.95] * 5, steady)
    assert not verdicts.is_faster([89, 94, 99, 104, 109], steady)


def test_compare_reads_records(tmp_path, capsys):
    lines = [{"version": 1, "module": "jit_\x1bstep", "trial": each} for each in (None, TRIAL, TRIAL)]
    (tmp_path / "r").write_text("".join(json.dumps(each) + "\r\n" for each in lines), encoding="utf-8-sig")
    assert run(["compare", str(tmp_path / "r")]) == 0
    printed = capsys.readouterr().out
    assert printed.count("jit_\\x1bstep: measured on 32 GPUs") == 1
    assert [line.split()[-1] for line in printed.splitlines()[-2:]] == ["+3.8%", "+2.2%"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "module": "a"}', "hold no trial"),
        ('{"version": 1, "module": "a"}\n{"version": 1, "mod', "r.jsonl:2: not a record"),
        ('{"version": 2, "module": "a"}', "newer than this release"),
    ],
)
def test_compare_says_why_records_will_not_do(tmp_path, capsys, text, cause):
    (tmp_path / "r.jsonl").write_text(text)
    assert run(["compare", str(tmp_path / "r.jsonl")]) != 0
    assert cause in capsys.readouterr().err


@needs_hook
def test_a_trace_becomes_the_next_searchs_profile_and_cluster(tmp_path):
    from jaxlib import _hlo

    (tmp_path / "round.toml").write_text(job.CLUSTER)
    solver = Solver.of({"cluster": tmp_path / "round.toml"}, None)
    link = {"to_gpu_rate": 20, "to_host_rate": 10, "duplex_share": 0.5}
    facts = Facts("gpu", "0.12.2", machine=Machine(gpu="H100", is_present=True, device_bytes=80 << 30, **link))
    module = _hlo.hlo_module_from_text(
        job.MODULE.replace("channel_id", "dimensions={0}, channel_id")
    ).as_serialized_hlo_module_proto()
    fields = {"name": "step", "situation": asdict(facts), "module_bytes": len(module), "folder": str(tmp_path)}
    measured, _ = trial.serve(solver, fields, module + job.xplane(job.steps(0), job.steps(1)))

    solver, facts = trial.with_measurements(solver, facts, json.loads(json.dumps(measured)))
    situation, saved = solver.options_for(facts), load_cluster(tmp_path / "step.cluster.toml")
    for cluster in (situation.target.cluster, saved):
        assert (cluster.host_copy_gb_per_s(to_host=True, all_gpus=True), cluster.nvlink_overlap_kernel) == (10, 1.5)
    for profile in (situation.profile, tmp_path / "step.profile.pbtxt"):
        analysis = autoreorder.analyze(autoreorder.load(job.MODULE), cluster=saved, profile=profile)
        assert analysis.step_us == pytest.approx(1850, rel=0.03)
    assert "its trace" in trial.serve(solver, fields, module + b"\x08\x01")[0]["failure"]


@needs_hook
def test_the_gpu_check_names_each_broken_promise():
    import numpy as np

    from autoreorder.job.trial.runs import Fingerprint
    from benchmarks.gpu_check import Measured, judged

    ones, twos = ([[Fingerprint(bytes([each]), np.full(4, each))]] * 2 for each in (1, 2))
    figures = {"step_us": 100, "temporary_bytes": 50}
    record = {"remat": None, "trial": None, "limit_bytes": 60, "input": figures, "output": figures}
    xla = Measured(100, 80, ones)
    assert judged(xla, Measured(101, 60, ones, record), is_gpu=True) == ("the same", [])
    assert judged(xla, Measured(110, 61, twos, record), is_gpu=True) == (
        "differ by 0.5",
        ["the bits", "the memory limit", "no slower"],
    )


def test_an_edited_step_is_searched_without_the_profile_of_the_step_as_written(tmp_path):
    (tmp_path / "p.pbtxt").write_text('costs { name: "dot" cost_us: 1 }')
    solver = Solver.of({"profile": tmp_path / "p.pbtxt"}, None)
    facts = Facts("gpu", "0.12.2", profile_path=str(tmp_path / "p.pbtxt"))
    assert solver.options_for(facts).profile
    solver, facts = trial.with_measurements(solver, facts, {"profile": None})
    assert solver.options_for(facts).profile is None
