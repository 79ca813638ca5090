import hashlib
import json
import logging
import re
from dataclasses import replace
from importlib import metadata

import pytest

import autoreorder
from autoreorder import InputError, ReorderPass
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.shapes import parse_shape
from autoreorder.rewrites.barriers import count_barriers
from autoreorder.search import loop
from tests.compiler.support import changed, finish, hook_bytes, start_python
from tests.hlo.samples import dump
from tests.manual import REPOSITORY, example

PIPELINE, DATA_PARALLEL = hook_bytes("pipeline"), hook_bytes("data_parallel")


def step_us(data):
    return autoreorder.analyze(parse_proto(data)).step_us


def orders(data):
    return [list(each.by_name) for each in opcodes.sequences(parse_proto(data))]


@pytest.fixture(scope="module")
def usual_orders():
    return orders(ReorderPass(effort="low")(DATA_PARALLEL))


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "autoreorder")


def test_it_changes_only_the_schedule_and_logs_one_line(caplog, monkeypatch):
    """Under the JAX that compiled the module. The older one of Python 3.11 would add a warning."""
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.11.2" if name == "jaxlib" else version(name))
    shares = []
    reordered = ReorderPass(effort="low", progress=shares.append)(DATA_PARALLEL)
    assert step_us(reordered) < 0.95 * step_us(DATA_PARALLEL)
    assert autoreorder.check(parse_proto(DATA_PARALLEL), parse_proto(reordered)) == []
    assert len({changed(each, lambda m: m.ClearField("schedule")) for each in (DATA_PARALLEL, reordered)}) == 1
    assert len(caplog.messages) == 1
    assert caplog.messages[0].startswith("jit_step: reordered")
    assert shares


def test_the_groups_tell_the_device_count(usual_orders):
    anonymous = changed(DATA_PARALLEL, lambda m: m.ClearField("device_assignment"))
    assert orders(ReorderPass(effort="low")(anonymous)) == usual_orders


def test_a_module_with_nothing_to_overlap_is_not_even_read(monkeypatch, caplog):
    data = autoreorder.load(dump("jax0.6.2_gpu_fft.hlo.pb")).origin.data
    monkeypatch.delattr("autoreorder.compiler.solver.Solver._solve")
    assert ReorderPass()(data) is None
    assert not caplog.messages


def test_autotuned_fields_do_not_change_the_order(usual_orders):
    def retuned(gemm, number):
        if not gemm.attribute("custom_call_target").startswith("__cublas"):
            return gemm
        shape = parse_shape(re.sub(r"s8\[\d+\]", f"s8[{number % 5 * 50_000_000}]", gemm.shape.text))
        config = gemm.attributes["backend_config"].replace(
            '"alpha_real"', f'"selected_algorithm":"{number}","alpha_real"'
        )
        return gemm.edited(shape=shape, attributes=gemm.attributes | {"backend_config": config})

    module = parse_proto(DATA_PARALLEL)
    entry = replace(
        module.entry, instructions=tuple(retuned(each, i) for i, each in enumerate(module.entry.instructions))
    )
    other_host = format_proto(replace(module, computations=module.computations | {entry.name: entry}))
    assert b"selected_algorithm" in other_host
    assert orders(ReorderPass(effort="low")(other_host)) == usual_orders


def test_a_workspace_that_hides_a_saving_on_one_host_does_not_keep_the_order_there():
    text = """HloModule m, is_scheduled=true
    ENTRY e {
      x = f32[8] parameter(0)
      gemm = (f32[8], s8[SIZE]) custom-call(x), custom_call_target="__cublas$gemm"
      y = f32[8] get-tuple-element(gemm), index=0
      a = f32[50000000] custom-call(y), custom_call_target="triton_kernel_call"
      b = f32[50000000] custom-call(y), custom_call_target="triton_kernel_call"
      c = f32[8] custom-call(a), custom_call_target="triton_kernel_call"
      d = f32[8] custom-call(b), custom_call_target="triton_kernel_call"
      ROOT r = f32[8] add(c, d)
    }"""
    parse = pytest.importorskip("jaxlib._hlo").hlo_module_from_text
    protos = [parse(text.replace("SIZE", str(size))).as_serialized_hlo_module_proto() for size in (4 << 20, 1 << 30)]
    small, large = (orders(ReorderPass(minimize="memory", effort="low")(data) or data) for data in protos)
    assert small == large != orders(protos[0])


def test_processes_with_other_hash_seeds_and_core_counts_return_the_same_bytes():
    script = """if True:
        import hashlib, json, os, sys
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        from autoreorder import ReorderPass
        from tests.compiler.support import hook_bytes
        print(json.dumps(hashlib.sha256(ReorderPass()(hook_bytes("data_parallel"))).hexdigest()))
    """
    here = hashlib.sha256(ReorderPass()(DATA_PARALLEL)).hexdigest()
    others = [start_python("-c", script, cores, PYTHONHASHSEED=str(cores)) for cores in (1, 64)]
    assert [finish(process)[0] for process in others] == [here, here]


