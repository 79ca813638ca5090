import json
import random
import re
from dataclasses import replace

import pytest

import autoreorder
from autoreorder import InputError, NoLegalOrderError, ReorderPass, search
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.text_reader import parse_module
from autoreorder.options import Options
from autoreorder.report.describe import describe
from autoreorder.search.plans.matching import choose_plan
from autoreorder.search.plans.plan import format_plan, make_plan, parse_plan, read_plans
from tests import tiny
from tests.compiler.support import final_dump, finish, hook_bytes, start_python
from tests.hlo.mutation import mutate_text

NAMES = ("pipeline", "data_parallel")

# What the hook sees: a pair, a barrier, a lone copy, and two broadcasts that only their readers tell apart.
HOOK = """HloModule m, is_scheduled=true, num_partitions=2
ENTRY e {
  x = f32[4] parameter(0)
  zero = f32[] constant(0)
  left = f32[4] broadcast(zero), dimensions={}
  right = f32[4] broadcast(zero), dimensions={}
  start = (f32[4], f32[8]) all-gather-start(x), replica_groups={{0,1}}, dimensions={0}
  copied = f32[4] copy(x)
  done = f32[8] all-gather-done(start)
  held = f32[4] opt-barrier(copied)
  sum = f32[4] add(held, left)
  product = f32[4] multiply(held, right)
  ROOT out = (f32[8], f32[4], f32[4]) tuple(done, sum, product)
}
"""
# Its final dump in another order, under other names.
FINAL = """HloModule m, is_scheduled=true, num_partitions=2
wrapped { p = f32[4] parameter(0)  ROOT q = f32[4] copy(p) }
ENTRY main {
  a = f32[4] parameter(0)
  b = f32[] constant(0)
  c = f32[4] fusion(a), kind=kLoop, calls=wrapped
  d = f32[4] broadcast(b), dimensions={}
  f = f32[4] multiply(c, d)
  g = f32[8] all-gather(a), replica_groups={{0,1}}, dimensions={0}
  h = f32[4] broadcast(b), dimensions={}
  i = f32[4] add(c, h)
  ROOT j = (f32[8], f32[4], f32[4]) tuple(g, i, f)
}
"""


def replay(module, plan, memory_limit="input"):
    options = Options(for_pass=True, memory_limit=memory_limit)
    return describe(search.run(module, options.goal, options.target, plan=choose_plan(module, [plan]))).module


def replayed(hook, plan, memory_limit=1000):
    module = replay(parse_module(hook), plan, memory_limit)
    return " ".join(each.name for each in module.entry.instructions[2:-1])


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    results = {name: autoreorder.optimize(autoreorder.load(final_dump(name)), effort="low") for name in NAMES}
    for name, result in results.items():
        result.save_plan(folder / f"{name}.json")
    return folder, results


def test_a_plan_matches_by_structure():
    assert replayed(HOOK, make_plan(parse_module(FINAL))) == "copied held right product start done left sum"


def test_a_rematerialized_copy_does_not_spoil_the_match():
    final = FINAL.replace("  i = f32[4] add(c, h)", "  c.remat = f32[4] copy(a)\n  i = f32[4] add(c.remat, h)")
    assert replayed(HOOK, make_plan(parse_module(final))) == "copied held right product start done left sum"


def test_a_rule_of_the_module_outranks_the_plan():
    hook = HOOK.replace("multiply(held, right)", "multiply(held, right), control-predecessors={sum}")
    assert replayed(hook, make_plan(parse_module(FINAL))) == "copied held right start done left sum product"


def test_a_plan_that_overlaps_a_synchronous_collective_is_refused():
    synchronous = HOOK.replace("{0}\n", '{0}, backend_config={"collective_backend_config":{"is_sync":true}}\n')
    with pytest.raises(InputError, match=r"overlaps start, which is synchronous.*--force-sync all-gather"):
        replayed(synchronous, make_plan(parse_module(HOOK)))
    assert replayed(synchronous, make_plan(parse_module(FINAL))) == "copied held right product start done left sum"


def test_a_replay_that_needs_too_much_memory_is_refused(solved):
    with pytest.raises(InputError, match=r"needs 1,[\d,]{11} temporary bytes here; the limit is 1,000,000,000"):
        ReorderPass(plan=solved[0], memory_limit="1GB", strict=True)(hook_bytes("data_parallel"))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("num_partitions=2", "num_partitions=4", "made for 2 devices, and this module has 4"),
        ("add(held", "subtract(held", "nothing like sum, a subtract of shape f32[4]"),
    ],
)
def test_a_plan_for_another_program_is_refused_with_the_reason(old, new, reason):
    with pytest.raises(InputError, match=f"another program .*{re.escape(reason)}"):
        replayed(HOOK.replace(old, new), make_plan(parse_module(FINAL)))


