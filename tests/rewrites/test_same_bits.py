"""Modules from the real GPU compiler give the same bits on the CPU after every rewrite, and planted faults do not."""

import re
from dataclasses import replace

import numpy as np
import pytest

import autoreorder
from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.rewrites.candidates import OFFLOAD, RECOMPUTE, SPLIT, SPLIT_SUMS, UNFILL
from autoreorder.rewrites.copies import Copy, add_copies
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.recomputation import why_not_recomputed
from autoreorder.rewrites.splitting import find_splits, split_collectives
from autoreorder.rewrites.stacks import offload_stacks
from autoreorder.rewrites.stacks.fills import allocate
from autoreorder.rewrites.stacks.unfilling import drop_fills, find_fills
from tests.compiler.support import needs_hook
from tests.rewrites.on_cpu import arguments_for, run_all
from tests.rewrites.programs import LAYERS, TOKENS, WIDTH, hook_bytes
from tests.rewrites.scans import scans, taken

pytestmark = needs_hook

SCANNED = ("rolled", "double_buffered", "double_buffered_jax0.12", "accumulated", "minor axis", "major axis")
FORMS = {
    "late": ("late", 256),
    "divided": ("", 100),
    "late and divided": ("late", 37),
    "unfilled": ("unfilled", 256),
    "accumulator": ("accumulator", 200),
}
REWRITTEN = [
    ("minor axis", "late"),
    ("rolled", "divided"),
    ("double_buffered", "late and divided"),
    ("normalized", "unfilled"),
    ("by_hand_jax0.12", "divided"),
    ("nested_jax0.12", "accumulator"),
    *((name, "stacks") for name in SCANNED),
    *((name, "parked") for name in ("normalized", "double_buffered")),
    *((name, UNFILL) for name in ("rolled", "double_buffered", "by_hand_jax0.12")),
    *(("sharded", kind) for kind in (SPLIT, OFFLOAD, RECOMPUTE)),
]
# In which module and rewrite each is planted, and whether it shows only where async copies run at their dones.
FAULTS = {
    "wrong slice": ("rolled", "stacks", False),
    "early prefetch": ("double_buffered", "stacks", False),
    "store never awaited": ("rolled", "stacks", True),
    "lost store": ("minor axis", "stacks", False),
    "crossed parts": ("sharded", SPLIT, False),
    "crossed loads": ("sharded", OFFLOAD, False),
    "swapped factors": ("sharded", RECOMPUTE, False),
    "shifted piece": ("rolled", "divided", False),
    "lost piece": ("rolled", "divided", False),
    "lost last store": ("double_buffered", "late and divided", False),
    "late store never awaited": ("minor axis", "late", True),
    "blank first window": ("minor axis", "late", False),
    "blank fill": ("by_hand_jax0.12", "divided", False),
    "fill that is read": ("by_hand_jax0.12", UNFILL, False),
    "sum never stored": ("nested_jax0.12", "accumulator", False),
}


def given(name):
    return scans(is_major=name == "major axis") if "axis" in name else parse_proto(hook_bytes(name))


def rewritten(module, kind):
    """With every candidate taken, which is more than a search would choose."""
    if kind in ("stacks", "parked"):
        return offload_stacks(module, [each for each in taken(module) if kind == "parked" or not each.loop])
    if kind == UNFILL:
        return drop_fills(module, find_fills(module, 1).candidates)
    if kind in FORMS:
        return offload_stacks(module, taken(module, *FORMS[kind]))
    module = split_collectives(module, find_splits(module, (SPLIT, SPLIT_SUMS)).candidates)
    if kind == SPLIT:
        return module
    flow, copies = flow_of(module.entry), []
    for value, (at, readers) in enumerate(zip(flow.values.maker, flow.values.readers, strict=True)):
        maker, work = flow.instructions[at], flow.instructions[flow.start[at]]
        is_plain = readers and value not in flow.bound and not opcodes.is_start(maker) and maker.operands
        if is_plain and (kind == OFFLOAD or not why_not_recomputed(module, work)):
            reader = flow.values.path[value], flow.instructions[readers[-1]].name
            copies.append(Copy(kind, module.entry_name, maker.name, (reader,)))
    return add_copies(module, copies)[0]


def reordered(module):
    return autoreorder.optimize(module, minimize="memory", effort="low", solver="local-search").module


def skip(draft, start, kept):
    """Takes out a copy. What it gave is then its operand `kept`."""
    (done,) = draft.users(start.name)
    draft.redirect(done.name, start.operands[kept])
    draft.remove(done.name)
    draft.remove(start.name)


