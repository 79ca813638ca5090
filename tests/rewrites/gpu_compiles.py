"""Compiles a small step with XLA:GPU, with its stacks moved to the host in the hook, and prints what XLA made of it.

python -m tests.rewrites.gpu_compiles FOLDER rolled
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.reader import read_module
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.stacks import offload_stacks, with_copy_streams
from benchmarks.xla_gpu import absent_gpus
from tests.rewrites import programs
from tests.rewrites.scans import taken

_ASYNC_MEMCPY = re.compile(r"kAsyncStart.*\n.*kDynamicSliceFusion.*\n.*kCopy")


def main(folder, name):
    step, arguments, flags = getattr(programs, name)(absent_gpus(1))
    found = {}

    def compiled(label, change):
        def move(data):
            module = parse_proto(data)
            offered = taken(module, least_bytes=1 << 20)
            found["stack_bytes"] = sum(each.size_bytes for each in offered)
            found["transfers"] = sum(len(each.transfers) for each in offered)
            return format_proto(change(module, offload_stacks(module, offered)))

        dumps = Path(folder) / label
        memory = programs.compile_with(move, step, arguments, flags | {"xla_dump_to": str(dumps)}).memory_analysis()
        thunks = next(dumps.glob("*thunk_sequence.txt")).read_text()
        final = read_module(next(dumps.glob("*after_optimizations.txt")))
        starts = [each for c in final.computations.values() for each in c.callers if each.opcode == "async-start"]
        found[label] = {
            "temporary": memory.temp_size_in_bytes,
            "host": memory.host_temp_size_in_bytes,
            "streams": Counter(re.findall(r"kAsyncStart.*stream=([^,]+)", thunks)),
            "host_starts": sum(each.shape.on_host for each in starts),
            "starts_of_kernels": len(starts) - len(_ASYNC_MEMCPY.findall(thunks)),
        }

    compiled("moved", lambda _, moved: moved)
    compiled("kept", lambda module, _: module)
    compiled("unconfigured", lambda _, moved: without_config(moved))
    compiled("divided", divided)
    print(json.dumps(found))


def divided(module, _):
    import jax

    return with_copy_streams(module, offload_stacks(module, taken(module, "late", 64, 1 << 20)), jax.__version__)


def without_config(module):
    editor = Editor(module)
    load = editor["fused_load"]
    load.update(load[load.root_name].edited(attributes=load[load.root_name].attributes | {"backend_config": "{}"}))
    return editor.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
