"""The two laws, each with its premises."""

from __future__ import annotations

from collections.abc import Collection

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction
from autoreorder.hlo.shapes import Shape, parse_shape
from autoreorder.verify.pipelines.reference import ELEMENT, Reference, StraightLine, needed, require

_FLAG = parse_shape("s32[]")
_AT_ONCE = "its result is needed at once"


def run_ahead(loop: Reference) -> None:
    done, part = loop.done, needed(loop.body, [loop.done.name])
    first = loop.again(loop.prologue, part, loop.first)[done.name]
    ahead = loop.again(loop.bottom, part, lambda k: loop.bottom.copy(loop.nexts[k], loop.shapes[k]))[done.name]
    carried = []
    for index, shape in done.shape.leaves():
        made = ((loop.prologue, first), (loop.bottom, ahead))
        copies = (block.copy(block.take(name, index[0], shape) if index else name, shape) for block, name in made)
        carried.append(loop.now(loop.carry(shape, *copies)))
    results = [each for each in loop.body.values() if done.name in each.operands] if done.shape.is_tuple else [done]
    for each in results:
        require(each is done or each.opcode == ELEMENT, "its results are used as one tuple")
        loop.body[each.name] = Instruction(
            each.name, "copy", each.shape, (carried[0 if each is done else each.number],)
        )
    for name in loop.pair.difference(each.name for each in results):
        del loop.body[name]
    loop.unordered = {each.name for each in part if each.opcode not in opcodes.VIEWS}


def run_late(loop: Reference) -> None:
    body, follows = loop.body, set(loop.pair)
    for each in body.values():
        follows.update([each.name] if follows.intersection(each.operands) else ())
    sums = [k for k, name in enumerate(loop.nexts) if name in follows]
    reached = [loop.nexts[k] for k in sums]  # breadth first, which decides where each input is carried
    for name in reached:
        reached += [each for each in dict.fromkeys(body[name].operands) if name in follows and each not in reached]
    part = [each for each in body.values() if each.name in follows and each.name in reached]
    require(sums and all(body[name].opcode in opcodes.LAUNCH_NOTHING for name in follows.difference(reached)), _AT_ONCE)
    readers = {k: _readers(loop, k) for k in sums}
    require(all(each in part for found in readers.values() for each in found), _AT_ONCE)
    picks = {k: found for k in sums if (found := _slice_indices(loop, k, readers[k])) is not None}
    indices = set[str]().union(*picks.values())
    sources = needed(body, indices)
    require(not any(each.name in follows or _element(loop, each.name) in sums for each in sources), _AT_ONCE)
    inputs = [name for name in reached if name not in follows]
    steady = [name for name in inputs if _is_steady(loop, name, sums)]
    slots = {name: _carry_input(loop, name, name in indices) for name in inputs if name not in steady}
    # An input is copied where its reader ended, so that a GEMM is the last to read its addend exactly if it was.
    dones = opcodes.dones_by_start(loop.source)
    last_reader = {name: dones.get(each.name, each).name for each in part for name in each.operands if name in slots}
    loop.body = {}
    for each in body.values():
        for name in (name for name, reader in last_reader.items() if reader == each.name):
            copy = Instruction(loop.nexts[slots[name]], "copy", body[name].shape, (name,))
            loop.body[copy.name] = copy
        loop.body |= {} if each.name in follows else {each.name: each}
    _finish_trips(loop, [*needed(body, steady), *part], slots, sums, [k for k in sums if k not in picks])


def _carry_input(loop: Reference, name: str, is_index: bool) -> int:
    """Before the first trip, an index is that of the first trip, and anything else is anything."""
    shape = loop.body[name].shape
    if is_index:
        first = loop.again(loop.prologue, needed(loop.body, [name]), loop.first)[name]
    else:
        first = loop.prologue.add("custom-call", shape, [], ', custom_call_target="AllocateBuffer"')
    return loop.carry(shape, loop.prologue.copy(first, shape), loop.top.name())


