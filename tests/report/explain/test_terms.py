"""Waits and memory by mesh axis, pass and layer, and their source lines."""

import re

import pytest

import autoreorder
from autoreorder.report.explain.layers import folded, joined
from autoreorder.report.wording import NO_SOURCES
from tests import tiny
from tests.report.explain import samples
from tests.report.explain.samples import SCANNED, printed, printed_json


@pytest.fixture
def analyze(tmp_path, capsys):
    return lambda sample: printed_json(capsys, "analyze", *sample.save(tmp_path))


def without_metadata(sample):
    return sample._replace(
        **{key: re.sub(r", metadata=\{.*\}", "", getattr(sample, key)) for key in ("entry", "others")}
    )


def test_waits_are_summed_by_axis_pass_and_layer(analyze, tmp_path):
    found = analyze(SCANNED)
    expected = {
        "mesh_axis": {"fsdp": 24, "tp": 12},  # the all-gather lists bare devices, which the mesh of another explains
        "model_pass": {"backward": 24, "forward": 12},  # it has no name either, and goes with its loop
        "layer": {"mlp/up": 24, "attention": 12},  # its weight is traced to an argument, through both loops
    }
    analysis = autoreorder.analyze(
        autoreorder.load(tmp_path / "step.hlo"), profile=tmp_path / "step.pbtxt", overlap="free"
    )
    for term, totals in expected.items():
        assert found[f"exposed_us_by_{term}"] == analysis.exposed_us_by(term) == totals
    assert [wait["loop"] for wait in found["waits"][:2]] == ["backward loop, 4 trips", "forward loop, 4 trips"]


def test_the_terminal_speaks_of_the_model(tmp_path, capsys):
    text = " ".join(printed(capsys, "analyze", *SCANNED.save(tmp_path)).split())
    assert "Waits by mesh axis Each step Share fsdp 24.0 us 67% tp 12.0 us 33%" in text
    assert "b_weight (4 times, in the backward loop) backward, mlp/up, needed at src/model.py:7 all-gather" in text
    assert "backward, attention, from src/model.py:70 all-to-all of 1.00 kB along tp," in text
    assert "_body" not in text
    assert NO_SOURCES not in text
    text = " ".join(printed(capsys, "optimize", *SCANNED.save(tmp_path), "--memory-limit", "none").split())
    assert "Waits by mesh axis Before After fsdp 24.0 us tp 12.0 us 12.0 us" in text


def test_the_peak_is_summed_too(analyze):
    peak = analyze(SCANNED)["peak"]
    assert (peak["instruction"], peak["loop"]) == ("f_dot", "forward loop, 4 trips")
    assert peak["bytes_by_mesh_axis"] == {"fsdp": 1000, "": 6000}
    assert peak["bytes_by_model_pass"] == {"forward": 2000, "": 5000}
    assert peak["bytes_by_layer"] == {"mlp/up": 1000, "mlp": 1000, "": 5000}


def test_a_stack_is_named_by_what_is_written_into_it(analyze):
    written = """row = u16[1,20,25]{2,1,0} bitcast(f_side)
      zero = s32[] constant(0)
      fuller = u16[4,20,25]{2,1,0} dynamic-update-slice(f_stack, row, zero, zero, zero)
      ROOT f_next"""
    others = SCANNED.others.replace("ROOT f_next", written).replace("f_w, f_stack)", "f_w, fuller)")
    saved = analyze(SCANNED._replace(others=others))["peak"]["buffers"][0]
    assert [saved[key] for key in ("name", "model_pass", "layers", "source")] == [
        "saved", "forward", {"norm": 1}, "src/model.py:9",
    ]  # fmt: skip


def test_a_combined_collective_is_shared_by_bytes(analyze):
    entry = f"""
    a = u16[10,25]{{1,0}} parameter(0), metadata={{op_name="state['model']['attention']['value']['kernel'].value"}}
    b = u16[30,25]{{1,0}} parameter(1), metadata={{op_name="state[1][0].mu['params']['mlp']['kernel']"}}
    both = (A, u16[60,25]{{1,0}}) all-gather(a, b), {tiny.COLLECTIVE}
    ROOT last = u16[] work(both)
    """
    found = analyze(samples.Sample(entry, {"both": 8, "last": 1}))
    assert found["exposed_us_by_layer"] == {"mu/mlp": 6, "attention/value": 2}
    assert found["peak"]["bytes_by_layer"] == {"mu/mlp": 3000, "attention/value": 1000}


