"""Collectives that run a trip ahead or late: what moves, that the bits stay, and that each planted fault is caught."""

import re
from functools import cache

import pytest

import autoreorder
from autoreorder.hlo import opcodes
from autoreorder.hlo.pipelined import moves_of, with_move
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.text_writer import format_module
from autoreorder.rewrites.barriers import without_barriers
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.pipelining import find_pipelines, pipeline_collectives
from tests import tiny
from tests.compiler.support import finish, needs_gpu_compiler, needs_hook, start_python
from tests.rewrites.on_cpu import run_all
from tests.rewrites.programs import hook_bytes
from tests.search.test_rewrite_option import replayed as replay

MOVES = {"gathering": ["ahead"], "stacking": ["ahead", "ahead", "late"], "accumulating": ["late"]}

LAYER = """
slice { w = f32[4,500]{1,0} parameter(0)  n = s32[] parameter(1)  zero = s32[] constant(0)
  ROOT row = f32[1,500]{1,0} dynamic-slice(w, n, zero), dynamic_slice_sizes={1,500} }
count { m = s32[] parameter(0)  one = s32[] constant(1)  ROOT sum = s32[] add(m, one) }
more { tested = STATE parameter(0)  ROOT go = pred[] constant(true) }
body {
  state = STATE parameter(0)
  i = s32[] get-tuple-element(state), index=0
  weights = f32[4,500]{1,0} get-tuple-element(state), index=1
  h = f32[2,500]{1,0} get-tuple-element(state), index=2
  shard = f32[1,500]{1,0} fusion(weights, i), kind=kLoop, calls=slice
  whole = f32[2,500]{1,0} all-gather(shard), channel_id=1, replica_groups={{0,1}}, dimensions={0}
  product = f32[2,500]{1,0} gemm(h, whole)
  h.next = f32[2,500]{1,0} copy(product)
  i.next = s32[] fusion(i), kind=kLoop, calls=count
  ROOT following = STATE tuple(i.next, weights, h.next)
}"""
ENTRY = """
  given = f32[4,500]{1,0} parameter(0)
  x = f32[2,500]{1,0} parameter(1)
  nought = s32[] constant(0)
  i.first = s32[] copy(nought)
  h.first = f32[2,500]{1,0} copy(x)
  initial = STATE tuple(i.first, given, h.first)
  loop = STATE while(initial), condition=more, body=body, trips=100
  ROOT out = f32[2,500]{1,0} get-tuple-element(loop), index=2"""
COSTS = {"whole": 1000, "product": 3000, "shard": 0, "h.next": 0, "i.next": 0, "i.first": 0, "h.first": 0}


def layers(*changes):
    """100 trips, each of which waits 1 ms for its weights and then multiplies for 3."""
    text = tiny.text(ENTRY, LAYER).replace("STATE", "(s32[], f32[4,500]{1,0}, f32[2,500]{1,0})")
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return tiny.parse_module(text, "tiny.hlo")


def loops(module):
    return [each for c in opcodes.sequences(module) for each in c.callers if each.opcode == "while"]


def pipelined(module):
    lifted = without_barriers(module)
    return pipeline_collectives(lifted, find_pipelines(lifted, tiny.target()).candidates)


@cache
def given(name):
    return parse_proto(hook_bytes(name))


def test_only_the_first_gather_is_waited_for():
    assert tiny.best_us(layers(), COSTS) == 400_000
    result = tiny.optimize(layers(), COSTS, rewrite="all")
    assert result.output.step_us == pytest.approx(301_000, rel=0.002)  # and the copy of each gathered array
    assert [(each.kind, each.instruction) for each in result.rewrites] == [("pipeline", "whole")]


@pytest.mark.parametrize("options", [{"rewrite": "offload,recompute,split"}, {"keep_collective_order": True}])
def test_it_can_be_ruled_out(options):
    assert tiny.best_us(layers(), COSTS, **{"rewrite": "all"} | options) == 400_000


def test_it_is_not_taken_where_nothing_could_hide_it():
    assert not tiny.optimize(layers(), COSTS | {"product": 0}, rewrite="all").rewrites


def test_a_plan_replays_it(tmp_path):
    found = tiny.optimize(layers(), COSTS, rewrite="pipeline")
    found.save_plan(tmp_path / "plan.json")
    renamed = layers(("whole", "gathered"))
    replayed = replay(renamed, tmp_path / "plan.json")
    assert [moves_of(each) for each in loops(replayed.module)] == [[("ahead", "gathered")]]
    assert format_module(replayed.module) == format_module(found.module).replace("whole", "gathered")


def test_the_proof_does_not_follow_the_trips():
    source = layers(('"n":"100"', '"n":"1000000000"'))
    assert autoreorder.check(source, pipelined(source)) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (('"n":"100"', '"n":"0"'), "not known to run twice"),
        (('"n":"100"', '"n":"1"'), "not known to run twice"),
        (("known_trip_count", "nothing"), "not known to run twice"),
        (("fusion(weights, i), kind=kLoop, calls=slice", "slice(h), slice={[0:1], [0:500]}"), "needed at once"),
        (("fusion(weights, i), kind=kLoop, calls=slice", 'custom-call(weights), custom_call_target="f"'), "pure"),
        (("dimensions={0}", 'dimensions={0}, frontend_attributes={_scheduling_group_id="1"}'), "annotation"),
        (('$gemm"', '$gemm", output_to_operand_aliasing={{}: (1, {})}'), "may overwrite its result"),
    ],
)
def test_what_cannot_move_stays_with_its_reason(change, reason):
    offer = find_pipelines(layers(change), tiny.target())
    assert not offer.candidates
    assert reason in offer.refusals[0].reason