def _finish_trips(
    loop: Reference, part: list[Instruction], slots: dict[str, int], sums: list[int], tested: list[int]
) -> None:
    """The last trip's after the loop, and each other's at the top of the next."""
    last = loop.again(loop.epilogue, part, loop.final, {name: loop.final(k) for name, k in slots.items()})
    loop.results = {k: last[loop.nexts[k]] for k in sums}
    given = {name: loop.now(k) for name, k in slots.items()}
    spared = {k: loop.top.copy(loop.now(k), loop.shapes[k]) for k in tested}  # the first trip needs them whole
    late = loop.again(loop.top, part, lambda k: spared.get(k) or loop.now(k), given)
    if tested:
        numbers = ((loop.prologue, "0"), (loop.bottom, "1"))
        flags = (block.copy(block.add("constant", _FLAG, literal=number), _FLAG) for block, number in numbers)
        has_run = loop.now(loop.carry(_FLAG, *flags))
    for k in sums:
        new = late[loop.nexts[k]]
        loop.nexts[k] = _select(loop, has_run, new, loop.now(k), loop.shapes[k]) if k in tested else new


def _select(loop: Reference, has_run: str, new: str, old: str, shape: Shape) -> str:
    inside = StraightLine(loop.top.fresh)
    flag, *both = (inside.add("parameter", each, literal=str(n)) for n, each in enumerate((_FLAG, shape, shape)))
    test = inside.add("convert", parse_shape("pred[]"), [flag])
    tests = inside.add(
        "broadcast", parse_shape(shape.text.replace(shape.element_type, "pred")), [test], ", dimensions={}"
    )
    root = inside.add("select", shape, [tests, *both])
    loop.callees[root] = Computation(root, tuple(inside.instructions), root)
    fusion = Instruction(inside.name(), "fusion", shape, (has_run, new, old), ", kind=kLoop", called=(root,))
    loop.top.instructions.append(fusion)
    return fusion.name


def _shown(loop: Reference, name: str) -> Instruction:
    while (each := loop.body[name]).opcode == "bitcast":
        name = each.operands[0]
    return each


def _element(loop: Reference, name: str) -> int | None:
    """The element of the state that it shows."""
    return each.number if (each := _shown(loop, name)).operands == (loop.state.name,) else None


def _is_steady(loop: Reference, name: str, sums: Collection[int]) -> bool:
    """Whether the top of the next trip has it as this trip had."""
    if (k := _element(loop, name)) is None:
        return _shown(loop, name).opcode == "constant"
    return k in sums or _element(loop, loop.nexts[k]) == k


def _readers(loop: Reference, k: int) -> list[Instruction]:
    """Once for each operand. A tuple counts only if something that counts uses it."""
    state = (loop.condition.parameters[0].name,)
    require(not any(each.operands == state and each.number == k for each in loop.condition.instructions), _AT_ONCE)
    require(all(_element(loop, name) != k for name in loop.nexts), _AT_ONCE)
    return [each for each in _live(loop) for name in each.operands if _element(loop, name) == k]


def _live(loop: Reference) -> list[Instruction]:
    launched = [each.name for each in loop.body.values() if each.opcode not in opcodes.LAUNCH_NOTHING]
    return [each for each in needed(loop.body, [*launched, *loop.nexts]) if each.opcode != "bitcast"]


def _slice_indices(loop: Reference, k: int, readers: list[Instruction]) -> set[str] | None:
    """The operands that pick the slices, if a trip does nothing with element k but overwrite slices of it."""
    made = _shown(loop, loop.nexts[k])
    maker, result = (loop.body[made.operands[0]], made.number) if made.opcode == ELEMENT else (made, None)
    kernel = loop.body[maker.operands[0]] if opcodes.is_done(maker) else maker
    work = opcodes.wrapped(loop.module, kernel)
    used = (_shown(loop, name) for each in _live(loop) if each.opcode != ELEMENT for name in each.operands)
    is_read = any(
        each is maker or (each.operands, each.attribute("index")) == ((maker.name,), str(result)) for each in used
    )
    if readers != [kernel] or work.opcode != "fusion" or is_read:
        return None
    given = list(kernel.operands)
    if work is not kernel:
        given = [given[each.number] for each in loop.module.callees(kernel)[0].operands_of(work)]
    fused, picks = loop.module.callees(work)[0], list[str]()
    if (result is None) == (fused.root.opcode == "tuple"):
        return None
    uses = [name for each in fused.instructions for name in each.operands]
    link = fused.root if result is None else fused.by_name[fused.root.operands[result]]
    while link.opcode in ("bitcast", "dynamic-update-slice") and uses.count(link.name) <= 1:
        picks += link.operands[2:]
        link = fused.by_name[link.operands[0]]
    if not picks or link.opcode != "parameter" or uses.count(link.name) > 1 or _element(loop, given[link.number]) != k:
        return None
    return {given[each.number] for each in needed(fused.by_name, picks) if each.opcode == "parameter"}
