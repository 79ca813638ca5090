from collections import Counter

import pytest

import autoreorder
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.rewrites.stacks import find_stacks, offload_stacks, transfers_of
from tests.compiler.support import finish, needs_gpu_compiler, start_python
from tests.rewrites.programs import LAYERS, TOKENS, WIDTH, hook_bytes
from tests.rewrites.scans import SLICE_BYTES, scans, taken


def moved(module):
    return offload_stacks(module, taken(module))


def transfers(module):
    """As they stand in a rewritten module."""
    for computation in opcodes.sequences(module):
        for start in (each for each in computation.instructions if opcodes.is_start(each) and each.shape.on_host):
            result = opcodes.result_shape(start)
            size_bytes = (start.shape.at((0, 1)) if result.on_host else result).size_bytes
            yield computation.name, size_bytes, result.on_host


def configs(module, computation):
    starts = (each for each in module.computations[computation].instructions if "load-start" in each.name)
    fused = (module.callees(opcodes.wrapped(module, each))[0] for each in starts)
    return [each.root.backend_config["dynamic_slice_config"] for each in fused]


@pytest.mark.parametrize("is_major", [False, True])
def test_a_candidate_lists_the_copies_that_it_adds(is_major):
    module = scans(is_major=is_major)
    (candidate, _), refusals = find_stacks(module, 1)
    assert (candidate.instruction, candidate.size_bytes, refusals) == ("fill", 4 * SLICE_BYTES, [])
    assert (candidate.writer, candidate.copies) == (("forward", "saved.next"), ("again",))
    expected = {("main", True): 2, ("forward", True): 1, ("main", False): 2, ("backward", False): 2}
    assert Counter((each.computation, each.to_host) for each in candidate.transfers) == expected
    assert Counter(transfers(moved(module))) == Counter(each[:3] for each in candidate.transfers)
    assert len(transfers_of(moved(module), candidate)) == 7
    assert [each.after for each in candidate.transfers if each.computation == "forward"] == [("saved.next",)]


@pytest.mark.parametrize("name", ["rolled", "double_buffered", "double_buffered_jax0.12", "accumulated"])
def test_no_stack_of_activations_stays_on_the_device(name):
    module = parse_proto(hook_bytes(name))
    candidates = [each for each in taken(module) if not each.loop]
    rewritten = offload_stacks(module, candidates)
    assert len(candidates) == (3 if "double" in name else 1)
    assert {each.size_bytes for each in candidates} <= {LAYERS * TOKENS * WIDTH * 4 * n for n in (1, 2)}
    assert Counter(transfers(rewritten)) == Counter(each[:3] for c in candidates for each in c.transfers)
    assert autoreorder.analyze(rewritten).temporary_bytes < autoreorder.analyze(module).temporary_bytes


def test_the_first_slice_of_a_body_is_loaded_an_iteration_ahead():
    rewritten = parse_module(format_module(moved(scans())))
    row = SLICE_BYTES
    ahead = {"loop_index": "0", "byte_offset": str(2 * row), "byte_stride": str(-row)}  # slice 3 - (j + 1)
    assert configs(rewritten, "backward") == [ahead, ahead]  # the other reads slice 2 - j
    assert [each["byte_offset"] for each in configs(rewritten, "main")] == [str(2 * row), str(3 * row)]
    body = rewritten.computations["backward"]
    assert [each.text for each in body.root.shape.elements[2:]] == ["f32[4,3,8]{2,1,0:S(5)}", "f32[1,3,8]{2,1,0}"]
    start = body.by_name[body.by_name[body.root.operands[3]].operands[0]]
    assert start.control_predecessors == ("sum.next",)


def test_offsets_are_spelled_as_the_module_spells_them():
    nested = ('{"byte_offset":"0","byte_stride":"0"}', '{"linear":{"byte_offset":"0","byte_stride":"0"}}')
    assert configs(moved(scans(nested)), "main")[0] == {"linear": {"byte_offset": "192", "byte_stride": "0"}}


@pytest.mark.parametrize(("jax_version", "key"), [("0.11.2", "byte_offset"), ("0.12.1", "linear"), ("", "linear")])
def test_with_no_config_in_the_module_the_version_decides(jax_version, key):
    module = scans(('"dynamic_slice_config"', '"other"'))
    assert key in configs(offload_stacks(module, taken(module), jax_version), "main")[0]


def test_a_shared_fill_goes_on_filling_the_other_arrays():
    module = parse_proto(hook_bytes("double_buffered"))
    first, second = [each for each in taken(module) if each.instruction.startswith("get-tuple")]
    (shared,) = module.entry.by_name[first.instruction].operands
    assert len(offload_stacks(module, [first]).entry.by_name[shared].shape.elements) == 1
    assert shared not in offload_stacks(module, [first, second]).entry.by_name


