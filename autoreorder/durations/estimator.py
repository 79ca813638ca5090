"""The cost model's time for any instruction."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import count
from typing import TypeVar

from autoreorder.durations import host_work, library_calls
from autoreorder.durations.fusion_work import fusion_work
from autoreorder.durations.library_calls import Estimate
from autoreorder.durations.table import WorkKind
from autoreorder.durations.traffic import MemoryTraffic, traffic
from autoreorder.durations.transfers import Transfers
from autoreorder.durations.wrappers import launched_inside
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.syntax import METADATA, NAME
from cost_models import Cluster, CostModelError, kernel_us
from cost_models.overlap import HOST

# Opcodes whose time is that of their memory traffic.
_STREAMING = frozenset({
    "abs", "acos", "acosh", "add", "and", "asin", "asinh", "atan2", "atanh", "batch-norm-grad", "batch-norm-inference",
    "batch-norm-training", "bitcast-convert", "broadcast", "cbrt", "ceil", "clamp", "compare", "complex", "concatenate",
    "convert", "copy", "cosh", "cosine", "count-leading-zeros", "divide", "dynamic-reshape", "dynamic-slice",
    "dynamic-update-slice", "erf", "exponential", "exponential-minus-one", "floor", "gather", "get-dimension-size",
    "imag", "iota", "is-finite", "log", "log-plus-one", "logistic", "map", "maximum", "minimum", "mulhi", "multiply",
    "negate", "not", "or", "pad", "partition-id", "popcnt", "power", "real", "reduce", "reduce-precision",
    "reduce-window", "remainder", "replica-id", "reshape", "reverse", "rng", "rng-bit-generator",
    "rng-get-and-update-state", "round-nearest-afz", "round-nearest-even", "rsqrt", "scatter", "select",
    "select-and-scatter", "set-dimension-size", "shift-left", "shift-right-arithmetic", "shift-right-logical", "sign",
    "sine", "sinh", "slice", "sqrt", "stochastic-convert", "subtract", "tan", "tanh", "topk", "transpose", "xor",
})  # fmt: skip
_STREAMING_CALLS = re.compile(
    r"TopK|__gpu\$TopK|__cudnn\$norm|PadToStatic|SliceToDynamic|cu(?:da)?_(?:threefry2x32|lu_pivots_to_permutation)"
    r"|te_(?:(?:layer|rms)?norm|d?act_lu|d?gelu|\w*quantize|\w*transpose|scaled_\w*softmax)"
)
_MARKER_CALLS = re.compile(  # they launch nothing
    r"(?:AllocateBuffer|CreateBuffer|Pin|Unpin|NopReturnToken|Sharding|SPMD(?:FullToShard|ShardToFull)Shape"
    r"|LayoutConstraint|annotate_device_placement|xla\.sdy\..*)$"
)
_WITH_FORMULA = frozenset({"convolution", "custom-call", "dot", "fft", "ragged-dot", "scaled-dot", "sort"})
_COPIES = frozenset({"copy", "dynamic-slice", "dynamic-update-slice", "slice"})
_SIDE_COPY_SHARE = 0.47  # of a kernel's rate that copies on a side stream reach in traces, beside other work
# A scatter with fewer updates loses under 0.1 ms even if all of them collide, at the 5 ns each that a trace shows.
_MANY_UPDATES = 1 << 14
_NAMING = re.compile(rf"{METADATA}|, (?:calls|to_apply)=%{NAME}")
_NAMED_IN_FUSIONS = ("custom-call", "fusion", "scatter")  # their price may rest on their metadata or their callee
_CLUSTERS_KEPT = 4  # a sweep or a fit prices one module on many
_GIVE_A_PROFILE = "give a profile"

Known = TypeVar("Known")


class Estimator:
    def __init__(self, module: Module, cluster: Cluster) -> None:
        self._module, self._cluster = module, cluster
        self.transfers = Transfers(module, cluster)
        self._serial: dict[str, Estimate] = {}
        by_cluster = module.analyses.setdefault(Estimator, {})
        if len(by_cluster) > _CLUSTERS_KEPT:
            by_cluster.clear()
        self._known: dict[object, Estimate] = by_cluster.setdefault(cluster, {})

    def estimate(self, computation: Computation, instruction: Instruction) -> Estimate:
        """Equal kernels are priced once, for the module and for all its rewrites."""
        if opcodes.launches_nothing(instruction):
            return Estimate(0.0)
        if self._cluster.custom_call_kinds or instruction.opcode in opcodes.CONTROL_FLOW:  # a kind may go by metadata
            return self._estimate(computation, instruction)
        operands, text = computation.operands_of(instruction), instruction.attribute_text
        key: tuple[object, ...] = instruction.shape.text, *map(self._module.body_keys.__getitem__, instruction.called)
        if instruction.opcode == "fusion" and "kCustom" not in text:  # its body says all the rest
            key += (any(each.shape.on_host for each in operands),)
        else:
            repeats = map(dict[Instruction, int]().setdefault, operands, count())  # an array given twice is read once
            key += (instruction.opcode, _NAMING.sub("", text), *[each.shape.text for each in operands], *repeats)
        if (found := self._known.get(key)) is None:
            found = self._known[key] = self._estimate(computation, instruction)
        return found

    def _estimate(self, computation: Computation, instruction: Instruction) -> Estimate:
        if timed := self.transfers.timed(computation, instruction):
            us, transfer = timed
            return Estimate(us, WorkKind.HOST_COPY if transfer.link == HOST else WorkKind.COLLECTIVE, transfer=transfer)
        if instruction.opcode == "async-start" and len(launched := launched_inside(self._module, instruction)) == 1:
            return self._work(*launched[0], is_async=True)
        return self._work(computation, instruction, is_async=opcodes.is_start(instruction))

    def _work(self, computation: Computation, work: Instruction, is_async: bool) -> Estimate:
        opcode = work.opcode.removesuffix("-start")
        if opcode == "async" or opcode in opcodes.CONTROL_FLOW:
            return _in_sequence([self._one_after_another(callee) for callee in self._module.callees(work)])
        moved = traffic(self._module, computation, work)
        if is_async and self._only_copies(work):
            return Estimate(kernel_us(self._cluster, moved.total / _SIDE_COPY_SHARE))
        return self._kernel(computation, work, opcode, moved)

    def _only_copies(self, work: Instruction) -> bool:
        if not (work.opcode.startswith("fusion") and work.called):
            return work.opcode.removesuffix("-start") in _COPIES
        inside = self._module.computations[work.called[0]].prototype.instructions
        return all(
            each.opcode in _COPIES or each.opcode in opcodes.VIEWS or not each.shape.dimensions for each in inside
        )

    def _one_after_another(self, computation: Computation) -> Estimate:
        if computation.name not in self._serial:
            parts = [self.estimate(computation, each) for each in computation.instructions]
            self._serial[computation.name] = _in_sequence(parts)
        return self._serial[computation.name]

    def _kernel(self, computation: Computation, work: Instruction, opcode: str, moved: MemoryTraffic) -> Estimate:
        if opcode == "fusion" and work.called:
            body = self._module.computations[work.called[0]]
            return self._fusion(body.prototype if body.opcodes.isdisjoint(_NAMED_IN_FUSIONS) else body, moved)
        streaming = Estimate(kernel_us(self._cluster, moved.total), WorkKind.STREAMING)
        if opcode in _STREAMING:
            return self._with_atomics(streaming, computation, [work])
        target = work.attribute("custom_call_target") if opcode == "custom-call" else ""
        if (given_us := _best_match(self._cluster.custom_call_us, target)) is not None:
            return Estimate(given_us)
        if _MARKER_CALLS.match(target):
            return Estimate(0.0)
        if _STREAMING_CALLS.match(target):
            return streaming
        result = next(opcodes.result_shape(work).leaves(), ((), work.shape))[1]
        call = library_calls.LibraryCall(
            work, [each.shape for each in computation.operands_of(work)], result, moved.total
        )
        estimate = self._library_call(call, opcode, target, by_bytes=Estimate(streaming.us))
        if not estimate.doubt:
            return estimate
        what = f"custom call {target}" if target else f"opcode {opcode}"
        return estimate._replace(doubt=f"{what} {estimate.doubt}")

    def _library_call(self, call: library_calls.LibraryCall, opcode: str, target: str, by_bytes: Estimate) -> Estimate:
        if host_work.runs_on_host(target):
            return host_work.estimate(self._cluster, call, self._module.callees(call.instruction))
        formula = library_calls.formula_for(opcode, target)
        declared = _best_match(self._cluster.custom_call_kinds, target)
        if target and not (formula or declared):  # all of Pallas's kernels share one target
            declared = _best_match(self._cluster.custom_call_kinds, _op_name(call.instruction))
        formula = library_calls.declared_formula(declared) if declared else formula
        if formula is None:
            return by_bytes._replace(doubt="is unknown, and is priced by the bytes that it reads and writes")
        try:
            return formula(self._cluster, call)
        except (library_calls.UnreadableCallError, CostModelError):
            form = f"is declared as {declared}, but has other shapes" if declared else "has an unfamiliar form"
            return by_bytes._replace(doubt=f"{form}, and is priced by its bytes alone")

    def _fusion(self, fusion: Computation, moved: MemoryTraffic) -> Estimate:
        """A GEMM or library call inside sets the pace, with the whole fusion's traffic as its own."""
        # Triton's fusions nest others, one level deep.
        nested = [self._module.computations[each.called[0]] for each in fusion.instructions if each.opcode == "fusion"]
        heavy = [
            (part, each) for part in (fusion, *nested) for each in part.instructions if each.opcode in _WITH_FORMULA
        ]
        if not heavy:
            work = fusion_work(fusion, moved.written)
            us = kernel_us(self._cluster, moved.total + work.strided_bytes, work.flops, work.dtype)
            return self._with_atomics(Estimate(us, WorkKind.STREAMING), fusion, fusion.instructions)
        share = MemoryTraffic(moved.read / len(heavy), moved.written / len(heavy))
        return _in_sequence([self._kernel(part, each, each.opcode, share) for part, each in heavy])

    def _with_atomics(self, estimate: Estimate, computation: Computation, inside: Sequence[Instruction]) -> Estimate:
        if not any(each.opcode == "scatter" and self._may_collide(computation, each) for each in inside):
            return estimate
        doubt = (
            "a scatter that combines floating-point numbers is priced as if its indices all differed; where many are "
            "the same, as in an embedding's gradient, it can take a thousand times as long"
        )
        return estimate._replace(kind=WorkKind.SCATTER, doubt=doubt)

    def _may_collide(self, computation: Computation, scatter: Instruction) -> bool:
        """Whether it makes many atomic updates, which queue up where they have one address."""
        if scatter.attribute("unique_indices") == "true" or not (scatter.called and scatter.operands):
            return False
        overwrites = self._module.computations[scatter.called[0]].prototype.root.opcode == "parameter"
        updates = computation.by_name[scatter.operands[-1]].shape
        return not overwrites and library_calls.is_floating(updates) and updates.element_count >= _MANY_UPDATES


