import gzip
import logging
import os
import re
import zlib

import pytest

from autoreorder import ReorderPass
from autoreorder.compiler import search, stored_results
from autoreorder.hlo.proto_reader import decode_module
from autoreorder.hlo.streams import MULTI_STREAMING_FLAG
from tests.compiler.support import changed, finish, hook_bytes, start_python

PIPELINE = hook_bytes("pipeline")


def instructions(message):
    return [each for computation in message.computations for each in computation.instructions]


def relabel(message):
    """As another compile of the same program would."""
    message.name, message.id = "jit_other", 77
    for computation in message.computations:
        computation.name += "_other"
        computation.program_shape.ClearField("parameter_names")
    message.entry_computation_name += "_other"
    for each in instructions(message):
        each.name = f"n{zlib.crc32(each.name.encode())}"
        if each.metadata.stack_frame_id:
            each.metadata.stack_frame_id = 1
        each.frontend_attributes.entries.reverse()
        if b"alpha_real" in each.backend_config:
            each.backend_config = each.backend_config.replace(b'"alpha_real"', b'"selected_algorithm":"7","alpha_real"')


def labels(data):
    """Of the instructions that `relabel` named."""
    found = instructions(decode_module(data, ""))
    named = (each for each in found if re.fullmatch(r"n\d+", each.name))
    return [{each.metadata.stack_frame_id for each in found}, *((each.name, each.metadata) for each in named)]


def passed(data, **options):
    reorder = ReorderPass(effort="low", cache=True, **options)
    return reorder(data), reorder.records[0]["outcome"]


@pytest.mark.parametrize("options", [{}, {"rewrite": "all", "minimize": "memory", "max_slowdown": 0.05}])
def test_a_warm_cache_gives_what_a_search_would_whatever_the_labels(options, caplog):
    caplog.set_level(logging.INFO)
    searched, outcome = passed(PIPELINE, **options)
    assert outcome == "reordered"
    assert passed(PIPELINE, **options) == (searched, "replayed")
    other = changed(PIPELINE, relabel)
    replayed, outcome = passed(other, **options)
    assert outcome == "replayed"
    assert any(message.startswith("jit_other: replayed from the cache: step") for message in caplog.messages)
    cold = ReorderPass(effort="low", **options)(other)
    assert stored_results.structure_digest(replayed, False) == stored_results.structure_digest(cold, False)
    assert labels(replayed) == labels(cold)
    assert replayed.count(b'"selected_algorithm":"7"') == cold.count(b'"selected_algorithm":"7"') > 0


@pytest.fixture
def searches(monkeypatch):
    """Stands in for the search, and lists the calls."""
    calls = []
    monkeypatch.setattr(search, "solve", lambda *given: calls.append(given) or (search.Answer("kept", "why"), None))
    return calls


def test_other_options_an_other_order_and_other_groups_are_searched_anew(searches):
    def swap(message):
        ids = max(message.schedule.sequences, key=lambda entry: len(entry.value.instruction_ids)).value.instruction_ids
        ids[0], ids[1] = ids[1], ids[0]

    def redirect(message):
        next(each for each in instructions(message) if each.source_target_pairs).source_target_pairs[0].target += 1

    for _ in range(2):
        for data in (PIPELINE, changed(PIPELINE, swap), changed(PIPELINE, redirect)):
            passed(data)
        passed(PIPELINE, cluster="dgx-a100")
    assert len(searches) == 4


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-9], lambda data: gzip.compress(gzip.decompress(data)[:99])]
)
def test_a_damaged_entry_is_searched_anew(searches, cache_folder, damage):
    passed(PIPELINE)
    (entry,) = cache_folder.glob("*.result")
    entry.write_bytes(damage(entry.read_bytes()))
    passed(PIPELINE), passed(PIPELINE)
    assert len(searches) == 2


def test_an_entry_that_fails_the_verifier_is_searched_anew(monkeypatch):
    passed(PIPELINE)
    monkeypatch.setattr(stored_results, "find_faults", lambda *_: ["a hazard"])
    assert passed(PIPELINE)[1] == "reordered"


def test_other_drivers_get_the_flags_of_the_environment(searches, monkeypatch):
    passed(PIPELINE)
    flags = f"--{MULTI_STREAMING_FLAG} --xla_gpu_memory_limit_slop_factor=80 --xla_disable_hlo_passes=rematerialization"
    monkeypatch.setenv("XLA_FLAGS", flags)
    passed(PIPELINE)
    targets = [situation.target for _, _, situation, *_ in searches]
    seen = [(each.multi_streaming, each.slop_factor, each.rematerializes) for each in targets]
    assert seen == [(False, 95, True), (True, 80, False)]


def test_where_the_users_folder_cannot_be_made_a_temporary_one_serves(searches, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOREORDER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    passed(PIPELINE), passed(PIPELINE)
    assert len(searches) == len(list(tmp_path.glob("autoreorder-*/*.result"))) == 1


def test_entries_that_were_not_used_for_a_month_go(searches, cache_folder):
    old, the_users = cache_folder / f"{'0' * 32}.result", cache_folder / "poetry.lock"
    for path in (old, the_users):
        path.touch()
        os.utime(path, (0, 0))
    passed(PIPELINE)
    assert (old.exists(), the_users.exists()) == (False, True)


def test_a_replay_imports_no_solver():
    passed(PIPELINE)
    script = """if True:
        import json, sys
        from autoreorder import ReorderPass
        from tests.compiler.support import hook_bytes
        assert ReorderPass(effort="low", cache=True)(hook_bytes("pipeline"))
        print(json.dumps([name for name in ("numba", "ortools", "scipy") if name in sys.modules]))
    """
    assert finish(start_python("-c", script))[0] == []
