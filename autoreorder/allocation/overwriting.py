"""Which results XLA:GPU may write over an operand that dies, and which arrays it moves to the collectives' memory.

After `gpu/alias_info.cc`, `nvptx_alias_info.cc` and `gpu_memory_space_assignment.cc`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import Flow
from autoreorder.hlo.module import Computation, Instruction, Module, once_per_body
from autoreorder.hlo.shapes import Index, Shape, element_bits
from autoreorder.hlo.syntax import integers

# A copy is elementwise too, but never overwrites.
_ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "and", "asin", "asinh", "atan2", "atanh", "bitcast-convert", "cbrt", "ceil", "clamp",
    "compare", "complex", "convert", "cosh", "cosine", "count-leading-zeros", "divide", "erf", "exponential",
    "exponential-minus-one", "floor", "imag", "is-finite", "log", "log-plus-one", "logistic", "maximum", "minimum",
    "mulhi", "multiply", "negate", "not", "or", "popcnt", "power", "real", "reduce-precision", "remainder",
    "round-nearest-afz", "round-nearest-even", "rsqrt", "select", "shift-left", "shift-right-arithmetic",
    "shift-right-logical", "sign", "sine", "sinh", "sqrt", "stochastic-convert", "subtract", "tan", "tanh", "xor",
})  # fmt: skip
_KEEP_PLACES = _ELEMENTWISE | {"bitcast", "tuple"}
_WARP = 32
_WITH_USER_BUFFERS = opcodes.COLLECTIVES - {"collective-broadcast"}
_IN_SPACE_ONE = re.compile(r"(\d{1,9})\s*:\s*1\b")


def collective_memory(
    module: Module, instruction: Instruction, operands: Sequence[int], results: Sequence[int], user_buffers: bool
) -> Sequence[int]:
    """Those that the module itself asks for and, with NCCL's `user_buffers`, those of most collectives."""
    kind, text = opcodes.kind(module, instruction), instruction.attribute_text
    if (user_buffers and kind in _WITH_USER_BUFFERS) or "COLLECTIVES_SYMMETRIC_MEMORY" in text:
        return [*operands, *results]
    if kind == "ragged-all-to-all":
        return results
    asked = instruction.frontend_attributes if "_memory_spaces" in text else {}
    lists = {"operands_memory_spaces": operands, "results_memory_spaces": results}
    return [lists[key][int(number)] for key in lists if key in asked for number in _IN_SPACE_ONE.findall(asked[key])]


def overwritable(module: Module, work: Instruction, sequence: Computation) -> Sequence[tuple[Index, int]]:
    """Pairs of a result's index and an operand's number. A collective's start is taken as made synchronous."""
    if work.opcode == "fusion" and work.called:
        return _in_fusion(module.computations[work.called[0]], "kind=kCustom" in work.attribute_text)
    if work.opcode == "custom-call":
        return [((0,), 2)] if _adds_to_operand(work) else ()
    if work.opcode in _ELEMENTWISE:
        return [((), number) for number, each in enumerate(sequence.operands_of(work)) if _fits(each.shape, work.shape)]
    if opcodes.kind(module, work) in ("all-reduce", "collective-broadcast", "sort"):
        return [(index, index[0] if index else 0) for index, _ in opcodes.result_shape(work).leaves()]
    return ()


@once_per_body
def _in_fusion(body: Computation, is_custom: bool) -> list[tuple[Index, int]]:
    results, parameters = body.root.shape.leaves(), list(enumerate(body.parameters))
    fitting = [(index, n) for index, result in results for n, parameter in parameters if _fits(parameter.shape, result)]
    fusion = _Fusion(body, is_custom)
    return [(index, number) for index, number in fitting if fusion.may_overwrite(number, index)]


def _adds_to_operand(call: Instruction) -> bool:
    if not call.shape.elements or len(call.operands) < 3 or call.operands.count(call.operands[2]) > 1:
        return False
    if call.attribute("custom_call_target") != "__cublas$lt$matmul":
        return False
    settings = call.backend_config.get("gemm_backend_config")
    return isinstance(settings, dict) and bool(settings.get("beta"))