def remedy(doubt: str) -> str:
    """What a user can do about an estimate's doubt."""
    if not doubt.startswith("custom call"):
        return _GIVE_A_PROFILE
    timed = f"{_GIVE_A_PROFILE}, or set its time under [custom_call_us] in a cluster file"
    return f"{timed}, or its kind under [custom_call_kinds]" if "is unknown" in doubt else timed


def _in_sequence(parts: list[Estimate]) -> Estimate:
    """The longest part gives the kind."""
    longest = max(parts, key=lambda part: part.us, default=Estimate(0.0))
    doubt = next((part.doubt for part in parts if part.doubt), "")
    return Estimate(sum(part.us for part in parts), longest.kind, sum(part.flops for part in parts), doubt)


def _best_match(table: Sequence[tuple[str, Known]], name: str) -> Known | None:
    """An exact name wins over a pattern, and a longer pattern over a shorter."""
    matches = [entry for entry in table if name and (entry[0] == name or fnmatchcase(name, entry[0]))]
    return max(matches, key=lambda entry: (entry[0] == name, len(entry[0]), entry[1]))[1] if matches else None


def _op_name(instruction: Instruction) -> str:
    found = re.search(r'op_name="((?:[^"\\]|\\.)*)"', instruction.attribute("metadata"))
    return found[1] if found else ""