def test_barriers_are_kept_and_the_log_says_what_lifting_them_gains(caplog):
    kept = ReorderPass(effort="low")(PIPELINE)
    assert "lift_barriers=True would gain more" in caplog.messages[-1]
    lifted = ReorderPass(effort="low", lift_barriers=True)(PIPELINE)
    assert [count_barriers(parse_proto(each)) for each in (PIPELINE, kept, lifted)] == [2, 2, 0]
    assert step_us(lifted) < 0.99 * step_us(kept)


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        ({}, lambda m: m.ClearField("schedule"), "no schedule yet"),
        ({}, lambda m: m.computations[0].instructions[0].ClearField("shape"), "unknown element type"),
    ],
)
def test_an_error_that_every_host_meets_leaves_the_order_with_a_warning(caplog, options, change, cause):
    assert ReorderPass(effort="low", **options)(changed(DATA_PARALLEL, change)) is None
    assert caplog.records[-1].levelname == "WARNING"
    assert re.match(f"jit_step keeps XLA's order: .*{cause}", caplog.messages[-1])


def test_a_fault_of_ours_leaves_the_order_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("autoreorder.search.run", lambda *_, **__: {}["missing"])
    assert ReorderPass()(DATA_PARALLEL) is None
    assert "keeps XLA's order: a fault in autoreorder (KeyError('missing') at test_reorder_pass.py:" in caplog.text


def test_an_error_that_one_host_could_meet_alone_is_raised(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be created"):
        ReorderPass(dump_to=tmp_path / "file" / "folder")(DATA_PARALLEL)

    def exhaust(*_, **__):
        raise MemoryError

    monkeypatch.setattr(loop, "search", exhaust)
    with pytest.raises(MemoryError):
        ReorderPass()(DATA_PARALLEL)


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": "none-such"},
        {"effort": "great"},
        {"memory_limit": "much"},
        {"plan": "missing.json"},
        {"only": "x{2,1}"},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(InputError, match=re.escape(*options.values())):
        ReorderPass(**options)


def test_what_is_no_module_is_refused():
    with pytest.raises(InputError, match="not an HloModuleProto"):
        ReorderPass()(b"HloModule text")


def test_dump_to_saves_the_module_before_and_after_in_folders_that_load(tmp_path):
    reordered = ReorderPass(effort="low", dump_to=tmp_path / "seen")(DATA_PARALLEL)
    assert autoreorder.load(tmp_path / "seen").origin.data == DATA_PARALLEL
    assert autoreorder.load(tmp_path / "seen" / "reordered").origin.data == reordered


def digest(**options):
    return ReorderPass(**options)._dispatcher.settings.digest


def test_the_digest_of_the_settings_holds_what_decides_the_order_and_nothing_else(tmp_path):
    def with_files(cost=1, gbit=400, folder=tmp_path, **options):
        (folder / "p.pbtxt").write_text(f'costs {{ name: "a" cost_us: {cost} }}')
        (folder / "c.toml").write_text(f'extends = "dgx-h100"\nnic_gbit_per_gpu = {gbit}')
        return digest(profile=folder / "p.pbtxt", cluster=folder / "c.toml", **options)

    (tmp_path / "elsewhere").mkdir()
    idle = {"progress": print, "dump_to": tmp_path, "record": tmp_path / "r", "strict": True, "cache": True}
    assert with_files() == with_files(folder=tmp_path / "elsewhere", **idle)
    others = [{}, {"cost": 2}, {"gbit": 25}, {"effort": "low"}, {"memory_limit": "1GB"}, {"lift_barriers": True}]
    others += [{"keep_collective_order": True}, {"only": "step"}]
    assert len({with_files(**options) for options in others}) == len(others)


def test_only_picks_modules_and_each_gets_a_record(tmp_path):
    reorder = ReorderPass(effort="low", only="^jit_step$", record=tmp_path / "log.jsonl")
    assert reorder(changed(DATA_PARALLEL, lambda m: setattr(m, "name", "jit_eval"))) is None
    reordered = reorder(DATA_PARALLEL)
    other, step = reorder.records
    assert (other["module"], other["outcome"], other["input"]) == ("jit_eval", "kept", None)
    assert (step["module"], step["outcome"]) == ("jit_step", "reordered")
    assert step["output"]["step_us"] == pytest.approx(step_us(reordered), rel=0.01)
    assert list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())) == reorder.records


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory_limit": "1kB"}, "memory limit"),
        ({"plan": REPOSITORY / "tests/released/plan.json"}, "the plan is for another program"),
        ({"profile": "holes.pbtxt"}, "the profile covers only 1 of"),
    ],
)
def test_strict_makes_errors_of_warnings(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = next(each for each in parse_proto(DATA_PARALLEL).entry.instructions if each.opcode == "fusion")
    (tmp_path / "holes.pbtxt").write_text(f'costs {{ name: "{kernel.name}" cost_us: 1 }}')
    reorder = ReorderPass(effort="low", strict=True, **options)
    with pytest.raises(InputError, match=f"jit_step: .*{cause}.*strict"):
        reorder(DATA_PARALLEL)
    assert reorder.records[0]["outcome"] == "kept"


def test_the_driver_example_of_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scheduled.pb").write_bytes(DATA_PARALLEL)
    exec(example("usage.md", "ReorderPass("), {})
    assert step_us((tmp_path / "reordered.pb").read_bytes()) < step_us(DATA_PARALLEL)
