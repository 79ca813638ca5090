"""Small modules whose optimum can be worked out on paper. `A` stands for an array of 1,000 bytes.

`gather(x)` is a synchronous collective, `begin(x)` and `finish(s)` an asynchronous one, `work(x)` any pure kernel, and
`gemm(x)` a kernel that keeps its scheduling group. Costs are microseconds, by name.
"""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import autoreorder
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from autoreorder.options import Options

FOLDER = Path(__file__).parent
ARRAY = "u16[20,25]{1,0}"
COLLECTIVE = "channel_id=1, replica_groups={{0,1}}, dimensions={0}"
EACH_SOLVER = pytest.mark.parametrize("solver", ["local-search", "cp-sat", "milp"])
_SHORTHAND = {
    r"\bA\b": ARRAY,
    r"(?<![\w-])gather\(([\w.]+)\)": rf"all-to-all(\1), {COLLECTIVE}",
    r"\bgemm\(([\w., ]+)\)": r'custom-call(\1), custom_call_target="__cublas$gemm"',
    r"\bwork\(([\w., ]*)\)": r'custom-call(\1), custom_call_target="triton_kernel_call"',
    r"\bbegin\(([\w.]+)\)": r"collective-permute-start(\1), channel_id=1, source_target_pairs={{0,1},{1,0}}",
    r"\bfinish\(([\w.]+)\)": r"collective-permute-done(\1)",
    r"\bafter=([\w.]+)": r"control-predecessors={\1}",
    r"\btrips=(\d+)": r'backend_config={"known_trip_count":{"n":"\1"}}',
    r"\bgroup=([^\s,]+)": r'frontend_attributes={_scheduling_group_id="\1"}',
}


def text(entry, others="", header=", is_scheduled=true"):
    whole = f"HloModule tiny{header}, num_partitions=2\n{others}\nENTRY main {{{entry.rstrip()}\n}}\n"
    for short, long in _SHORTHAND.items():
        whole = re.sub(short, long, whole)
    return re.sub(r"(?m)^ *\}$", "}", re.sub(r"(?m)^ +(?=\S+ \{$|ENTRY)", "", whole))


def module(*parts, **named):
    return parse_module(text(*parts, **named), "tiny.hlo")


def profile_text(costs):
    return "".join(f'costs {{ name: "{name}" cost_us: {us} }}\n' for name, us in costs.items())


def with_profile(function, source, costs, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "costs.pbtxt")).write_text(profile_text(costs))
        return function(source, profile=path, **{"overlap": "free"} | options)


def optimize(source, costs, **options):
    """The result is also read back from its text and checked afresh, by us and by XLA."""
    result = with_profile(autoreorder.optimize, source, costs, **{"memory_limit": None, "effort": "low"} | options)
    switches = {
        k: v
        for k, v in options.items()
        if k in ("ignore_groups", "keep_collective_order", "max_in_flight", "force_sync", "pure_call")
    }
    assert autoreorder.check(source, parse_module(format_module(result.module)), **switches) == [], format_module(
        result.module
    )
    assert_xla_accepts(result.module)
    return result


def best_us(source, costs, **options):
    return optimize(source, costs, **options).output.step_us


def faults(source, order, **switches):
    """What `check` says of the entry in this order."""
    return autoreorder.check(source, permuted(source, order), **switches)


def analyze(source, costs):
    return with_profile(autoreorder.analyze, source, costs)


def names(source, computation=None):
    """What launches something, in order."""
    instructions = source.computations[computation or source.entry_name].instructions
    return [
        each.name for each in instructions if each.opcode not in ("parameter", "tuple", "get-tuple-element", "constant")
    ]


def permuted(source, order):
    """The module with its entry's launches in this order, each view just before its first reader."""
    entry, placed = source.entry, {}

    def place(name):
        for operand in entry.by_name[name].operands:
            if operand not in placed:
                place(operand)
        placed[name] = entry.by_name[name]

    for name in [*order.split(), *entry.by_name]:
        if name not in placed:
            place(name)
    return replace(
        source, computations=source.computations | {entry.name: replace(entry, instructions=tuple(placed.values()))}
    )


def assert_xla_accepts(source):
    from jaxlib import _hlo

    parsed = _hlo.hlo_module_from_text(format_module(source))
    parsed.schedule().verify()


def target(for_pass=False, **facts):
    """The default target, offline or in the pass, with these facts."""
    return replace(Options(for_pass=for_pass).target, **facts)