@pytest.mark.parametrize(
    ("direction", "name", "change", "reason"),
    [
        ("late", "whole", ("", ""), "product cannot move with it|needed at once"),
        ("ahead", "product", ("", ""), "it is no collective"),
        ("ahead", "whole", ('"n":"100"', '"n":"0"'), "not known to run"),
        ("ahead", "whole", ("fusion(weights, i), kind=kLoop, calls=slice", "rng(i, i)"), "shard cannot move with it"),
    ],
)
def test_a_claim_is_no_proof(direction, name, change, reason):
    source = layers(change)
    editor = Editor(source)
    editor["main"].update(with_move(source.entry.by_name["loop"], direction, name))
    (fault,) = autoreorder.check(source, editor.finish())
    assert re.match(f"{name} cannot run a trip {direction}: .*({reason})", fault)


def test_check_refuses_it_where_the_order_of_collectives_is_kept():
    (fault,) = autoreorder.check(layers(), pipelined(layers()), keep_collective_order=True)
    assert "other ranks rely on the order" in fault


@pytest.mark.parametrize("name", MOVES)
def test_the_gpu_compilers_loops_are_moved_and_proved(name):
    moved = pipelined(given(name))
    assert sorted(direction for each in loops(moved) for direction, _ in moves_of(each)) == MOVES[name]
    assert autoreorder.check(given(name), moved) == []
    assert not find_pipelines(moved, tiny.target()).candidates


# The program of each fault.
FAULTS = {
    "this trip's slice": "gathering",
    "the offsets of this trip": "gathering",
    "nothing gathered at first": "gathering",
    "gathered over what is still read": "gathering",
    "the first sum is kept": "accumulating",
    "the last sum is lost": "accumulating",
    "the counter is kept too late": "accumulating",
    "the first trip writes another slice": "stacking",
}


def planted(fault):
    source = given(FAULTS[fault])
    editor = Editor(moved := pipelined(source))
    main, body = editor[moved.entry_name], editor[loops(moved)[-1].called[1]]

    def named(sequence, pattern):
        return [each for each in sequence if re.fullmatch(pattern, each.name)][-1]

    if fault == "this trip's slice":
        counter = named(body, r".*next\.clone")
        body.redirect(counter.name, counter.operands[0])
        body.move(named(body, "loop_add_fusion").name, len(body.order) - 1)
    elif fault == "the offsets of this trip":
        fused = editor[opcodes.wrapped(moved, named(body, r"fusion-start.*ahead\.clone")).called[0]]
        old = next(
            c.by_name[name]
            for name in fused[fused.root_name].aliases
            for c in source.computations.values()
            if name in c.by_name
        )
        fused.update(fused[fused.root_name].edited(attributes=old.attributes))
    elif fault == "nothing gathered at first":
        done = named(main, r"all-gather-done.*")
        place, target = main.place(done.name), '"AllocateBuffer"'
        main.redirect(done.name, main.add("unset", "custom-call", done.shape, place=place, custom_call_target=target))
    elif fault == "gathered over what is still read":
        for each in [each for each in body if re.match(r"all-gather|.*ahead\.clone", each.name)]:
            body.move(each.name, body.place(named(body, r"custom-call.*").name))
        if (last := body[body[body.root_name].operands[-1]]).opcode == "copy":
            body.move(last.name, body.place(named(body, r"custom-call.*").name))
    elif fault == "the first sum is kept":
        main.update(named(main, "has_run").edited(literal="1"))
    elif fault == "the last sum is lost":
        last = named(main, r"loop_add_fusion\.last\.clone")
        main.redirect(last.name, last.operands[1])
    elif fault == "the counter is kept too late":
        body.move(
            next(each.name for each in body if each.opcode == "copy" and not each.shape.dimensions), len(body.order) - 1
        )
    else:
        index = named(main, r"carried.*")
        main.set_operand(index.name, 0, main.add("far", "constant", index.shape, place=0, literal=9))
    return editor.finish()


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier_catches_a_planted_fault(fault):
    assert autoreorder.check(given(FAULTS[fault]), planted(fault))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """On two CPU devices, each with data of its own."""
    jobs = {fault: (planted(fault), False) for fault in FAULTS}
    for name in MOVES:
        searched = autoreorder.optimize(pipelined(given(name)), effort="low", memory_limit=None).module
        jobs |= {name: (given(name), False), f"{name} early": (searched, False), f"{name} late": (searched, True)}
    return run_all(jobs, tmp_path_factory.mktemp("cpu"))


@needs_hook
@pytest.mark.parametrize("name", MOVES)
def test_the_bits_stay(results, name):
    assert 0 < results[name]["squares"] < float("inf")
    assert results[f"{name} early"] == results[f"{name} late"] == results[name]


@needs_hook
@pytest.mark.parametrize("fault", [each for each in FAULTS if each != "the first trip writes another slice"])
def test_a_planted_fault_changes_the_bits(results, fault):
    """The slice that a wrong first trip writes is written again here, as all are."""
    assert results[fault]["digest"] != results[FAULTS[fault]]["digest"]


@needs_gpu_compiler
def test_xla_compiles_both_forms_under_its_default_flags_and_allocates_what_was_predicted():
    found = finish(start_python("-m", "tests.rewrites.looped", "compile"))[0]
    assert [each["moves"] for each in found] == [["ahead"], ["late"]]
    for each in found:
        assert each["predicted_bytes"] == each["allocated_bytes"]
        assert each["after_us"] < 0.99 * each["before_us"]
