"""Hands a conditional an array in host memory, which the branch that reads it then loads.

All operands of a conditional are alive until it ends, so a plain offload cannot help there. An update that is skipped
when its gradients are not finite takes all of them at once in this way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.rewrites.candidates import Edit, Offer, Refusal
from autoreorder.rewrites.copies import why_not_copied
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.effects import Effect, OrderedStep, Span, Traffic
from autoreorder.rewrites.offloading import host_copy, in_host_memory, transfer_name, why_not_offloaded

INTO_BRANCH = "offload-branch"
_LEAST_BYTES = 1 << 20


class _Use(NamedTuple):
    operand: str  # the tuple that a branch is given
    element: int
    branch: str


@dataclass(frozen=True)
class Operand(Edit):
    conditional: str = ""
    uses: tuple[_Use, ...] = ()


def find_operands(module: Module) -> Offer:
    offer = Offer([], [])
    for home in (each for each in opcodes.sequences(module) if "conditional" in each.opcodes):
        flow = flow_of(home)
        for conditional in (each for each in home.callers if each.opcode == "conditional"):
            for name, uses in _uses(home, conditional).items():
                (value,) = flow.values.held_by(flow.position[name])
                maker, size = flow.instructions[flow.values.maker[value]], flow.values.shape[value].size_bytes
                if size < _LEAST_BYTES or maker.opcode in opcodes.VIEWS or flow.values.shape[value].on_host:
                    continue
                identity, writer = (INTO_BRANCH, home.name, name, size), (home.name, maker.name)
                if reason := _why_not(module, home, conditional, name, uses):
                    offer.refusals.append(Refusal(*identity, reason))
                else:
                    offer.candidates.append(Operand(*identity, writer=writer, conditional=conditional.name, uses=uses))
    return offer


def _uses(home: Computation, conditional: Instruction) -> dict[str, tuple[_Use, ...]]:
    found: dict[str, tuple[_Use, ...]] = {}
    for given, branch in zip(home.operands_of(conditional)[1:], conditional.called, strict=True):
        for element, array in enumerate(home.operands_of(given) if given.opcode == "tuple" else ()):
            if not array.shape.is_tuple:
                found[array.name] = (*found.get(array.name, ()), _Use(given.name, element, branch))
    return found


def _why_not(module: Module, home: Computation, conditional: Instruction, name: str, uses: tuple[_Use, ...]) -> str:
    flow = flow_of(home)
    values, at = flow.values, flow.position[conditional.name]
    (value,) = values.held_by(flow.position[name])
    shown = sum(values.held_by(operand).count(value) for operand in flow.operands[at])
    if value in flow.bound or values.readers[value][-1] != at or shown != len(uses):
        return "it is needed after the conditional that takes it"
    for operand, element, branch in uses:
        inner, parameter = flow_of(module.computations[branch]), module.computations[branch].parameters[0]
        taken = inner.values.find(parameter.name, (element,))
        is_shared = flow.users_of(operand) != [conditional] or conditional.operands.count(operand) > 1
        if (
            is_shared
            or taken in inner.bound
            or any(each.opcode != "get-tuple-element" for each in inner.users_of(parameter.name))
        ):
            return "a branch hands it on"
        if reason := why_not_copied(inner, parameter.name, (element,)):
            return reason
    maker = flow.instructions[values.maker[value]].name
    return why_not_offloaded(home.by_name[name].shape) or why_not_copied(flow, maker, values.path[value])


def offload_operands(module: Module, chosen: Sequence[Edit]) -> Module:
    """Each is stored once it is made, and loaded before it is first read, unless another rewrite has moved it."""
    editor, places = Editor(module), {each.place for each in chosen}
    for each in (each for each in find_operands(module).candidates if each.place in places):
        assert isinstance(each, Operand)
        home = editor[each.computation]
        array = home[each.instruction]
        store = host_copy(array, array.name, array.shape, editor.names, to_host=True)
        for half in reversed(store):
            home.insert(half, home.place(array.name) + 1)
        for operand, element, name in each.uses:
            branch, on_host = editor[name], in_host_memory(array.shape)
            home.set_operand(operand, element, store[-1].name)
            home.reshape(operand, (element,), on_host)
            branch.reshape(branch.parameter().name, (element,), on_host)
            for taken in (one for one in branch.users(branch.parameter().name) if one.number == element):
                branch.reshape(taken.name, (), on_host)
                if users := branch.users(taken.name):
                    load = host_copy(array, taken.name, array.shape, editor.names, to_host=False)
                    branch.redirect(taken.name, load[-1].name)
                    for half in load:
                        branch.insert(half, branch.place(users[0].name))
    return editor.finish()


def transfers_of(module: Module, operand: Edit) -> list[str]:
    """The starts of its store and its loads, in a module in which it has been offloaded."""
    assert isinstance(operand, Operand)
    stems = tuple(transfer_name(operand.instruction, f"{verb}-start") for verb in ("store", "load"))
    sequences = dict.fromkeys((operand.computation, *(use.branch for use in operand.uses)))
    return [
        each.name
        for name in sequences
        for each in module.computations[name].instructions
        if each.name.startswith(stems)
    ]


def operand_effect(operand: Edit, step: OrderedStep, _offered: Sequence[Edit]) -> Effect:
    """It is gone from its last reader outside to the conditional's end, but for its life in a branch."""
    assert isinstance(operand, Operand)
    assert operand.writer
    home, size, maker = step[operand.computation], operand.size_bytes, operand.writer[1]
    flow, (at, _), (_, made) = flow_of(home.computation), home.span(operand.conditional), home.span(maker)
    (value,) = flow.values.held_by(flow.position[operand.instruction])
    reads = [home.span(flow.instructions[each].name)[1] for each in flow.values.readers[value][:-1]]
    stored = min(max(home.after(made + 1, step.copy_time(size, True)), made + 1, *(each + 1 for each in reads)), at)
    spans, traffic = (
        [Span(home.computation.name, stored, at + 1, -size)],
        [Traffic(home.computation.name, True, size, made + 1, at)],
    )
    for branch, first, last in _lives(operand, step):
        spans.append(Span(branch, first, last + 1, size))
        traffic.append(Traffic(branch, False, size, first, first))
    cost = sum(step[each.computation].runs * step.copy_time(size, each.to_host) for each in traffic)
    return Effect(tuple(spans), 0, size, tuple(traffic), (maker,), cost)


def _lives(operand: Operand, step: OrderedStep) -> Iterator[tuple[str, int, int]]:
    for _, element, name in operand.uses:
        branch = step[name]
        flow = flow_of(branch.computation)
        value = flow.values.find(branch.computation.parameters[0].name, (element,))
        assert value is not None
        if reads := [branch.span(flow.instructions[each].name) for each in flow.values.readers[value]]:
            yield name, min(first for first, _ in reads), max(last for _, last in reads)
