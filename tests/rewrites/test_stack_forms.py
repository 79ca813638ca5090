"""Parts of stacks, late stores, nested loops, buffers that are filled by hand, and loops of any length."""

import random
from collections import Counter
from pathlib import Path

import pytest

import autoreorder
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.rewrites.stacks import offload_stacks, proof, with_copy_streams
from autoreorder.rewrites.stacks.slices import Rows
from tests.rewrites.programs import LAYERS, hook_bytes
from tests.rewrites.scans import scans, taken
from tests.rewrites.test_stacks import transfers

MIB = 1 << 20  # a slice of the programs' stacks


def long_scans(trips):
    """Up through rows 1 to `trips` - 1 of a stack, and down again from row `trips`."""
    return scans(
        ("COUNTED(2,1)", f"COUNTED({trips - 1},1)"),
        ("COUNTED(3,0)", f"COUNTED({trips},0)"),
        ("padding=0_3|0_0", f"padding=0_{trips}|0_0"),
        ("STACK", f"f32[{trips + 1}|3,8]{{2,1,0}}"),
        *((f"{each}.3 = s32[] constant(3)", f"{each}.3 = s32[] constant({trips})") for each in ("l", "o", "r")),
        ("r.2 = s32[] constant(2)", f"r.2 = s32[] constant({trips - 1})"),
        is_major=True,
    )


@pytest.mark.parametrize("variant", ["", "late"])
def test_a_billion_trips_are_proved_and_one_that_is_missing_is_found(variant):
    module = long_scans(10**9)
    moved = offload_stacks(module, taken(module, variant))
    assert (autoreorder.analyze(moved).host_bytes > 96 * 10**9, autoreorder.check(module, moved)) == (True, [])
    short = parse_module(format_module(module).replace('"n":"999999999"', '"n":"999999998"'))
    assert all(each.loop for each in taken(short))  # the fill must stay
    assert autoreorder.check(short, parse_module(format_module(moved).replace('"n":"999999999"', '"n":"999999998"')))


def wrapping(modulus):
    """The backward loop's lower index is -2, 1 and 0, and `modulus` is added where it is negative."""
    index = """r.m = s32[] constant(MODULUS)  r.4 = s32[] constant(4)  r.straight = s32[] subtract(r.2, r.j)
      r.is.first = pred[] compare(r.j, r.0), direction=EQ  r.less = s32[] subtract(r.straight, r.4)
      r.signed = s32[] select(r.is.first, r.less, r.straight)
      r.is.negative = pred[] compare(r.signed, r.0), direction=LT
      r.raised = s32[] add(r.signed, r.m)  r.low = s32[] select(r.is.negative, r.raised, r.signed)"""
    return scans(("r.low = s32[] subtract(r.2, r.j)", index.replace("MODULUS", str(modulus))))


def test_an_index_that_wraps_is_proved_by_its_values():
    even, uneven = wrapping(4), wrapping(2)  # rows 2, 1, 0 and rows 0, 1, 0
    (stack,) = taken(even)
    moved = offload_stacks(even, [stack])
    assert (stack.loop, autoreorder.check(even, moved)) == ("", [])
    assert taken(uneven) == []
    tampered = format_module(moved).replace("r.m = s32[] constant(4)", "r.m = s32[] constant(2)")
    assert tampered != format_module(moved)
    assert autoreorder.check(uneven, parse_module(tampered))


@pytest.mark.parametrize(("name", "parked"), [("by_hand", 2), ("nested", 1)])
def test_a_stored_plan_may_park_a_stack_that_could_move_for_its_whole_life(name, parked):
    replay = autoreorder.ReorderPass(plan=Path(__file__).parents[1] / "released" / f"{name}_plan.json", strict=True)
    assert replay(hook_bytes(f"{name}_jax0.12"))
    (record,) = replay.records
    assert (record["outcome"], record["output"]["host_bytes"]) == ("replayed", parked * LAYERS * MIB)


