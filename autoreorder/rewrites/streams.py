"""Gives each call that has a stream annotation its own async pair, as XLA's explicit-stream wrapper does."""

from __future__ import annotations

from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.rewrites.async_pairs import split, without_frontend_attributes


def is_stream_call(instruction: Instruction) -> bool:
    return instruction.opcode == "call" and opcodes.STREAM_ATTRIBUTE in instruction.frontend_attributes


def wrap_stream_calls(module: Module) -> Module:
    return split(clear_inside_stream_calls(module), lambda _, instruction: is_stream_call(instruction))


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