def _fits(operand: Shape, result: Shape) -> bool:
    if operand.size_bytes != result.size_bytes or operand.is_tuple or result.is_tuple:
        return False
    return operand.element_type == result.element_type or element_bits(operand.element_type) == element_bits(
        result.element_type
    )


class _Fusion:
    def __init__(self, body: Computation, is_custom: bool) -> None:
        self.body, self.is_custom = body, is_custom

    @cached_property
    def flow(self) -> Flow:
        """Not kept with the body, which is asked only once."""
        return Flow(self.body)

    @cached_property
    def roots(self) -> list[Instruction]:
        return self.body.operands_of(self.body.root) if self.body.root.opcode == "tuple" else [self.body.root]

    @cached_property
    def reduction(self) -> Instruction | None:
        """The reduce that the kernel is built around, which reads each element once."""
        if "reduce" not in self.body.opcodes or self.is_custom:
            return None
        for root in self.roots:
            while root.opcode in _KEEP_PLACES and len(root.operands) == 1:
                root = self.body.by_name[root.operands[0]]
            if root.opcode == "reduce" and _has_own_emitter(root, self.body.by_name[root.operands[0]].shape):
                return root
        return None

    def may_overwrite(self, number: int, index: Index) -> bool:
        """Whether each element of the parameter is read only by the thread that writes its place in the result."""
        output = self.roots[index[0] if index and index[0] < len(self.roots) else 0]
        writer = self.body.by_name[output.operands[0]] if output.opcode == "bitcast" else output
        waiting = [self.body.parameters[number]]
        reached = set(waiting)
        for each in waiting:
            for user in self.flow.users_of(each.name) if each.opcode != "reduce" else ():
                if user.opcode not in _KEEP_PLACES and not self.is_exception(user, each, writer, index):
                    return False
                if user not in reached:
                    reached.add(user)
                    waiting.append(user)
        roots = [root for root in self.roots if root in reached]
        if any(root is not output for root in roots):
            return output in reached and writer.opcode in _ELEMENTWISE and not any(map(self.is_transposed, roots))
        return output in reached

    def is_exception(self, user: Instruction, read: Instruction, writer: Instruction, index: Index) -> bool:
        place, is_once = user.operands.index(read.name), user.operands.count(read.name) == 1
        if user.opcode == "dynamic-update-slice":
            return place == 0 or (place == 1 and user is writer)
        if user.opcode == "dynamic-slice" and writer.opcode == "dynamic-update-slice":
            update = self.body.by_name[writer.operands[1]].shape
            is_same_part = user.operands[0] == writer.operands[0] and user.shape == update
            return is_same_part and (update.element_count == 1 or user.operands[1:] == writer.operands[2:])
        if user is writer and user.opcode == "scatter":
            return is_once and place < max(len(user.shape.elements), 1)
        if user is writer and user.opcode == "sort":
            return is_once and index == (place,)
        return user.opcode == "reduce" and user is self.reduction

    def is_transposed(self, root: Instruction) -> bool:
        """Whether a transpose leads to it through elementwise work, so that its threads go by tiles."""
        if "transpose" not in self.body.opcodes:
            return False
        seen = {root}
        for each in reversed(self.body.instructions):
            if each in seen and each.opcode in _KEEP_PLACES:
                seen.update(self.body.operands_of(each))
        return any(each.opcode == "transpose" for each in seen)


def _has_own_emitter(reduce: Instruction, operand: Shape) -> bool:
    """XLA's `IsReductionFromOrToContiguousDimensions`. By now, layouts inside fusions are row-major."""
    reduced = integers(reduce.attribute("dimensions").strip("{}"))
    runs = [
        (is_reduced, math.prod(size for _, size in run))
        for is_reduced, run in groupby(enumerate(operand.dimensions), lambda axis: axis[0] in reduced)
    ]
    if not 0 < len(runs) <= 3 or not operand.element_count:
        return False
    ends_reduced, minor = runs[-1]
    if ends_reduced:
        return minor >= _WARP or _WARP % minor == 0
    major = runs[-2][1] if len(runs) > 1 else 1
    too_few = ((_WARP, math.inf), (2 * _WARP, _WARP), (4 * _WARP, 8), (8 * _WARP, 3))
    return not any(major < rows and minor < columns for rows, columns in too_few)