@pytest.mark.parametrize("parts", [1, 64, 255])
def test_a_share_of_each_slice_goes_to_the_host_and_the_device_is_spared_as_much(parts):
    module = parse_proto(hook_bytes("rolled"))
    whole, divided = (autoreorder.analyze(offload_stacks(module, taken(module, "", n, MIB))) for n in (256, parts))
    assert (whole.host_bytes, divided.host_bytes) == (LAYERS * MIB, LAYERS * MIB * parts // 256)
    rest = LAYERS * MIB * (256 - parts) // 256
    assert divided.temporary_bytes - whole.temporary_bytes == pytest.approx(rest, abs=4096)


def test_a_short_slice_and_a_parked_stack_are_not_divided():
    assert not any(
        each.is_divisible for each in taken(scans()) + taken(parse_proto(hook_bytes("normalized")), "", 1, MIB)
    )


def test_a_late_store_is_done_before_the_writer_and_the_last_slice_follows_the_loop():
    module = scans()
    (late,) = taken(module, "late")
    moved = offload_stacks(module, [late])
    names = moved.computations["forward"].names
    assert names.index("fill.store-done.1") < names.index("saved.next")
    # The slice before the loop's first holds data, so the window begins with that.
    expected = {("main", True): 3, ("forward", True): 1, ("main", False): 3, ("backward", False): 2}
    assert Counter((each.computation, each.to_host) for each in late.transfers) == expected
    assert Counter(transfers(moved)) == Counter(each[:3] for each in late.transfers)


def test_a_buffer_that_is_filled_by_hand_loads_only_what_was_written():
    module = parse_proto(hook_bytes("by_hand_jax0.12"))
    in_loops = [
        [each.to_host for each in stack.transfers if each.computation != module.entry_name]
        for stack in taken(module, "", 256, MIB)
    ]
    assert sorted(in_loops) == [[True, False], [True, True, False, False]]  # the first `add` finds the fill


def test_inner_loops_slice_what_an_outer_one_carries():
    module = parse_proto(hook_bytes("nested_jax0.12"))
    chosen = taken(module, "accumulator", 256, MIB)
    found = [(each.size_bytes // MIB, bool(each.loop), each.variant) for each in chosen]
    assert found == [(LAYERS, False, "revisited"), (LAYERS, True, ""), (2, True, "accumulator")]
    assert autoreorder.analyze(offload_stacks(module, chosen)).host_bytes >= (LAYERS + LAYERS + 2) * MIB


def test_stacked_gradients_are_parked_without_storing_their_zeros():
    module = parse_proto(hook_bytes("normalized"))
    unfilled = [each for each in taken(module, "unfilled", 256, MIB) if each.variant]
    assert [[t.to_host for t in each.transfers if t.size_bytes == 3 * MIB] for each in unfilled] == [[False]] * 2
    assert not {each.instruction for each in unfilled} & offload_stacks(module, unfilled).entry.by_name.keys()


@pytest.mark.parametrize(
    ("jax_version", "parts", "streams"),
    [("0.11.2", 256, {True: "4", False: "5"}), ("0.12.2", 256, {True: "", False: ""}), ("", 9, {True: "", False: "5"})],
)
def test_each_direction_gets_a_stream_where_xla_would_not_give_it_one(jax_version, parts, streams):
    module = parse_proto(hook_bytes("rolled"))
    pinned = with_copy_streams(module, offload_stacks(module, taken(module, "", parts, MIB)), jax_version)
    starts = [e for c in opcodes.sequences(pinned) for e in c.instructions if opcodes.is_start(e) and e.shape.on_host]
    asked = {(opcodes.result_shape(e).on_host, e.frontend_attributes.get(opcodes.STREAM_ATTRIBUTE, "")) for e in starts}
    assert (asked, autoreorder.check(module, pinned)) == (set(streams.items()), [])


def test_a_few_iterations_tell_whether_all_slices_were_written():
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(3000):
        total, trips = rng.randint(2, 60), rng.randint(1, 70)

        def rows(trips, total=total):
            return Rows(rng.randint(-5, total + 5), rng.choice([-3, -2, -1, -1, 0, 1, 1, 2, 3]), trips, total)

        earlier = [rows(rng.randint(1, 70)) for _ in range(rng.randint(0, 4))]
        reader, *own = (rows(trips) for _ in range(rng.randint(1, 3)))
        passed = rng.randint(0, len(own))
        written, expected = {each.at(k) for each in earlier for k in range(each.trips)}, set()
        for k in range(trips):
            written.update(each.at(k) for each in own[:passed])
            expected.add(reader.at(k) in written)
            written.update(each.at(k) for each in own)
        assert set(proof._finds_written(reader, earlier, own, passed)) == expected
        outcomes[frozenset(expected)] += 1
    assert min(outcomes.values()) > 300