@pytest.mark.parametrize("name", NAMES)
def test_a_plan_from_a_final_dump_keeps_its_gain_in_the_hook(solved, name):
    folder, results = solved
    before = parse_proto(hook_bytes(name))
    after = parse_proto(ReorderPass(plan=folder)(hook_bytes(name)))
    gain = autoreorder.analyze(before).step_us - autoreorder.analyze(after).step_us
    assert gain >= 0.9 * (results[name].input.step_us - results[name].output.step_us) > 0
    assert autoreorder.check(before, after) == []


def test_the_pass_warns_of_a_plan_for_another_program_and_searches_instead(solved, caplog):
    reorder = ReorderPass(plan=solved[0] / "pipeline.json", effort="low")
    assert reorder(hook_bytes("data_parallel"))
    assert reorder.records[0]["outcome"] == "reordered"
    assert "pipeline.json: the plan is for another program" in caplog.messages[-1]


def test_replay_imports_no_solver_and_no_jax(solved):
    script = """if True:
        import json, sys
        from autoreorder import ReorderPass
        from tests.compiler.support import hook_bytes
        assert ReorderPass(plan=sys.argv[1])(hook_bytes("pipeline"))
        print(json.dumps(list(sys.modules)))
    """
    loaded, _ = finish(start_python("-c", script, solved[0]))
    assert not {"ortools", "pulp", "highspy", "autoreorder.solvers", "jax"} & set(loaded)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "a plan of version 4, but this release reads 1 to 3"),
        ({"format": None}, "not a plan"),
        ({"memory_ratio": float("nan")}, "`memory_ratio`: input should be"),
        ({"sequences": {"a": "nonsense"}}, "`sequences`: must be"),
    ],
)
def test_a_damaged_plan_is_refused(change, cause):
    fields = json.loads(format_plan(make_plan(parse_module(FINAL)))) | change
    with pytest.raises(InputError, match=f"p.json: .*{cause}"):
        parse_plan(json.dumps(fields), "p.json")


def test_a_folder_with_no_plan_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no plan"):
        read_plans(tmp_path)


def test_a_plan_with_steps_cut_out_is_refused():
    plan = make_plan(parse_module(FINAL))
    cut = replace(plan, sequences={key: steps.rpartition(" ")[0] for key, steps in plan.sequences.items()})
    with pytest.raises(InputError, match="nothing like sum"):
        replayed(HOOK, cut)


def count_refused_mutations(seeds):
    """A plan that is read and fits gives a legal order, however scrambled it is."""
    plan, module, refused = make_plan(parse_module(FINAL)), parse_module(HOOK), 0
    for generator in map(random.Random, seeds):
        shuffled = {key: " ".join(generator.sample(s.split(), len(s.split()))) for key, s in plan.sequences.items()}
        text = mutate_text(format_plan(replace(plan, sequences=shuffled)), generator)
        try:
            reordered = replay(module, parse_plan(text, "p.json"))
        except (InputError, NoLegalOrderError):
            refused += 1
        else:
            assert autoreorder.check(module, reordered) == []
    return refused


def test_mutated_plans():
    assert 0 < count_refused_mutations(range(200)) < 200


# Slices of two offsets have one identity, and so have their readers. Only the order in the text tells them apart.
TWINS = """HloModule m, is_scheduled=true
ENTRY e {
  x = f32[8] parameter(0)
  low = f32[4] slice(x), slice={[0:4]}
  high = f32[4] slice(x), slice={[4:8]}
  one = f32[4] negate(low)
  two = f32[4] negate(high)
  ROOT out = f32[8] copy(x)
}
"""


def test_a_replay_tells_exact_twins_apart():
    source = parse_module(TWINS)
    plan = parse_plan(format_plan(make_plan(tiny.permuted(source, "high two low one out"), source)), "plan")
    assert tiny.names(replay(source, plan, None)) == ["high", "two", "low", "one", "out"]


def test_a_replay_gives_each_of_two_equal_bodies_its_own_order():
    def branch(name, order):
        lines = (f"{name}.{each} = f32[4] {each}({name}.p)" for each in order)
        root = f"ROOT {name}.r = f32[4] add({name}.sine, {name}.cosine)"
        return f"{name} {{ {name}.p = f32[4] parameter(0)  {'  '.join(lines)}  {root} }}\n"

    def module(*orders):
        entry = """ENTRY e { c = pred[] parameter(0)  x = f32[4] parameter(1)
          ROOT out = f32[4] conditional(c, x, x), true_computation=yes, false_computation=no }"""
        return parse_module(f"HloModule m, is_scheduled=true\n{''.join(map(branch, ('yes', 'no'), orders))}{entry}")

    source, wanted = module(*[("sine", "cosine")] * 2), module(("cosine", "sine"), ("sine", "cosine"))
    found = replay(source, make_plan(wanted, source), None)
    assert [tiny.names(found, each) for each in ("yes", "no")] == [tiny.names(wanted, each) for each in ("yes", "no")]
