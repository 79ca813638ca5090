import pytest

from autoreorder.durations.pricer import price
from autoreorder.durations.profile import read_profile
from autoreorder.hlo import opcodes
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.options import Options
from autoreorder.rewrites.candidates import SPLIT, SPLIT_SUMS
from autoreorder.rewrites.splitting import find_splits, parts_of, split_collectives

BIG, SMALL = "f32[1048576]{0}", "f32[8]{0}"
FOUR = f"({BIG}, {SMALL}, {BIG}, {SMALL})"
SUM = "channel_id=3, replica_groups={{0,1}}, use_global_device_ids=true, to_apply=sum"
PERMUTE = "channel_id=3, source_target_pairs={{0,1}}"
IN_PLACE = "output_to_operand_aliasing={{1,0}: (0, {}), {1,1}: (1, {}), {1,2}: (2, {}), {1,3}: (3, {})}"
WORK = f"work = {BIG} negate(e)"

FORMS = {
    "wrapped": f"""start = ({FOUR}, {FOUR}) async-start(a, b, c, d), calls=wrapped, {IN_PLACE}
        {WORK}  done = {FOUR} async-done(start)""",
    "dedicated": f"start = {FOUR} all-reduce-start(a, b, c, d), {SUM}  {WORK}  done = {FOUR} all-reduce-done(start)",
    "bare": f"{WORK}  done = {FOUR} all-reduce(a, b, c, d), {SUM}",
    "permute": f"""start = ({FOUR}, {FOUR}) collective-permute-start(a, b, c, d), {PERMUTE}
        {WORK}  done = {FOUR} collective-permute-done(start)""",
}


def module_of(form, results="first, done#1, done#2, done#3"):
    wrapped = f"""wrapped {{
      p = {BIG} parameter(0)  q = {SMALL} parameter(1)  r = {BIG} parameter(2)  s = {SMALL} parameter(3)
      ROOT sums = {FOUR} all-reduce(p, q, r, s), {SUM}
    }}"""
    return parse_module(f"""HloModule m, is_scheduled=true, num_partitions=2
    sum {{ x = f32[] parameter(0)  y = f32[] parameter(1)  ROOT z = f32[] add(x, y) }}
    {wrapped if "wrapped" in form else ""}
    ENTRY main {{
      a = {BIG} parameter(0)  b = {SMALL} parameter(1)  c = {BIG} parameter(2)  d = {SMALL} parameter(3)
      e = {BIG} parameter(4)
      {form}
      first = {BIG} get-tuple-element(done), index=0
      ROOT all = {FOUR} tuple({results})
    }}""")


def split(module):
    return split_collectives(module, find_splits(module, (SPLIT, SPLIT_SUMS)).candidates)


def origin(module, name):
    """The parameter of which a result is the sum or the permutation."""
    instruction, number = module.entry.by_name[name], 0
    while instruction.opcode != "parameter":
        operand = 0
        if instruction.opcode == "get-tuple-element":
            number = instruction.number
        elif not opcodes.is_done(instruction):
            operand, number = number, 0
        instruction = module.entry.by_name[instruction.operands[operand]]
    return instruction.name


@pytest.mark.parametrize("form", FORMS)
def test_large_arrays_go_alone_and_small_ones_together(form):
    text = format_module(split(module_of(FORMS[form])))
    module = parse_module(text)
    parts = [each for each in module.entry.instructions if opcodes.kind(module, each) in opcodes.COLLECTIVES]
    assert [each.operands for each in parts] == [("a",), ("b", "d"), ("c",)]
    assert [opcodes.wrapped(module, each).attribute("channel_id") for each in parts] == ["3", "4", "5"]
    assert [origin(module, name) for name in module.entry.root.operands] == ["a", "b", "c", "d"]
    assert [opcodes.result_shape(each).text for each in parts] == [BIG, f"({SMALL}, {SMALL})", BIG]


def test_the_parts_are_found_again():
    module = module_of(FORMS["wrapped"])
    (whole,) = find_splits(module, [SPLIT_SUMS]).candidates
    assert parts_of(split(module), whole) == ["start.part0", "start.part1", "start.part2"]


def test_parts_stay_in_place():
    starts = filter(opcodes.is_start, split(module_of(FORMS["wrapped"])).entry.instructions)
    alone = "{{1}: (0, {})}"
    assert [each.attribute("output_to_operand_aliasing") for each in starts] == [
        alone,
        "{{1,0}: (0, {}), {1,1}: (1, {})}",
        alone,
    ]


@pytest.mark.parametrize(("work", "order"), [(WORK, "sssddd"), ("", "sdsdsd")])
def test_parts_with_empty_windows_do_not_meet(work, order):
    module = split(module_of(FORMS["dedicated"].replace(WORK, work)))
    assert "".join(each.name[0] for each in module.entry.instructions if ".part" in each.name) == order


def test_a_reader_of_the_whole_tuple_gets_a_new_one():
    module = split(module_of(f"{FORMS['bare']}  both = {FOUR} opt-barrier(done)", "first, both#1, both#2, both#3"))
    (rebuilt,) = module.entry.operands_of(module.entry.by_name["both"])
    assert [origin(module, name) for name in rebuilt.operands] == ["a", "b", "c", "d"]


def test_sums_are_a_kind_of_their_own():
    kinds = {form: [each.kind for each in find_splits(module_of(FORMS[form]), [SPLIT]).candidates] for form in FORMS}
    assert kinds == {"wrapped": [], "dedicated": [], "bare": [], "permute": [SPLIT]}


def test_an_all_to_all_is_not_a_combined_collective():
    module = module_of(f"done = {FOUR} all-to-all(a, b, c, d), replica_groups={{{{0,1,2,3}}}}")
    assert find_splits(module, (SPLIT, SPLIT_SUMS)) == ([], [])


def test_an_annotated_collective_is_left_alone():
    module = module_of(FORMS["bare"] + ', frontend_attributes={latency_metadata="5000"}')
    candidates, (refusal,) = find_splits(module, [SPLIT_SUMS])
    assert (candidates, refusal.reason) == ([], "an annotation gives it a group or a time as a whole")


@pytest.mark.parametrize("form", ["wrapped", "dedicated"])
def test_parts_share_a_profiled_time_as_the_model_does(form, tmp_path):
    module, cluster = module_of(FORMS[form]), Options().cluster
    whole_ns = price(module, cluster).works["main", "start"].duration_ns
    (tmp_path / "p.pbtxt").write_text(f'costs {{ name: "start" cost_us: {3 * whole_ns / 1000} }}')
    modelled, profiled = (price(split(module), cluster, each) for each in (None, read_profile(tmp_path / "p.pbtxt")))
    for part in (("main", f"start.part{number}") for number in (0, 1, 2)):
        assert profiled.works[part].duration_ns == pytest.approx(3 * modelled.works[part].duration_ns, rel=1e-3)


@pytest.mark.parametrize("operand", [BIG, f"({BIG})"], ids=["dedicated", "shorthand for async-start"])
def test_a_part_spells_its_one_operand_as_the_module_does(operand):
    other = (
        f"one = ({operand}, {BIG}) collective-permute-start(e), {PERMUTE}  sent = {BIG} collective-permute-done(one)"
    )
    parts = split(module_of(f"{other}  {FORMS['permute']}")).entry.by_name
    assert parts["start.part0"].shape.text == f"({operand}, {BIG})"
