"""A printed bound holds against every order that `check` accepts, by brute force on modules.

python -m tests.verify.test_bounds 0 300     # more seeds than the suite takes
"""

import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import autoreorder
from autoreorder import InputError, NoLegalOrderError
from autoreorder.hlo import opcodes
from autoreorder.options import Options
from autoreorder.rewrites.async_pairs import split
from autoreorder.search.baseline import prepare
from tests import tiny
from tests.lowering.test_hazards import ALIASED, EFFECT, SUM

GROUPS = ("{{0,1},{2,3}}", "{{0,2},{1,3}}", "{{0,1,2,3}}")
SWITCHES = ({}, {}, {"multi_streaming": True}, {"keep_collective_order": True}, {"max_in_flight": 1})
OTHER_STREAM = 'frontend_attributes={_xla_stream_annotation="1"}'
MOST_LAUNCHES = 6  # each half of a pair is one


def random_step(seed):
    """Instructions mostly read one array, so that the rules have something to say."""
    rng, lines, values, costs, others, launches = random.Random(seed), [], ["x", "x", "y"], {}, SUM, 0
    while launches < MOST_LAUNCHES - 1:
        name, a, b = f"v{len(costs)}", rng.choice(values), rng.choice(values)
        over = f"channel_id=1, replica_groups={rng.choice(GROUPS)}, use_global_device_ids=true"
        kinds = {
            "work": f"work({a})",
            "gemm": f'custom-call({b}, {b}, x), custom_call_target="__cublas$lt$matmul", backend_config={{"beta":1}}',
            "update": f"work({a}), {ALIASED}",
            "effect": f"work({a}), {EFFECT}",
            "peers": f"collective-reduce({a}), {over}, to_apply=sum",
            "grouped": f"gemm({a}), group=1",
            "sum": f"all-reduce({a}), {over}, to_apply=sum",
            "gather": f"all-gather({a}), {over}, dimensions={{0}}",
            "in a group": f"all-gather({a}), {over}, dimensions={{0}}, group=1",
            "annotated": f"all-gather({a}), {over}, dimensions={{0}}, {OTHER_STREAM}",
            "fused": f"fusion-done({name}.s)",
        }
        kind = rng.choice([*kinds, "work", "work", "gemm", "sum"])
        if kind == "fused":
            others += f"\nf{name} {{\n p = A parameter(0)\n ROOT r = A all-reduce(p), {over}, to_apply=sum\n}}"
            lines.append(f"{name}.s = ((A), A) fusion-start({a}), kind=kCustom, calls=f{name}")
        lines.append(f"{name} = A {kinds[kind]}")
        costs[f"{name}.s" if kind == "fused" else name] = rng.randint(1, 9)
        launches += 1 + (kind == "fused" or kinds[kind].startswith("all-"))
        values.append(name)
    entry = "\n ".join(["", "x = A parameter(0)", "y = A parameter(1)", *lines, f"ROOT out = (A) tuple({values[-1]})"])
    return tiny.parse_module(tiny.text(entry, others).replace("partitions=2", "partitions=4")), costs


def every_order(module):
    """All that put operands first, with each collective split. An empty window stands for a synchronous one."""
    module = split(module, lambda _, each: each.opcode in opcodes.COLLECTIVES)
    entry = module.entry

    def extended(placed):
        if len(placed) == len(entry.instructions) - 1:
            ordered = replace(entry, instructions=(*placed.values(), entry.root))
            yield replace(module, computations=module.computations | {entry.name: ordered})
        for each in entry.instructions[:-1]:
            if each.name not in placed and placed.keys() >= set(each.operands):
                yield from extended(placed | {each.name: each})

    return extended({each.name: each for each in entry.parameters})


def brute_force(seed, folder):
    """How many orders `check` accepts. None of them may beat a bound."""
    (source, costs), switches = random_step(seed), SWITCHES[seed % len(SWITCHES)]
    (profile := Path(folder, "costs.pbtxt")).write_text(
        tiny.profile_text(costs | {f"{k}.start": v for k, v in costs.items()})
    )
    machine = {"profile": profile, "overlap": "free" if seed % 2 else "1.7,1.1"}
    try:
        result = autoreorder.optimize(
            source, memory_limit=None if seed % 3 else "input", solver="cp-sat", **machine, **switches
        )
    except (InputError, NoLegalOrderError) as error:
        if "scheduling group" not in str(error):
            raise
        return 0
    pricing = Options(**machine, ignore_groups=True, multi_streaming="multi_streaming" in switches)
    accepted = [each for each in every_order(source) if not autoreorder.check(source, each, **switches)]
    is_grouped = opcodes.GROUP_ATTRIBUTE in tiny.format_module(source)
    for module in accepted:
        # The input passes as it stands, even if it breaks a group; the search and its bound take the group as given.
        if not is_grouped or [name for name in tiny.names(module) if ".start" not in name] != tiny.names(source):
            priced, limit = (
                prepare(module, pricing.target, pricing.profile, as_written=True).figures,
                result.memory_limit_bytes,
            )
            fits = limit is None or priced.temporary_bytes <= limit
            bound_us = result.lower_bound_us if fits else result.unlimited_bound_us
            assert bound_us <= priced.step_us, (seed, tiny.names(module))
    return len(accepted)


@pytest.mark.parametrize("seed", range(12))
def test_no_order_that_check_accepts_beats_the_bound(seed, tmp_path):
    assert brute_force(seed, tmp_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(sum(brute_force(seed, scratch) for seed in range(*map(int, sys.argv[1:]))), "orders")