def plant(fault, module):
    editor = Editor(module)

    def named(pattern):
        sequences = (editor[each.name] for each in opcodes.sequences(module))
        return [(draft, each) for draft in sequences for each in draft if re.fullmatch(pattern, each.name)]

    if fault == "wrong slice":
        load = editor["fused_load"]
        config = re.sub(r'(byte_offset":")\d+', r"\g<1>0", load[load.root_name].attribute_text)
        load.update(replace(load[load.root_name], attribute_text=config))
    elif fault == "early prefetch":
        draft, start = next(pair for pair in named(r".*load-start.*") if pair[1].control_predecessors)
        draft.update(start.edited(control_predecessors=()))
        draft.move(start.name, max(map(draft.place, start.operands)) + 1)
    elif fault == "store never awaited":  # its source, which the loop carries, is overwritten first
        ((draft, done),) = named(".*store-done")
        for each in draft:
            draft.update(each.edited(control_predecessors=()))
        draft.move(done.name, draft.place(draft.root_name))
    elif fault == "lost store":
        skip(*named(r".*store-start.*")[0], 0)
    elif fault == "lost last store":
        skip(*named(r".*store-start\.2")[-1], 0)
    elif fault == "lost piece":
        skip(*named(r".*fetch-start.*")[0], 1)
    elif fault == "shifted piece":  # its index and its offset agree
        keep = editor["fused_keep"]
        piece = next(each for each in keep if each.opcode == "dynamic-slice")
        keep.update(keep[piece.operands[2]].edited(literal="0"))
        keep.update(replace(piece, attribute_text=re.sub(r'(byte_offset":")\d+', r"\g<1>0", piece.attribute_text)))
    elif fault == "late store never awaited":
        draft, done = named(".*store-done.*")[0]
        for each in draft:
            draft.update(each.edited(control_predecessors=()))
        draft.move(done.name, draft.place(draft.root_name))
    elif fault in ("blank first window", "blank fill"):
        pattern = r".*load-done" if fault == "blank first window" else r"window.*"
        draft, given = [pair for pair in named(pattern) if pair[1].opcode in ("async-done", "fusion")][-1]
        draft.redirect(given.name, allocate(draft, "blank", given.shape, given.name))
    elif fault == "fill that is read":
        for draft, fill in named(r".*broadcast.*"):
            draft.redirect(fill.name, allocate(draft, "blank", fill.shape, fill.name))
    elif fault == "sum never stored":
        draft, start = next(pair for pair in named(r".*store-start.*") if pair[1].opcode == "copy-start")
        (done,) = draft.users(start.name)
        draft.redirect(done.name, next(each.name for each in draft if each.shape == done.shape))
        draft.remove(done.name)
        draft.remove(start.name)
    elif fault == "swapped factors":
        draft, clone = named(r"custom-call.*remat")[0]
        draft.update(clone.edited(operands=clone.operands[::-1]))
    else:
        starts = named(r"all-gather-start.*part\d" if fault == "crossed parts" else r".*load-start.*")
        (draft, first), *_, (_, last) = starts
        draft.set_operand(last.name, 0, first.operands[0])
    return editor.finish()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    modules = {name: given(name) for name, _ in REWRITTEN}
    changed = {(name, kind): rewritten(modules[name], kind) for name, kind in REWRITTEN}
    jobs = {name: (module, False) for name, module in modules.items()}
    for (name, kind), module in changed.items():
        searched = reordered(module)
        jobs |= {f"{name} {kind} early": (searched, False), f"{name} {kind} late": (searched, True)}
    for fault, (name, kind, late) in FAULTS.items():
        jobs[fault] = plant(fault, changed[name, kind]), late
    return run_all(jobs, tmp_path_factory.mktemp("cpu"))


def test_the_lowered_modules_compute_what_the_programs_do(results):
    (y0,) = arguments_for([(3, 1, 8)])
    y1 = np.sin(y0)
    y2 = np.sin(y1)
    by_hand = ((y2 * np.cos(y2) + y2) * y2 + y1) * y1 + y0
    assert results["minor axis"]["squares"] == pytest.approx(np.square(by_hand).sum(), rel=1e-5)

    ups, downs, x = arguments_for([(LAYERS, WIDTH, 2 * WIDTH), (LAYERS, 2 * WIDTH, WIDTH), (TOKENS, WIDTH)])
    saved, squares = [], 0.0
    for up, down in zip(ups, downs, strict=True):
        saved.append((x, np.tanh(x @ up), up, down))
        x = x + saved[-1][1] @ down
    gradient = 2 * x
    for x, hidden, up, down in reversed(saved):
        inner = gradient @ down.T * (1 - hidden**2)
        squares += np.square(hidden.T @ gradient).sum() + np.square(x.T @ inner).sum()
        gradient = gradient + inner @ up.T
    assert results["rolled"]["squares"] == pytest.approx(squares, rel=1e-4)


@pytest.mark.parametrize(("name", "kind"), REWRITTEN)
def test_a_rewritten_and_reordered_module_gives_the_same_bits(results, name, kind):
    """The sums that are split here have two terms, whose order does not matter."""
    assert 0 < results[name]["squares"] < np.inf
    assert results[f"{name} {kind} early"] == results[f"{name} {kind} late"] == results[name]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_changes_the_bits(results, fault):
    assert results[fault]["digest"] != results[FAULTS[fault][0]]["digest"]
