"""Seeded random HLO text that mixes every annotation, with a duration in microseconds for each instruction."""

import random

from tests.tiny import ARRAY, COLLECTIVE

PURE = 'custom_call_target="triton_kernel_call"'

KINDS = ["dot", "dot", "update", "sync", "sync", "async", "stream", "call", "hint", "effect", "gemm", "send"]


def random_module(seed, size=7, scheduled=True):
    rng = random.Random(seed)
    lines = [f"p{i} = {ARRAY} parameter({i})" for i in range(2)] + ["ready = token[] parameter(2)"]
    callees, costs, values, pending, names = [], {}, ["p0", "p1"], [], []
    group_from = rng.randrange(-2, size)
    for i in range(size):
        name, a, b = f"v{i}", rng.choice(values), rng.choice(values[-3:])
        group = ['_scheduling_group_id="1"'] if 0 <= group_from <= i < group_from + 3 and rng.random() < 0.8 else []
        kind = rng.choice(KINDS)
        asked = group + ['_xla_stream_annotation="1"'] * (kind == "stream")
        asked += ["_xla_send_recv_source_target_pairs={{0,1}}"] * (kind == "send")
        asked += [f'scheduler_hint="force_{rng.choice(["early", "delay"])}"'] * (rng.random() < 0.1)
        tail = f", frontend_attributes={{{','.join(asked)}}}" if asked else ""
        control = f", control-predecessors={{{rng.choice(names)}}}" if names and rng.random() < 0.1 else ""
        costs[name] = rng.randint(1, 9)
        if kind in ("stream", "call"):
            inner = f"all-to-all(x{i}), {COLLECTIVE}" if kind == "call" and rng.random() < 0.5 else f"negate(x{i})"
            callees.append(f"callee{i} {{\n x{i} = {ARRAY} parameter(0)\n ROOT in{i} = {ARRAY} {inner}\n}}")
            costs[f"in{i}"] = costs.pop(name)
        text = {
            "dot": f"dot({a}, {b}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
            "update": f"custom-call({a}), {PURE}, output_to_operand_aliasing={{{{}}: (0, {{}})}}",
            "sync": f"all-to-all({a}), {COLLECTIVE}",
            "async": f"collective-permute-start({a}), channel_id=1, source_target_pairs={{{{0,1}},{{1,0}}}}",
            "send": f"send({a}, ready), channel_id=2",
            "stream": f"call({a}), to_apply=callee{i}",
            "call": f"call({a}), to_apply=callee{i}",
            "hint": f"custom-call({a}), {PURE}, schedule=SCHEDULE_{rng.choice(['EARLIEST', 'LATEST'])}",
            "effect": f'custom-call({a}), custom_call_target="e", custom_call_has_side_effect=true',
            "gemm": f'custom-call({b}, {b}, {a}), custom_call_target="__cublas$lt$matmul", '
            'backend_config={"gemm_backend_config":{"beta":1}}',
        }[kind]
        shape = {"async": f"({ARRAY}, {ARRAY})", "send": f"({ARRAY}, u32[], token[])"}.get(kind, ARRAY)
        lines.append(f"{name} = {shape} {text}{tail}{control}")
        names.append(name)
        if kind == "async":
            pending.append(([f"{name}d"], f"{name}d = {ARRAY} collective-permute-done({name}){tail}"))
        elif kind == "send":
            pending.append(([], f"{name}d = token[] send-done({name}), channel_id=2{tail}"))
        else:
            values.append(name)
        while pending and (rng.random() < 0.5 or i == size - 1):
            values += pending[0][0]
            lines.append(pending.pop(0)[1])
    results = [values[-1], rng.choice(values[2:] or values)]
    lines.append(f"ROOT out = ({ARRAY}, {ARRAY}) tuple({', '.join(results)})")
    header = f"HloModule random{', is_scheduled=true' * scheduled}, num_partitions=2"
    return "\n\n".join([header, *callees, "ENTRY main {\n " + "\n ".join(lines) + "\n}\n"]), costs