@pytest.mark.parametrize(("other_user", "stays"), [("", False), ("spare = STACK negate(empty)", True)])
def test_a_fill_that_is_a_copy_goes_and_takes_an_unused_original_along(other_user, stays):
    copied = f"""empty = STACK custom-call(), custom_call_target="AllocateBuffer"
        own = STACK copy(empty)  {other_user}
        fill = STACK fusion(own, x, nought), kind=kLoop, calls=write.first"""
    write_first = """write.first {
        v.stack = STACK parameter(0)  v.y = SLICE parameter(1)  v.0 = s32[] parameter(2)
        ROOT v.update = STACK dynamic-update-slice(v.stack, v.y, v.0, v.0, v.0)
    }
    ENTRY"""
    module = scans(("fill = STACK fusion(x), kind=kLoop, calls=padded", copied), ("ENTRY", write_first))
    assert [each.instruction for each in taken(module)] == ["own"]
    assert {"empty", "own"} & moved(module).entry.by_name.keys() == ({"empty"} if stays else set())


def test_a_stack_that_is_needed_whole_is_parked_for_each_loop():
    module = scans(("STACK copy(three)", "STACK negate(three)"), is_major=True)
    candidates, refusals = taken(module), find_stacks(module, 1).refusals
    assert ([(each.instruction, each.loop) for each in candidates], refusals) == (
        [("four", "down"), ("fill", "up")],
        [],
    )
    whole = [[each.to_host for each in c.transfers if each.size_bytes == 4 * SLICE_BYTES] for c in candidates]
    assert whole == [[True], [True, False]]  # nothing takes it from `down`
    rewritten = offload_stacks(module, candidates)
    assert [len(transfers_of(rewritten, each)) for each in candidates] == [len(each.transfers) for each in candidates]
    assert autoreorder.check(module, rewritten) == []
    assert rewritten.entry.by_name["four.store-start"].control_predecessors == ("up",)


def test_only_a_stack_with_contiguous_slices_is_parked():
    candidates, refusals = find_stacks(scans(("STACK copy(three)", "STACK negate(three)")), 1)
    assert (candidates, refusals[-1].reason) == ([], "it is needed whole, and its slices are not contiguous")


def test_small_stacks_are_not_offered():
    assert find_stacks(scans()) == ([], [])


@needs_gpu_compiler
def test_xla_runs_each_transfer_as_an_async_memcpy_and_allocates_less(tmp_path):
    found, _ = finish(start_python("-m", "tests.rewrites.gpu_compiles", tmp_path, "double_buffered"))
    assert (found["moved"]["host_starts"], found["moved"]["starts_of_kernels"]) == (found["transfers"], 0)
    assert found["unconfigured"]["starts_of_kernels"] == 1
    windows = 2 * found["stack_bytes"] // LAYERS
    assert found["moved"]["temporary"] <= found["kept"]["temporary"] - found["stack_bytes"] + windows + 4096
    divided = found["divided"]
    assert (divided["host"], divided["starts_of_kernels"]) == (found["stack_bytes"] // 4, 0)
    stores = divided["streams"].get("memcpy_d2h_stream") or divided["streams"]["computation_stream[4]"]
    assert stores + divided["streams"]["computation_stream[5]"] == divided["host_starts"]


WRONG_CONFIG = ', backend_config={"dynamic_slice_config":{"loop_index":"0","byte_offset":"0","byte_stride":"96"}}'
FROM_DATA = ("nought = s32[] constant(0)", "nought = s32[] parameter(1)")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("COUNTED(2,1)", "COUNTED(1,1)"), "old reads a slice of the fill"),
        (("COUNTED(3,0)", "{}"), "XLA does not know the trip count of down"),
        (("COUNTED(3,0)", '{"known_trip_count":{"n":"3"}}'), "the counter of down is not known"),
        (FROM_DATA, "the slice that sum.next takes depends on data"),
        (("subtract(r.2, r.j)", "multiply(r.j, r.j)"), "sum.next does not step evenly through it"),
        (("subtract(r.2, r.j)", "maximum(r.2, r.high)"), "sum.next does not step evenly through it"),
        (("w.i|w.0, w.0)", f"w.i|w.0, w.0){WRONG_CONFIG}"), "the index of w.update and its dynamic_slice_config"),
        (("o.3 = s32[] constant(3)", "o.3 = s32[] constant(2)"), "old both reads and writes it"),
        (("l.3 = s32[] constant(3)", "l.3 = s32[] constant(2)"), "old needs its older contents"),
        (("old, four)", "old, three)"), "down needs its older contents"),
        (("SLICE copy(result)", "(SLICE, STACK) tuple(result, four)"), "it is a result of main"),
        (("STACK copy(three)", "STACK negate(three)"), "again takes all of it"),
        (("o.slice = SLICE", "o.slice = f32[1|3,4]{2,1,0}"), "old takes something other than one whole slice"),
        (("sum.next, kept)", "sum.next, j)"), "down does not hand it on"),
        (('"byte_stride"', '"other"'), "this XLA spells dynamic_slice_config in a way that is not known"),
    ],
)
def test_what_cannot_be_proved_is_left_alone(change, reason):
    candidates, (refusal, *_) = find_stacks(scans(change), 1)
    assert not candidates
    assert refusal.reason.startswith(reason)
