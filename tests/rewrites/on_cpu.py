"""Runs scheduled GPU modules on XLA's CPU backend, to compare their bits.

A module is lowered to plain instructions and swapped in through the CPU's own post-scheduler hook. So its order is
kept, no copy insertion repairs it, and loops really overwrite their state in place. Each async operation runs at its
start or, with `late`, at its done. Copies and library calls take their offsets from their configs, as on a GPU, and
`AllocateBuffer` is filled with NaN. Nothing here uses the rewrites' own analysis.
"""

import hashlib
import itertools
import json
import math
import re
import sys
from dataclasses import replace
from pathlib import Path

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.syntax import format_attributes
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from tests.compiler.support import finish, start_python

_DROPPED = {"backend_config", "control-predecessors", "frontend_attributes", "metadata", "sharding", "calls", "kind"}
_DROPPED |= {"output_to_operand_aliasing"}
_UNFUSED = {"bitcast", "constant", "copy", "dot", "while", *opcodes.COLLECTIVES}


def _device(text):
    return text.replace(":S(5)", "").replace("[]{}", "[]")


def _row_major(shape):
    order = ",".join(map(str, reversed(range(len(shape.dimensions)))))
    return f"{shape.text.partition('{')[0]}{{{order}}}"


def _as_text(module):
    """Through XLA, which also checks the schedule, so that a proto's constants are spelled."""
    if not module.origin:
        return module
    from jaxlib import _hlo

    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    text = _hlo.HloModule.from_serialized_hlo_module_proto(format_proto(module)).to_string(options)
    return replace(parse_module(text), attributes=module.attributes)


