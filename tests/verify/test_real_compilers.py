"""XLA itself as the judge: its results on the CPU, and its thunks for the GPU."""

from tests.compiler.support import finish, needs_gpu_compiler, needs_hook, start_python


@needs_hook
def test_random_programs_give_the_same_bits_under_our_order_and_a_random_legal_one():
    found, _ = finish(start_python("-m", "tests.verify.random_programs", 0, 6))
    assert (found["programs"], found["wrong"]) == (6, 0)
    assert found["distinct_orders"] > found["programs"]
    assert found["refused_without_hazards"] > 0


@needs_gpu_compiler
def test_no_two_collectives_that_share_ranks_are_in_flight_under_multi_streaming():
    found, _ = finish(start_python("-m", "tests.verify.gpu_streams", "multi-streaming", "layers=1", "width=1024"))
    ours = found["multi-streaming"]["ours"]
    assert (ours["streams"], ours["clashes"], ours["mispredicted"]) == (2, 0, 0)
    assert ours["step_us"] < found["multi-streaming"]["xla"]["step_us"]
    assert found["multi-streaming"]["faults"] == [], "`check` of XLA's final modules with and without the pass"
