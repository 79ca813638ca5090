"""Clones deterministic work, so that its result need not be kept.

The clone is the same kernel with the same configuration on the same operands, so it gives the same bits.
"""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module

# Each gives the same bits in every run. `scatter` and `select-and-scatter` are missing because they use atomics.
_DETERMINISTIC = frozenset({
    "abs", "acos", "acosh", "add", "and", "asin", "asinh", "atan2", "atanh", "bitcast", "bitcast-convert", "broadcast",
    "cbrt", "ceil", "clamp", "compare", "complex", "concatenate", "constant", "convert", "copy", "cosh", "cosine",
    "count-leading-zeros", "divide", "dot", "dynamic-slice", "dynamic-update-slice", "erf", "exponential",
    "exponential-minus-one", "floor", "fusion", "gather", "get-tuple-element", "imag", "iota", "is-finite", "log",
    "log-plus-one", "logistic", "maximum", "minimum", "multiply", "negate", "not", "or", "pad", "parameter", "popcnt",
    "power", "real", "reduce", "reduce-precision", "reduce-window", "remainder", "reshape", "reverse",
    "round-nearest-afz", "round-nearest-even", "rsqrt", "select", "shift-left", "shift-right-arithmetic",
    "shift-right-logical", "sign", "sine", "sinh", "slice", "sqrt", "subtract", "tan", "tanh", "transpose", "tuple",
    "xor",
})  # fmt: skip
_SUMS = frozenset({"dot", "fusion", "reduce", "reduce-window"})  # a nested fusion is an operand of a dot
_GEMMS = ("__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8")
ADDEND = 2  # the operand that cuBLAS scales by beta
_PLACING_ATTRIBUTES = (opcodes.GROUP_ATTRIBUTE, opcodes.STREAM_ATTRIBUTE)
CLONE_SUFFIX = ".remat"  # XLA's own: with it, XLA lets a clone keep the original's `scheduling_name`


def why_not_recomputed(module: Module, instruction: Instruction) -> str:
    """Empty if it can be run again. Of an async pair, give the start. Updates in place are the caller's to refuse."""
    if any(key in instruction.attribute_text for key in _PLACING_ATTRIBUTES):
        return "it is annotated with a scheduling group or a stream"
    if instruction.shape.on_host:
        return "it is in host memory"
    if opcodes.kind(module, instruction) == "all-gather":
        return ""
    if instruction.opcode == "custom-call":
        return _why_not_call(instruction)
    if opcodes.is_start(instruction) and opcodes.kind(module, instruction) not in opcodes.COLLECTIVES:
        return "it runs on a side stream"
    if instruction.opcode in opcodes.LAUNCH_NOTHING:
        return "nothing computes it"
    has_several = instruction.opcode == "fusion" and instruction.shape.is_tuple
    if has_several and any(_SUMS & callee.opcodes for callee in module.callees(instruction)):
        return "XLA drops a fusion's unread results, and may then add in another order"
    return _why_not_deterministic(module, instruction)


def has_addend(call: Instruction) -> bool:
    if len(call.operands) <= ADDEND or call.attribute("custom_call_target") not in _GEMMS:
        return False
    config = call.backend_config.get("gemm_backend_config", call.backend_config)
    return isinstance(config, dict) and bool(config.get("beta"))


def _why_not_call(call: Instruction) -> str:
    target = call.attribute("custom_call_target")
    if target not in _GEMMS or call.attribute("custom_call_has_side_effect") == "true":
        return f"nothing says that {target} gives the same bits twice"
    config = call.backend_config.get("gemm_backend_config", call.backend_config)
    if not isinstance(config, dict) or config.get("beta"):
        return "the rounding of a GEMM with an addend depends on whether it runs in place"
    return "a GEMM finds its amax with atomics" if config.get("damax_output") else ""


def _why_not_deterministic(module: Module, instruction: Instruction) -> str:
    if instruction.opcode not in _DETERMINISTIC:
        return f"{opcodes.kind(module, instruction)} is not known to be repeatable"
    if "__cudnn" in instruction.attribute_text:
        return "nothing says that a cuDNN fusion gives the same bits twice"
    callees = module.callees(instruction)
    suspects = (
        each
        for callee in callees
        for each in (callee.callers if callee.opcodes <= _DETERMINISTIC else callee.instructions)
    )
    return next(filter(None, (_why_not_deterministic(module, each) for each in suspects)), "")
