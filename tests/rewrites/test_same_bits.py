"""Modules from the real GPU compiler give the same bits on the CPU after every rewrite, and planted faults do not."""

import re
from dataclasses import replace

import numpy as np
import pytest

import autoreorder
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.values import Values
from autoreorder.rewrites.candidates import OFFLOAD, RECOMPUTE, SPLIT, SPLIT_SUMS
from autoreorder.rewrites.copies import Copy, add_copies
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.recomputation import why_not_recomputed
from autoreorder.rewrites.splitting import find_splits, split_collectives
from autoreorder.rewrites.stacks import find_stacks, offload_stacks
from tests.compiler.support import needs_hook
from tests.rewrites.on_cpu import arguments_for, run_all
from tests.rewrites.programs import LAYERS, TOKENS, WIDTH, hook_bytes
from tests.rewrites.scans import scans

pytestmark = needs_hook

SCANNED = ("rolled", "double_buffered", "double_buffered_jax0.12", "accumulated", "minor axis", "major axis")
REWRITTEN = [
    *((name, "stacks") for name in SCANNED),
    *((name, "parked") for name in ("normalized", "double_buffered")),
    *(("sharded", kind) for kind in (SPLIT, OFFLOAD, RECOMPUTE)),
]
# Each fault shows where async copies run at their starts, or else where they run at their dones.
FAULTS = {
    "wrong slice": ("rolled", False),
    "early prefetch": ("double_buffered", False),
    "store never awaited": ("rolled", True),
    "lost store": ("minor axis", False),
    "crossed parts": ("sharded", False),
    "crossed loads": ("sharded", False),
    "swapped factors": ("sharded", False),
}


def given(name):
    return scans(is_major=name == "major axis") if "axis" in name else parse_proto(hook_bytes(name))


def rewritten(module, kind):
    """With every candidate taken, which is more than a search would choose."""
    if kind in ("stacks", "parked"):
        offered = find_stacks(module, 1).candidates
        return offload_stacks(module, [each for each in offered if kind == "parked" or not each.loop])
    module = split_collectives(module, find_splits(module, (SPLIT, SPLIT_SUMS)).candidates)
    if kind == SPLIT:
        return module
    values, entry = Values(module.entry), module.entry
    copies = []
    for value, readers in values.readers.items():
        maker = entry.by_name[value.maker]
        work = entry.by_name[maker.operands[0]] if opcodes.is_done(maker) else maker
        is_plain = readers and value not in values.bound and not opcodes.is_start(maker) and maker.operands
        if is_plain and (kind == OFFLOAD or not why_not_recomputed(module, work)):
            copies.append(Copy(kind, entry.name, maker.name, ((value.path, readers[-1].name),)))
    return add_copies(module, copies)[0]


def reordered(module):
    return autoreorder.optimize(module, minimize="memory", effort="low", solver="local-search").module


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
        draft, start = named(r".*store-start.*")[0]
        (done,) = draft.users(start.name)
        draft.redirect(done.name, start.operands[0])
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
    kinds = {"crossed parts": SPLIT, "crossed loads": OFFLOAD, "swapped factors": RECOMPUTE}
    for fault, (name, late) in FAULTS.items():
        jobs[fault] = plant(fault, changed[name, kinds.get(fault, "stacks")]), late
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
