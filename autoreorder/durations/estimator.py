"""The cost model's time for any instruction."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from autoreorder.durations import library_calls
from autoreorder.durations.fusion_work import fusion_work
from autoreorder.durations.traffic import Traffic, traffic
from autoreorder.durations.transfers import Transfers
from autoreorder.durations.wrappers import launched_inside
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from cost_models import Cluster, CostModelError, kernel_us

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
_DOUBTS_SHOWN = 8


class Estimator:
    def __init__(self, module: Module, cluster: Cluster) -> None:
        self._module, self._cluster = module, cluster
        self.transfers = Transfers(module, cluster)
        self._doubts: dict[str, dict[str, float]] = {}  # for each cause, the instructions and their estimates
        self._serial_us: dict[str, float] = {}

    @property
    def warnings(self) -> list[str]:
        """One for each cause, the costliest first."""
        doubts = sorted(self._doubts.items(), key=lambda doubt: -sum(doubt[1].values()))
        lines = [
            f"{self._module.source}: {cause} ({len(estimates)} in the module; the longest is "
            f"{max(estimates, key=estimates.__getitem__)}, at {max(estimates.values()):,.1f} us); give a profile"
            + (", or set its time under [custom_call_us] in a cluster file" if cause.startswith("custom call") else "")
            for cause, estimates in doubts[:_DOUBTS_SHOWN]
        ]
        rest = len(doubts) - _DOUBTS_SHOWN
        return lines + [f"{self._module.source}: {rest} more kinds of instruction have rough estimates"] * (rest > 0)

    def duration_us(self, computation: Computation, instruction: Instruction) -> float:
        if opcodes.launches_nothing(instruction):
            return 0.0
        if timed := self.transfers.timed(computation, instruction):
            return timed[0]
        if instruction.opcode == "async-start" and len(launched := launched_inside(self._module, instruction)) == 1:
            return self._work_us(*launched[0], is_async=True)
        return self._work_us(computation, instruction, is_async=opcodes.is_start(instruction))

    def _work_us(self, computation: Computation, work: Instruction, is_async: bool) -> float:
        opcode = work.opcode.removesuffix("-start")
        if opcode == "async" or opcode in opcodes.CONTROL_FLOW:
            return sum(self._one_after_another(callee) for callee in self._module.callees(work))
        moved = traffic(self._module, computation, work)
        if is_async and self._only_copies(work):
            return kernel_us(self._cluster, moved.total / _SIDE_COPY_SHARE)
        return self._kernel_us(computation, work, opcode, moved)

    def _only_copies(self, work: Instruction) -> bool:
        if not (work.opcode.startswith("fusion") and work.called):
            return work.opcode.removesuffix("-start") in _COPIES
        inside = self._module.computations[work.called[0]].instructions
        return all(
            each.opcode in _COPIES or each.opcode in opcodes.VIEWS or not each.shape.dimensions for each in inside
        )

    def _one_after_another(self, computation: Computation) -> float:
        if computation.name not in self._serial_us:
            self._serial_us[computation.name] = sum(
                self.duration_us(computation, each) for each in computation.instructions
            )
        return self._serial_us[computation.name]

    def _kernel_us(self, computation: Computation, work: Instruction, opcode: str, moved: Traffic) -> float:
        if opcode == "fusion" and work.called:
            return self._fusion_us(self._module.computations[work.called[0]], moved)
        size_bytes = moved.total
        streaming_us = kernel_us(self._cluster, size_bytes)
        if opcode in _STREAMING:
            return streaming_us
        target = work.attribute("custom_call_target") if opcode == "custom-call" else ""
        if (given := self._given_us(target)) is not None:
            return given
        if _MARKER_CALLS.match(target):
            return 0.0
        if _STREAMING_CALLS.match(target):
            return streaming_us
        what = f"custom call {target}" if target else f"opcode {opcode}"
        formula = library_calls.formula_for(opcode, target)
        if formula is None:
            return self._doubted(
                work, streaming_us, f"{what} is unknown, and is priced by the bytes that it reads and writes"
            )
        result = next(opcodes.result_shape(work).leaves(), ((), work.shape))[1]
        call = library_calls.Call(work, [each.shape for each in computation.operands_of(work)], result, size_bytes)
        try:
            us = formula(self._cluster, call)
        except (library_calls.UnreadableCallError, CostModelError):
            return self._doubted(work, streaming_us, f"{what} has an unfamiliar form, and is priced by its bytes alone")
        is_rough = library_calls.is_rough(formula)
        return self._doubted(work, us, f"{what} is a solver, whose estimate is rough") if is_rough else us

    def _fusion_us(self, fusion: Computation, moved: Traffic) -> float:
        """A GEMM or library call inside sets the pace, with the whole fusion's traffic as its own."""
        # Triton's fusions nest others, one level deep.
        nested = [self._module.computations[each.called[0]] for each in fusion.instructions if each.opcode == "fusion"]
        heavy = [
            (part, each) for part in (fusion, *nested) for each in part.instructions if each.opcode in _WITH_FORMULA
        ]
        if not heavy:
            work = fusion_work(fusion, moved.written)
            return kernel_us(self._cluster, moved.total + work.strided_bytes, work.flops, work.dtype)
        share = Traffic(moved.read / len(heavy), moved.written / len(heavy))
        return sum(self._kernel_us(part, each, each.opcode, share) for part, each in heavy)

    def _given_us(self, target: str) -> float | None:
        """An exact name wins over a pattern, and a longer pattern over a shorter."""
        matches = [
            (pattern == target, len(pattern), us)
            for pattern, us in self._cluster.custom_call_us
            if target and (pattern == target or fnmatchcase(target, pattern))
        ]
        return max(matches)[2] if matches else None

    def _doubted(self, instruction: Instruction, us: float, cause: str) -> float:
        self._doubts.setdefault(cause, {})[instruction.name] = us
        return us