class _Lowering:
    """A value is the name of an array or of a loop's state, or a Python tuple of values."""

    def __init__(self, module, late):
        self.module, self.late = module, late
        self.numbers, self.shapes, self.computations = itertools.count(), {}, []
        applied = {i.attribute("to_apply").lstrip("%") for c in module.computations.values() for i in c.callers}
        reducers = {name: each for name, each in module.computations.items() if name in applied}
        self.reducers = format_module(Module("m", "", reducers, "", {})).partition("\n")[2]

    def text(self):
        self.sequence(self.module.entry, None)
        *others, entry = self.computations
        partitions = self.module.attributes.get("num_partitions", 1)
        header = f"HloModule swapped, is_scheduled=true, num_partitions={partitions}"
        return "\n".join([header, self.reducers, *others, f"ENTRY {entry}"])

    def line(self, opcode, shape, inside, attributes=""):
        name = f"v{next(self.numbers)}"
        self.shapes[name] = _device(shape)
        inside = inside if isinstance(inside, str) else ", ".join(inside)
        self.lines.append(f"  {name} = {self.shapes[name]} {opcode}({inside}){attributes}")
        return name

    def emit(self, opcode, shape, operands, attributes=""):
        """The CPU wants each kernel in a fusion."""
        if opcode in _UNFUSED:
            return self.line(opcode, shape, operands, attributes)
        outer, self.lines = self.lines, []
        self.line(
            opcode, shape, [self.line("parameter", self.shapes[o], str(n)) for n, o in enumerate(operands)], attributes
        )
        callee, self.lines = self.close(), outer
        return self.line("fusion", shape, operands, f", kind=kLoop, calls={callee}")

    def close(self):
        name = f"computation{next(self.numbers)}"
        self.computations.append("\n".join([f"{name} {{", *self.lines[:-1], f"  ROOT {self.lines[-1]}", "}"]))
        return name

    def packed(self, value):
        if isinstance(value, str):
            return value
        elements = [self.packed(each) for each in value]
        return self.line("tuple", f"({', '.join(self.shapes[each] for each in elements)})", elements)

    def unpacked(self, name, shape):
        if not shape.is_tuple:
            return name
        taken = (self.line("get-tuple-element", s.text, [name], f", index={n}") for n, s in enumerate(shape.elements))
        return tuple(map(self.unpacked, taken, shape.elements))

    def sequence(self, computation, loop):
        self.lines, values, dones = [], {}, opcodes.dones_by_start(computation)
        for each in computation.parameters:
            values[each.name] = self.unpacked(self.line("parameter", each.shape.text, each.literal), each.shape)
        iteration = loop and self.iteration(loop, values[computation.parameters[0].name])
        for each in (each for each in computation.instructions if each.opcode != "parameter"):
            work = computation.by_name[each.operands[0]] if opcodes.is_done(each) else each
            if work.name in dones and (work is each) == self.late:
                values[each.name] = values.get(work.name)
            else:
                self.now = iteration
                values[each.name] = self.run(work, [values[name] for name in work.operands])
        root = self.packed(values[computation.root_name])
        if not self.lines[-1].startswith(f"  {root} "):
            self.line("copy", self.shapes[root], [root])
        return self.close()

    def iteration(self, loop, state):
        """What the host counts on a GPU. It is taken first, since the counter is overwritten."""
        config = loop.backend_config
        if "known_init_step" not in config:
            return None
        counter = state[int(config["known_induction_variable"].get("tuple_index", 0))]
        first, step = (self.number(config["known_init_step"].get(key, 0)) for key in ("init", "step"))
        return self.emit("divide", "s32[]", [self.emit("subtract", "s32[]", [counter, first]), step])

    def number(self, value):
        return self.line("constant", "s32[]", str(value))

    def run(self, op, operands, from_config=False):
        opcode, shape = op.opcode.removesuffix("-start"), opcodes.result_shape(op)
        if opcode in ("tuple", "opt-barrier", "get-tuple-element"):
            return (
                tuple(operands)
                if opcode == "tuple"
                else operands[0][op.number]
                if op.attribute("index")
                else operands[0]
            )
        if opcode in ("fusion", "async"):
            return self.fusion(op, operands, from_config or opcodes.is_start(op) or op.attribute("kind") == "kCustom")
        if opcode == "while":
            state, outer = self.packed(operands[0]), self.lines
            condition, body = self.module.callees(op)
            callees, self.lines = f", condition={self.sequence(condition, None)}, body={self.sequence(body, op)}", outer
            return self.unpacked(self.line(opcode, shape.text, [state], callees), shape)
        if op.attribute("custom_call_target") == "AllocateBuffer":
            junk = self.line("constant", "f32[]", "nan") if shape.element_type == "f32" else self.number(-7)
            return self.emit("broadcast", shape.text, [junk], ", dimensions={}")
        if opcode == "custom-call":
            return self.gemm(op, operands), None
        if from_config and "dynamic_slice_config" in op.backend_config and "[1," not in self.shapes[operands[0]]:
            operands[1 + (opcode == "dynamic-update-slice")] = self.configured_row(op, self.shapes[operands[0]])
        attributes = format_attributes({key: value for key, value in op.attributes.items() if key not in _DROPPED})
        return self.unpacked(self.emit(opcode, shape.text, op.literal or operands, attributes), shape)

    def fusion(self, op, operands, from_config):
        """All results are written after all reads, as by one kernel."""
        (fused,), values = self.module.callees(op), {}
        root = fused.root
        results = [self.source(fused, each) for each in (fused.operands_of(root) if root.opcode == "tuple" else [root])]
        for each in fused.instructions:
            given = [values[name] for name in each.operands]
            if each.opcode == "dynamic-update-slice" and each not in results:  # it is not in place
                given[0] = self.line("copy", self.shapes[given[0]], given[:1])
            values[each.name] = (
                operands[each.number] if each.opcode == "parameter" else self.run(each, given, from_config)
            )
        outputs = values[root.name] if root.opcode == "tuple" else [values[root.name]]
        written = [
            self.line("copy", self.shapes[value], [value])
            if isinstance(value, str) and result.opcode not in ("dynamic-update-slice", "fusion")
            else value
            for value, result in zip(outputs, results, strict=True)
        ]
        return tuple(written) if root.opcode == "tuple" else written[0]

    def source(self, fused, op):
        return self.source(fused, fused.operands_of(op)[0]) if op.opcode == "bitcast" else op

    def configured_row(self, op, stack):
        config = op.backend_config["dynamic_slice_config"]
        sizes = [int(each) for each in re.findall(r"\d+", stack.partition("[")[2].partition("]")[0])]
        offsets, row_bytes = config.get("linear", config), 4 * math.prod(sizes[1:])
        first, stride = (int(offsets.get(key, 0)) // row_bytes for key in ("byte_offset", "byte_stride"))
        if "loop_index" not in config:
            return self.number(first)
        return self.emit(
            "add", "s32[]", [self.number(first), self.emit("multiply", "s32[]", [self.now, self.number(stride)])]
        )

    def gemm(self, op, operands):
        config, shape = op.backend_config["gemm_backend_config"], op.shape.elements[0]
        assert (config["alpha_real"], config["epilogue"]) == (1, "DEFAULT")
        numbers = config["dot_dimension_numbers"]
        sides = "".join(
            f", {s}_contracting_dims={{{numbers[f'{s}_contracting_dimensions'][0]}}}" for s in ("lhs", "rhs")
        )
        factors = [self.line("copy", self.shapes[each].replace("{0,1}", "{1,0}"), [each]) for each in operands[:2]]
        product = self.line("copy", shape.text, [self.line("dot", _row_major(shape), factors, sides)])
        return self.emit("add", shape.text, [product, operands[2]]) if config.get("beta") else product


def run_all(jobs, folder):
    """For each name, with a module and `late`: a digest of every device's results, and their sum of squares."""
    path = Path(folder) / "jobs.json"
    path.write_text(
        json.dumps({name: _Lowering(_as_text(module), late).text() for name, (module, late) in jobs.items()})
    )
    flags = "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0"
    return finish(start_python("-m", __spec__.name, path, XLA_FLAGS=flags))[0]


def arguments_for(shapes, device=0):
    import numpy as np

    random = np.random.default_rng(device)
    return [(random.normal(size=each) / 16).astype("float32") for each in shapes]


def _run(text, swap):
    """The program that is compiled only gives the signature."""
    import jax
    import numpy as np
    from jaxlib import _hlo

    module = parse_module(text)
    mesh = jax.sharding.Mesh(jax.devices()[: int(module.attributes["num_partitions"])], ("data",))
    shapes = [each.shape.dimensions for each in module.entry.parameters]
    parts = [jax.device_put(arguments_for(shapes, n), device) for n, device in enumerate(mesh.devices)]
    sharding = jax.NamedSharding(mesh, jax.P())
    arguments = [
        jax.make_array_from_single_device_arrays(s, sharding, each) for s, *each in zip(shapes, *parts, strict=True)
    ]
    results = [leaf.dimensions for _, leaf in module.entry.root.shape.leaves()]
    stand_in = jax.jit(lambda *_: [jax.numpy.zeros(each) for each in results], keep_unused=True, out_shardings=sharding)
    swap.append(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    jax.clear_caches()
    compiled = stand_in.lower(*arguments).compile()
    assert not swap
    found = np.concatenate([np.ravel(shard.data) for each in compiled(*arguments) for shard in each.addressable_shards])
    return {
        "digest": hashlib.sha256(found.tobytes()).hexdigest(),
        "squares": float(np.square(found, dtype=float).sum()),
    }


def main(path):
    import jax.extend.xla

    swap = []
    stage = jax.extend.xla.PipelineStage.POST_SCHEDULER
    jax.extend.xla.register_hlo_module_transformation(
        lambda _: swap.pop() if swap else None, name="swap", stage=stage, platforms="cpu"
    )
    print(json.dumps({name: _run(text, swap) for name, text in json.loads(Path(path).read_text()).items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
