"""Hardware FLOPs, the split of compute, tokens a second and MFU, on a step that can be worked out by hand."""

import re

import pytest

import autoreorder
from autoreorder.errors import InputError
from autoreorder.options import Options
from autoreorder.report.compute import compute_table
from autoreorder.report.explain.compute import remat_hint
from cost_models import load_cluster
from tests.studies.sweep.support import column, run_in_this_process, sweep

SQUARE = "bf16[1000,1000]{1,0}"
GEMM_FLOPS = 2 * 1000**3
TIMES_US = {"plain": 100, "scores": 200, "again": 300, "plain.remat": 150, "sum": 250}


def gemm(name, operand, op_name):
    dimensions = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    return f'  {name} = {SQUARE} dot({operand}, p), {dimensions}, metadata={{op_name="jit(step)/{op_name}"}}\n'


STEP = (
    f"HloModule step, is_scheduled=true, num_partitions=4\n\nENTRY main {{\n  p = {SQUARE} parameter(0)\n"
    + gemm("plain", "p", "ebcd,edf->ebcf/dot_general")
    + gemm("scores", "plain", "btnh,bsnh->bnts/dot_general")
    + gemm("again", "scores", "checkpoint/rematted_computation/btnh,bsnh->bnts/dot_general")
    + gemm("plain.remat", "p", "dot_general")
    + f"  ROOT sum = {SQUARE} add(again, plain.remat)\n}}\n"
)
PEAK = 4 * 989e12


@pytest.fixture
def given(tmp_path):
    (tmp_path / "step.hlo").write_text(STEP)
    (tmp_path / "step.pbtxt").write_text(
        "".join(f'costs {{ name: "{n}" cost_us: {t} }}\n' for n, t in TIMES_US.items())
    )
    return tmp_path / "step.hlo", tmp_path / "step.pbtxt"


def test_the_split_and_the_rates(given):
    options = {"profile": given[1], "overlap": "free", "tokens_per_step": 500, "model_flops": PEAK / 4000}
    analysis = autoreorder.analyze(autoreorder.load(given[0]), **options)
    compute = analysis.compute
    assert (compute.gemm_us, compute.attention_us, compute.recomputation_us, compute.other_us) == (100, 200, 450, 250)
    assert (compute.hardware_flops, compute.recomputed_flops) == (4 * 4 * GEMM_FLOPS, 4 * 2 * GEMM_FLOPS)
    expected = {"tokens_per_second": 500_000, "mfu": 0.25, "hfu": 16 * GEMM_FLOPS * 1000 / PEAK}  # a step takes 1 ms
    assert vars(analysis.throughput) == pytest.approx(expected)
    result = autoreorder.optimize(analysis.source, **options)
    assert result.throughput == result.input_throughput == analysis.throughput


def test_without_scopes_recomputation_is_not_known():
    analysis = autoreorder.analyze(autoreorder.load(re.sub(r'op_name=".*"', 'op_name="dot.1"', STEP)))
    assert not analysis.compute.is_recomputation_known
    assert [row[1] for row in compute_table(analysis).rows if row[0].startswith("Recomp")] == ["not known"]
    assert autoreorder.analyze(autoreorder.load(STEP)).compute.is_recomputation_known


@pytest.mark.parametrize(("free_bytes", "share"), [(2_000_000, "30%"), (1_000_000, "15%"), (0, None), (-1, None)])
def test_the_hint_counts_the_share_of_a_recomputed_result_that_fits(given, free_bytes, share):
    """Only `again` is a checkpoint's: 300 us of 1,000, for 2 MB. This host link moves nothing to speak of."""
    cluster = load_cluster("dgx-h100").with_values({"host_gb_per_s": 0.01})
    analysis = autoreorder.analyze(autoreorder.load(given[0]), profile=given[1], overlap="free")
    hint = remat_hint(analysis.explanations[0].lowered, cluster, free_bytes, analysis.step_us)
    assert f"450.0 us are recomputation: `run --remat auto` would save about {share}" in hint if share else not hint


def test_a_gemm_that_xla_repeats_in_a_fusion_is_recomputation():
    fused = (
        f"fused {{\n  p = {SQUARE} parameter(0)\n  q = {SQUARE} parameter(1)\n  ROOT{gemm('d', 'q', 'dot_general')}}}\n"
    )
    call = f"  twin = {SQUARE} fusion(p, p), kind=kCustom, calls=fused\n  ROOT sum"
    step = STEP.replace("ENTRY", f"{fused}\nENTRY").replace("  ROOT sum", call).replace("add(again,", "add(twin,")
    assert autoreorder.analyze(autoreorder.load(step)).compute.recomputed_flops == 4 * 3 * GEMM_FLOPS


def test_a_sweep_gains_the_rates_without_a_new_search(given, tmp_path, monkeypatch, capsys):
    jobs, flags = run_in_this_process(monkeypatch), [given[0], "--profile", given[1], "--overlap", "free"]
    (bare,) = sweep(tmp_path / "rows.csv", *flags)
    assert (bare["output_tokens_per_second"], bare["output_mfu"], bare["recomputation_us"]) == ("", "", "450")
    rows = sweep(tmp_path / "rows.csv", *flags, "--tokens-per-step", "5e2", "--model-flops", PEAK / 4000)
    assert column(rows, "output_tokens_per_second") + column(rows, "input_mfu") == pytest.approx([500_000, 0.25])
    assert len(jobs) == 1
    assert "500,000   25.0%" in capsys.readouterr().out


@pytest.mark.parametrize("value", ["0", "-5", "1.5", "many", "inf", "nan", "1,024"])
def test_tokens_are_a_whole_number(value):
    with pytest.raises(InputError, match="tokens-per-step must be a"):
        Options(tokens_per_step=value)
