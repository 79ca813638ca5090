import hashlib
import logging
import re
from dataclasses import replace

import pytest

import autoreorder
from autoreorder import InputError, ReorderPass, pipeline
from autoreorder.compiler.reorder_pass import settings_digest
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_schema import MESSAGES
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.shapes import parse_shape
from autoreorder.rewrites.barriers import count_barriers
from tests.compiler.support import finish, hook_bytes, start_python
from tests.hlo.samples import dump
from tests.manual import example

PIPELINE, DATA_PARALLEL = hook_bytes("pipeline"), hook_bytes("data_parallel")


def step_us(data):
    return autoreorder.analyze(parse_proto(data)).step_us


def orders(data):
    return [list(each.by_name) for each in opcodes.sequences(parse_proto(data))]


def changed(data, change):
    message = MESSAGES["Module"].FromString(data)
    change(message)
    return message.SerializeToString()


@pytest.fixture(scope="module")
def usual_orders():
    return orders(ReorderPass(effort="low")(DATA_PARALLEL))


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "autoreorder")


def test_it_changes_only_the_schedule_and_logs_one_line(caplog):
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
    monkeypatch.delattr("autoreorder.compiler.reorder_pass.parse_proto")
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
        ({"memory_limit": "1kB"}, lambda m: None, "memory limit"),
    ],
)
def test_an_error_that_every_host_meets_leaves_the_order_with_a_warning(caplog, options, change, cause):
    assert ReorderPass(effort="low", **options)(changed(DATA_PARALLEL, change)) is None
    assert caplog.records[-1].levelname == "WARNING"
    assert re.match(f"jit_step keeps XLA's order: .*{cause}", caplog.messages[-1])


def test_an_error_that_one_host_could_meet_alone_is_raised(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be created"):
        ReorderPass(dump_to=tmp_path / "file" / "folder")(DATA_PARALLEL)

    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr(pipeline, "search", exhaust)
    with pytest.raises(MemoryError):
        ReorderPass()(DATA_PARALLEL)


@pytest.mark.parametrize(
    "options", [{"cluster": "none-such"}, {"effort": "great"}, {"memory_limit": "much"}, {"plan": "missing.json"}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(InputError, match=next(iter(options.values()))):
        ReorderPass(**options)


def test_what_is_no_module_is_refused():
    with pytest.raises(InputError, match="not an HloModuleProto"):
        ReorderPass()(b"HloModule text")


def test_dump_to_saves_what_came_in_a_folder_that_loads(tmp_path):
    ReorderPass(effort="low", dump_to=tmp_path / "seen")(DATA_PARALLEL)
    assert autoreorder.load(tmp_path / "seen").origin.data == DATA_PARALLEL


def test_the_digest_of_the_settings_follows_the_contents_of_files(tmp_path):
    def digest(cost, **options):
        (tmp_path / "p.pbtxt").write_text(f'costs {{ name: "a" cost_us: {cost} }}')
        return settings_digest(ReorderPass(profile=tmp_path / "p.pbtxt", **options))

    assert digest(1) == digest(1, progress=print)
    others = [{"effort": "low"}, {"memory_limit": "1GB"}, {"lift_barriers": True}, {"keep_collective_order": True}]
    assert len({digest(1), digest(2), *(digest(1, **options) for options in others)}) == 6


def test_the_driver_example_of_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scheduled.pb").write_bytes(DATA_PARALLEL)
    exec(example("jax.md", "ReorderPass("), {})
    assert step_us((tmp_path / "reordered.pb").read_bytes()) < step_us(DATA_PARALLEL)
