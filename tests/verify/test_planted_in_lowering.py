"""Each rule of the lowering is broken in turn. Orders that it then allows must be caught, and else none may be."""

import random
from dataclasses import replace
from unittest import mock

import pytest

from autoreorder.lowering import aliasing, apply, graph, groups, problems, storage
from autoreorder.lowering.edges import Dependencies, Traits
from autoreorder.model.construct import construct
from autoreorder.model.legality import is_legal
from autoreorder.model.problem import DONE, START
from autoreorder.options import Options
from autoreorder.rewrites import async_pairs, barriers, inlining
from autoreorder.search import baseline as preparing
from autoreorder.search.verification import verified
from tests import tiny
from tests.lowering import test_groups as grouped
from tests.lowering import test_hazards as hazards
from tests.lowering import test_hints as hints
from tests.lowering import test_network as network
from tests.lowering import test_send_recv as transfers
from tests.verify.test_cases import case

ORDERS = 24
DONATING = ", is_scheduled=true, input_output_alias={ {2}: (0, {}, may-alias) }"


def nothing(owner, name, result=()):
    return mock.patch.object(owner, name, return_value=result)


def changed(owner, name, change):
    """What the function returns goes through `change`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given: change(original(*given), *given))


def without_row(kind):
    return changed(aliasing, "_implied", lambda found, _, each, *__: {} if each.opcode.startswith(kind) else found)


def racing(writer, others=""):
    return lambda: hazards.race(writer, others)


def without_options(**values):
    def lower(module, target, profile, lower=preparing.lower):
        return replace(lower(module, replace(target, **values), profile), target=target)

    return mock.patch.object(preparing, "lower", lower)


def crossed(instruction, *_):
    return instruction.edited(operands=instruction.operands[::-1])


CALLING = """
  x = A parameter(0)
  y = A parameter(1)
  first = A work(x)
  ROOT called = A call(x, y), to_apply=callee, after=first"""
CALLEE = "callee {\n p = A parameter(0)\n q = A parameter(1)\n ROOT r = A subtract(p, q)\n}"
BARRIER = """
  x = A parameter(0)
  y = A parameter(1)
  both = (A, A) tuple(x, y)
  barrier = (A, A) opt-barrier(both)
  second = A get-tuple-element(barrier), index=1
  ROOT used = A work(second)"""
KEEPS = 'frontend_attributes={_scheduling_group_id="1",keep_original_sequence_order_in_group="true"}'
KEPT_ORDER = f"""
  x = A parameter(0)
  product = A gemm(x), {KEEPS}
  sent = A gather(x), {KEEPS}
  ROOT out = (A, A) tuple(sent, product)"""
PERMUTE_IN_PLACE = "A collective-permute(u, x, z, z), source_target_pairs={{0,1}}, slice_sizes={{1,1}}"
TWO_OPERANDS = network.ONE.replace("gather(x)", "ragged-all-to-all(x, y, x, x, x, x), replica_groups={}").replace(
    "  sent", "  y = A work(x)\n  sent", 1
)

# The fault, a module that it matters to, options, and words of the sentence that catches it.
PLANTED = {
    **{
        kind: (without_row(kind), racing(*hazards.WRITERS[kind]), {}, "hazard")
        for kind in ("dynamic-update-slice", "scatter")
    },
    "set-dimension-size": (
        without_row("set"),
        racing("write = A set-dimension-size(x, z), dimensions={0}"),
        {},
        "hazard",
    ),
    "ragged-all-to-all": (without_row("ragged"), racing("write = A ragged-all-to-all(u, x, z, z, z, z)"), {}, "hazard"),
    "collective-permute": (without_row("collective-permute"), racing(f"write = {PERMUTE_IN_PLACE}"), {}, "hazard"),
    "all-reduce-start": (
        without_row("all-reduce"),
        racing("start = A all-reduce-start(x), to_apply=sum\n write = A all-reduce-done(start)", hazards.SUM),
        {},
        "hazard",
    ),
    "fusion": (without_row("fusion"), racing(*hazards.WRITERS["fusion with two results"]), {}, "hazard"),
    "views in a fusion": (
        mock.patch.object(aliasing, "_TRACED_IN_FUSIONS", ()),
        racing(*hazards.WRITERS["fusion with two results"]),
        {},
        "hazard",
    ),
    "stated aliasing": (
        nothing(aliasing, "parse_aliasing", {}),
        racing(*hazards.WRITERS["through a tuple"]),
        {},
        "hazard",
    ),
    "group of collectives": (
        nothing(aliasing, "_through_callee", {}),
        lambda: case("group_in_place.hlo"),
        {},
        "hazard",
    ),
    **{
        kind: (nothing(storage.Storages, "effects", ({}, set())), racing(*hazards.WRITERS[kind]), {}, "hazard")
        for kind in ("call", "conditional", "loop")
    },
    "donation": (
        nothing(storage.Storages, "store_results_in"),
        lambda: hazards.race("write = A work(y)", header=DONATING),
        {},
        "hazard",
    ),
    "carried arrays": (
        nothing(storage.Storages, "pass_homes_to_callees"),
        lambda: tiny.module(hazards.LOOP, hazards.BODY.format(read="x")),
        {},
        "hazard",
    ),
    "donation into a callee": (
        nothing(storage.Storages, "pass_homes_to_callees"),
        lambda: hazards.calling("conditional", "a, b", header=", input_output_alias={ {0}: (0, {}, may-alias) }"),
        {},
        "hazard",
    ),
    "an array passed twice": (
        nothing(storage.Storages, "join_arguments", {}),
        lambda: hazards.calling("call", "a, a", f", {hazards.ALIASED}"),
        {},
        "hazard",
    ),
    "reading until the done": (
        changed(Dependencies, "hazards", lambda edges, *_: [each._replace(from_start=True) for each in edges]),
        lambda: tiny.module(f"\n x = A parameter(0)\n sent = A gather(x)\n ROOT write = A work(x), {hazards.ALIASED}"),
        {},
        "hazard",
    ),
    "all-reduce read later": (
        nothing(apply, "splits_in_place", lambda *_: True),
        lambda: case("all_reduce_read_later.hlo"),
        {},
        "hazard",
    ),
    "control edges": (
        nothing(Dependencies, "control_edges"),
        racing("write = A work(y), after=read"),
        {},
        "control edge",
    ),
    "rounding": (nothing(Dependencies, "rounding_edges"), racing(hazards.addition("write", 1)), {}, "rounding"),
    "side effects": (
        nothing(Dependencies, "side_effect_edges"),
        racing(f"first = A work(y), {hazards.EFFECT}\n write = A rng(u, u), distribution=rng_uniform"),
        {},
        "side effects",
    ),
    "dones of transfers": (
        nothing(Dependencies, "done_edges"),
        lambda: tiny.module(transfers.RING),
        {},
        "side effects",
    ),
    "passing a send": (
        nothing(Dependencies, "network_edges"),
        lambda: transfers.exchange("(A, A) begin(x)", "A finish(b)"),
        {},
        "sends and receives",
    ),
    "kernels with peers": (
        nothing(Traits, "communicates", False),
        lambda: case("kernel_with_peers.hlo"),
        {},
        "shares time",
    ),
    "lanes": (
        changed(graph, "with_lanes", lambda _, nodes, *__: nodes),
        lambda: case("two_domains_in_flight.hlo"),
        {},
        "deadlock",
    ),
    "windows with no work": (
        changed(graph.Graph, "_launch", lambda node, *_: node and node._replace(is_work=True)),
        lambda: tiny.module(network.THREE),
        {},
        "shares time",
    ),
    **{
        name: (without_options(**{name: default}), lambda entry=entry: tiny.module(entry), {name: value}, words)
        for name, default, value, entry, words in (
            ("multi_streaming", False, True, network.THREE, "deadlock"),
            ("keep_collective_order", False, True, network.LATE_FIRST, "kept order"),
            ("max_in_flight", None, 1, network.THREE, "in flight already"),
            ("force_sync", (), ["all-to-all"], network.THREE, "must be synchronous"),
        )
    },
    "groups": (nothing(groups, "legalize", {}), grouped.trio, {}, "is not one block"),
    "members that keep their id": (nothing(groups, "_keeps_id", False), grouped.trio, {}, "is not one block"),
    "a block in the input": (
        nothing(groups._Legalizer, "is_one_block", False),
        lambda: tiny.permuted(grouped.trio(product="negate(x)"), "sent product stranger"),
        {},
        "is not one block",
    ),
    "a group with a chain": (nothing(groups, "legalize", {}), lambda: grouped.linked("negate(first)"), {}, "one block"),
    "the kept order in a group": (
        nothing(problems, "keeps_input_order", False),
        lambda: tiny.module(KEPT_ORDER),
        {},
        "kept order in a scheduling group",
    ),
    **{
        hint: (mock.patch.object(graph, "_HINTS", {}), lambda hint=hint, build=build: build(hint), {}, "is not where")
        for build, hint in ((hints.early, hints.EARLIEST), (hints.late, hints.LATEST))
    },
    "inlined operands": (
        changed(inlining, "rewired", lambda each, *_: crossed(each) if each.opcode == "subtract" else each),
        lambda: tiny.module(CALLING, CALLEE),
        {},
        "operands",
    ),
    "inlined control edges": (
        changed(inlining, "_after", lambda _, each, __: each),
        lambda: tiny.module(CALLING, CALLEE),
        {},
        "control edge",
    ),
    "lifted barriers": (
        changed(barriers, "_bypass", lambda name, *_: "x" if name == "y" else name),
        lambda: tiny.module(BARRIER),
        {"lift_barriers": True},
        "operands",
    ),
    "operands of a split": (
        changed(async_pairs, "_pair", lambda pair, *_: [crossed(pair[0]), pair[1]]),
        lambda: tiny.module(TWO_OPERANDS),
        {},
        "",
    ),
}


def refusals(source, options):
    baseline, found = preparing.prepare(source, options.target), []
    step = baseline.lowered.step
    for seed in range(ORDERS):
        shuffled = random.Random(seed)
        later = {START: -0.5, DONE: 0.5} if seed % 2 else {}  # so that not all windows are empty
        orders = [construct(each, [shuffled.random() + later.get(n.role, 0) for n in each.nodes]) for each in step]
        if all(map(is_legal, step, orders)):
            found.append(verified(baseline.plain.in_orders(orders), source, options.rewrite)[1])
    return list(filter(None, found))


@pytest.mark.parametrize("rule", PLANTED)
def test_a_broken_rule_is_caught(rule):
    fault, module, options, words = PLANTED[rule]
    source, chosen = module(), Options(overlap="free", **options)
    assert refusals(source, chosen) == []
    with fault:
        assert any(words in each for each in refusals(module(), chosen))  # a module keeps its analyses
