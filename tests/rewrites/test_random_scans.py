import autoreorder
from tests.compiler.support import finish, needs_gpu_compiler, start_python
from tests.rewrites.on_cpu import run_all

SEEDS = range(3)


@needs_gpu_compiler
def test_xla_allocates_what_was_predicted_within_the_limit_and_no_bit_changes(tmp_path):
    found, _ = finish(start_python("-m", "tests.rewrites.random_scans", tmp_path, SEEDS.start, len(SEEDS)))
    for each in found:
        assert each["allocated"] == each["predicted"]
        assert 0 < each["allocated"][0] <= each["limit"]
    modules = {path.stem: autoreorder.load(path) for path in tmp_path.glob("*.hlo")}
    results = run_all({name: (module, name.endswith("ours")) for name, module in modules.items()}, tmp_path)
    for seed in SEEDS:
        assert 0 < results[f"{seed}.given"]["squares"] < float("inf")
        assert results[f"{seed}.ours"] == results[f"{seed}.given"]
        assert autoreorder.check(modules[f"{seed}.given"], modules[f"{seed}.ours"]) == []
    assert any("fused_keep" in name for module in modules.values() for name in module.computations)  # a part of a stack
