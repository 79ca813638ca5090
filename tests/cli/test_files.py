"""Outputs never cost the user another file, and modules mean what they mean to XLA."""

import os

import pytest

import autoreorder

FINAL = "dump/module_0001.jit_step.gpu_after_optimizations.txt"
KERNELS = """HloModule m, replica_count=2
pair {
  u = f32[8] parameter(0)
  ROOT moved = f32[8] collective-permute(u), source_target_pairs={{0,1},{1,0}}
}
ENTRY main {
  x = f32[8] parameter(0)
  side = f32[8] %s
  busy = f32[8] custom-call(x), custom_call_target="triton_kernel_call"
  ROOT out = (f32[8], f32[8]) tuple(side, busy)
}
"""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"optimize dump --report {FINAL}", "also reads or writes it"),
        (f"optimize dump -o {FINAL}", "also reads or writes it"),
        (f"analyze dump --export-profile {FINAL}", "also reads or writes it"),
        ("optimize m.hlo -o new/", "it names a folder"),
        ("analyze m.hlo --report new/", "it names a folder"),
        ("optimize m.hlo -o loop", "form a loop"),
        ("analyze loop", "loop: cannot be read"),
        ("optimize m.hlo --max-in-flight 1.5", "a whole number"),
    ],
)
def test_a_bad_name_or_number_changes_no_file(command, folder, line, cause):
    (folder / "dump").mkdir()
    (folder / FINAL).write_text(text := (folder / "m.hlo").read_text())
    os.symlink("loop", "loop")
    status, _, err = command(line)
    assert (status, cause in err) == (2, True), err
    assert (sorted(os.listdir()), (folder / FINAL).read_text()) == (["dump", "loop", "m.hlo", "m.pbtxt"], text)


@pytest.mark.parametrize(
    "side",
    [
        'call(x), to_apply=pair, frontend_attributes={_collectives_group=""}',
        'custom-call(x), custom_call_target="triton_kernel_call", frontend_attributes={_xla_stream_annotation="1"}',
    ],
)
def test_what_xla_wraps_in_an_async_pair_may_overlap(tmp_path, side):
    (tmp_path / "p").write_text('costs { name: "side" cost_us: 90 } costs { name: "busy" cost_us: 100 }')
    result = autoreorder.optimize(autoreorder.load(KERNELS % side), profile=tmp_path / "p", overlap="free")
    assert (result.input.step_us, result.output.step_us) == (190, 100)


def test_profiles_use_the_name_that_xlas_scheduler_saw(tmp_path):
    module = autoreorder.load(KERNELS % 'negate(x), metadata={scheduling_name="early"}')
    (tmp_path / "p").write_text('costs { name: "early" cost_us: 900 } costs { name: "busy" cost_us: 10 }')
    analysis = autoreorder.analyze(module, profile=tmp_path / "p", overlap="free")
    analysis.save_profile(tmp_path / "exported")
    assert analysis.step_us == 910
    assert 'name: "early" cost_us: 900.0' in (tmp_path / "exported").read_text()


def test_elided_constants_are_mentioned_only_when_the_module_is_written(command, folder):
    (folder / "c.hlo").write_text(KERNELS % "constant({...})")
    lines = "analyze c.hlo", "optimize c.hlo", "optimize c.hlo -o out.hlo"
    assert ["elided" in command(line).err for line in lines] == [False, False, True]


def test_calls_that_double_at_each_level_are_refused():
    level = "f{0} {{\n a = f32[] parameter(0)\n b = f32[] call(a), to_apply=f{1}\n"
    level += " c = f32[] call(b), to_apply=f{1}\n}}\n"
    text = "HloModule m\nf0 {\n a = f32[] parameter(0)\n b = f32[] tanh(a)\n}\n"
    with pytest.raises(autoreorder.InputError, match="more than the limit of 500 times as long"):
        autoreorder.analyze(autoreorder.load(text + "".join(level.format(n + 1, n) for n in range(15))))
