"""Gives an async pair to all that asks for a stream of its own, as XLA's wrappers do before its scheduler."""

from __future__ import annotations

from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.rewrites.async_pairs import split, without_frontend_attributes


def is_stream_call(instruction: Instruction) -> bool:
    """A call with a stream annotation, or one whose collectives are launched as a group."""
    marks = (opcodes.STREAM_ATTRIBUTE, opcodes.GROUP_LAUNCH_ATTRIBUTE)
    return instruction.opcode == "call" and not instruction.frontend_attributes.keys().isdisjoint(marks)


def wrap_stream_calls(module: Module) -> Module:
    """A scheduled module is past XLA's wrapper, so a bare kernel in it stays on the main stream."""

    def is_chosen(_: Computation, instruction: Instruction) -> bool:
        return is_stream_call(instruction) or (not module.is_scheduled and _is_stream_kernel(instruction))

    return split(clear_inside_stream_calls(module), is_chosen)


def _is_stream_kernel(instruction: Instruction) -> bool:
    is_kernel = not (opcodes.launches_nothing(instruction) or opcodes.is_start(instruction))
    is_own_kind = instruction.opcode in opcodes.COLLECTIVES | opcodes.CONTROL_FLOW
    return is_kernel and not is_own_kind and opcodes.STREAM_ATTRIBUTE in instruction.frontend_attributes


def clear_inside_stream_calls(module: Module) -> Module:
    """JAX puts a call's annotations on the callee's instructions too. There they are cleared, one level deep."""
    computations = dict(module.computations)
    for computation in reversed(opcodes.sequences(module)):
        for call in filter(is_stream_call, computations[computation.name].instructions):
            callee = computations[call.called[0]]
            keys = (opcodes.STREAM_ATTRIBUTE, opcodes.GROUP_ATTRIBUTE)
            cleared = tuple(without_frontend_attributes(each, keys) for each in callee.instructions)
            computations[callee.name] = replace(callee, instructions=cleared)
    return module if computations == module.computations else replace(module, computations=computations)
