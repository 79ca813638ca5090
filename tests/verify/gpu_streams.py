"""Compiles the FSDP with TP workload on several collective streams, and prints as JSON what XLA's thunks show.

python -m tests.verify.gpu_streams multi-streaming,domains,annotations layers=1 width=2048
"""

import json
import re
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import autoreorder
import autoreorder.jax
from autoreorder.hlo import opcodes
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.replica_groups import device_groups
from autoreorder.hlo.streams import MULTI_STREAMING_FLAG, Streams, is_network
from benchmarks.workloads import WORKLOADS
from benchmarks.xla_gpu import absent_gpus, compile_workload, setting
from tests.rewrites.programs import compile_with

NODES, DEVICES = 4, 32
TWO_IN_FLIGHT = {"xla_gpu_experimental_parallel_collective_overlap_limit": 2}
FLAGS = {
    "multi-streaming": {MULTI_STREAMING_FLAG: True, **TWO_IN_FLIGHT},
    "domains": {"xla_gpu_collective_domain_assignment": "scale_up_fabric"},
    "annotations": TWO_IN_FLIGHT,
}
COLLECTIVE_THUNKS = ("kAllGather", "kAllReduce", "kAllToAll", "kCollectiveKernel", "kReduceScatter")


def annotated(data):
    """Every other collective asks for stream 1. JAX cannot annotate those that its partitioner adds."""
    module, is_chosen = parse_proto(data), cycle([False, True])
    asked = {"frontend_attributes": f'{{{opcodes.STREAM_ATTRIBUTE}="1"}}'}
    instructions = tuple(
        each.edited(attributes=each.attributes | asked)
        if opcodes.is_start(each) and opcodes.kind(module, each) in opcodes.COLLECTIVES and next(is_chosen)
        else each
        for each in module.entry.instructions
    )
    entry = replace(module.entry, instructions=instructions)
    return format_proto(replace(module, computations=module.computations | {entry.name: entry}))


def groups_of(module, instruction):
    while instruction.opcode.removesuffix("-start") not in opcodes.COLLECTIVES:
        instruction = module.callees(instruction)[0].root
    return [set(group) for group in device_groups(module, instruction, DEVICES)]


def thunk_figures(folder):
    """The thunks name no instruction, but come in the order of the final module's."""
    module = autoreorder.load(folder)
    streams, (thunks,) = Streams(module), Path(folder).glob("*jit_step.thunk_sequence.txt")
    launches = [each for each in module.entry.instructions if not opcodes.is_done(each)]
    starts = filter(opcodes.is_start, launches)
    bare = (each for each in launches if streams.meets_peers(each) and not opcodes.is_start(each))
    in_flight, found = {}, {"clashes": 0, "overlaps": 0, "mispredicted": 0, "streams": set()}
    for kind, rest in re.findall(r"(?m)^\d+: (k\w+)(.*)", thunks.read_text()):
        number = re.search(r"async_id=(\d+)", rest)
        if kind == "kAsyncDone":
            in_flight.pop(number[1], None)
        if kind != "kAsyncStart" and kind not in COLLECTIVE_THUNKS:
            continue
        instruction = next(starts if number else bare)
        if not streams.meets_peers(instruction):
            continue
        stream, groups = re.search(r"stream=(\S+),", rest)[1] if number else "main", groups_of(module, instruction)
        for other_stream, others in in_flight.values():
            shared = max(len(a & b) for a in groups for b in others)
            found["clashes" if shared > 1 else "overlaps"] += other_stream != stream
        if number:
            in_flight[number[1]] = (stream, groups)
            found["streams"].add(stream)
            if is_network(predicted := streams.stream(instruction)):
                found["mispredicted"] += stream != f"communication_stream[{predicted.partition(' ')[2] or 0}]"
    assert next(starts, None) is next(bare, None) is None
    return {**found, "streams": len(found["streams"]), "step_us": autoreorder.analyze(module).step_us}, module


def compiled(name, sizes, is_ours):
    def annotate_and_reorder(data, *_):
        return (is_ours and autoreorder.ReorderPass(effort="low")(annotated(data))) or annotated(data)

    with tempfile.TemporaryDirectory() as folder:
        workload, flags = WORKLOADS["fsdp_tp"](absent_gpus(NODES), **sizes), FLAGS[name] | {"xla_dump_to": folder}
        if name == "annotations":
            compile_with(annotate_and_reorder, workload.step, workload.arguments, flags)
        else:
            with autoreorder.jax.install(effort="low") if is_ours else nullcontext():
                compile_workload(workload, flags)
        return thunk_figures(folder)


def main(names, *sizes):
    found = {}
    for name in names.split(","):
        (xla, before), (ours, after) = (compiled(name, dict(map(setting, sizes)), each) for each in (False, True))
        found[name] = {"xla": xla, "ours": ours, "faults": autoreorder.check(before, after)}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