def test_names_are_joined_and_numbered_layers_summed():
    assert joined(["block/mlp/up", "block/mlp/down"]) == "block/mlp/{up, down}"
    totals = {f"layer_{number}/norm_1": 2 for number in range(3)} | {"norm_0": 1, "norm_1": 1}
    assert folded(totals) == {"layer_*/norm_1": 6, "norm_0": 1, "norm_1": 1}


def test_a_dump_without_names_still_has_its_passes(analyze):
    # The second loop takes a stack with a row for each of the first one's trips.
    assert analyze(without_metadata(SCANNED))["exposed_us_by_model_pass"] == {"backward": 24, "forward": 12}
    unlike = without_metadata(SCANNED)._replace(entry=without_metadata(SCANNED).entry.replace("trips=4", "trips=50"))
    assert {wait["loop"] for wait in analyze(unlike)["waits"]} == {"loop, 50 trips", "loop 2, 50 trips"}


@pytest.mark.parametrize("metadata", ['op_name="mul.255"', 'source_file="a.py" source_line=0', "stack_frame_id=9"])
def test_what_is_no_source_is_not_shown_as_one(analyze, tmp_path, capsys, metadata):
    sample = samples.CHAIN._replace(entry=samples.CHAIN.entry.replace("(feed)", f"(feed), metadata={{{metadata}}}"))
    found = analyze(sample)
    assert (found["waits"][0]["source"], found["has_sources"]) == ("", False)
    text = printed(capsys, "analyze", *sample.save(tmp_path))
    assert "mul.255" not in text
    assert NO_SOURCES in text


def test_a_transfer_with_no_line_borrows_its_readers(analyze):
    wait = analyze(SCANNED)["waits"][0]
    assert (wait["name"], wait["source"], wait["source_is_of_reader"]) == ("b_weight", "src/model.py:7", True)


def stack_tables(*stacks):
    """Each stack has (file, function, line) from the outermost frame on. Also returns the ids of the innermost."""
    files, functions, locations, frames, leaves = {}, {}, {}, {}, []
    for stack in stacks:
        parent = 0
        for file, function, line in stack:
            ids = files.setdefault(file, len(files) + 1), functions.setdefault(function, len(functions) + 1)
            location = locations.setdefault((*ids, line), len(locations) + 1)
            parent = frames.setdefault((location, parent), len(frames) + 1)
        leaves.append(parent)
    tables = {
        "FileNames": [f'"{name}"' for name in files],
        "FunctionNames": [f'"{name}"' for name in functions],
        "FileLocations": [f"{{file_name_id={a} function_name_id={b} line={line}}}" for a, b, line in locations],
        "StackFrames": [f"{{file_location_id={at} parent_frame_id={parent + 1}}}" for at, parent in frames],
    }
    rows = ("\n".join([title, *(f"{n} {row}" for n, row in enumerate(rows, 1))]) for title, rows in tables.items())
    return "\n" + "\n\n".join(rows) + "\n", leaves


@pytest.mark.parametrize("flax", ["env/site-packages/flax", "/opt/flax/flax"])
def test_the_line_is_the_one_that_tells_waits_apart(analyze, flax):
    launcher, dense = ("launch.py", "<module>", 33), (f"{flax}/linear.py", "Dense.__call__", 99)
    helper = "env/site-packages/maxtext/sharding.py", "constrain", 5
    model = "env/site-packages/maxtext/llama.py"
    tables, leaves = stack_tables(
        [launcher, (model, "build.<locals>.Attention.__call__", 10), helper],
        [launcher, (model, "Mlp.__call__", 20), helper],
        [launcher, (model, "Head.__call__", 30), dense],
    )
    moves = "".join(f"m{n} = A gather(p), metadata={{stack_frame_id={leaf}}}\n" for n, leaf in enumerate(leaves))
    entry = f"\np = A parameter(0)\n{moves}ROOT join = A work(m0, m1, m2)"
    waits = analyze(samples.Sample(entry, {"m0": 3, "m1": 2, "m2": 1, "join": 1}, tables))["waits"]
    assert [(wait["source"], *wait["layers"]) for wait in waits] == [
        (f"{model}:10", "Attention"), (f"{model}:20", "Mlp"), (f"{model}:30", "Head"),
    ]  # fmt: skip
