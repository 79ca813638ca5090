"""Moves a collective by one trip.

No copy insertion follows, so each new element of the state is read before the same trip writes it. The search for the
order derives its hazards from that.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.pipelined import AHEAD, LATE, with_move
from autoreorder.hlo.shapes import Shape, parse_shape
from autoreorder.rewrites.candidates import Edit
from autoreorder.rewrites.dead_code import without_unread_results
from autoreorder.rewrites.editing import ComputationEditor, Editor, Names, source_metadata
from autoreorder.rewrites.pipelining.moves import Ahead, Late, LoopBody, loops_of

_FLAG = parse_shape("s32[]")
_OFFSETS = "dynamic_slice_config"


def pipeline_collectives(module: Module, chosen: Sequence[Edit]) -> Module:
    """In the loop, each keeps its name."""
    names = Names(module)
    for candidate in chosen:
        loop = next(each for each in loops_of(module) if each.body.name == candidate.computation)
        if not isinstance(move := loop.move_of(loop.body.by_name[candidate.instruction]), str):
            module = _Mover(Editor(module, names), loop).moved(move)
    return module


class _Mover:
    def __init__(self, editor: Editor, loop: LoopBody) -> None:
        self.editor, self.loop = editor, loop
        self.home, self.body = editor[loop.home.name], editor[loop.body.name]
        self.initial = self.home[loop.loop.operands[0]]
        self.root, self.state = loop.body.root_name, loop.state.name
        self.cloned: dict[str, set[str]] = {self.home.name: set(), self.body.name: set()}
        # Nothing may be in flight where a collective is added, and nothing is across a loop that has one.
        self.home.move(self.initial.name, self.home.place(loop.loop.name))
        self.body.move(self.state, 0)
        self.body.move(self.root, len(self.body.order))

    def moved(self, move: Ahead | Late) -> Module:
        direction, new = (AHEAD, self.ahead(move)) if isinstance(move, Ahead) else (LATE, self.late(move))
        for old in dict.fromkeys((move.start, move.done)):
            clone = self.body[new[old.name]]
            self.body.insert(clone.edited(name=old.name, aliases=old.aliases), self.body.place(clone.name))
            self.body.redirect(clone.name, old.name)
            self.body.remove(clone.name)
        self.home.update(with_move(self.home[self.loop.loop.name], direction, move.start.name))
        self.cloned[self.body.name].update(each.name for each in move.moved)
        module = self.editor.finish()
        cloned = {name: names & module.computations[name].by_name.keys() for name, names in self.cloned.items()}
        return without_unread_results(module, cloned)

    def ahead(self, move: Ahead) -> dict[str, str]:
        loop, body, top = self.loop, self.body, self.body.order[1]

        def following(element: int) -> str:
            """The counter's own update has to wait for all readers of the old value, so it is computed again."""
            name = loop.nexts[element]
            return self.clone(body, top, loop.upstream([name]), self.taken_from(body, self.state, top), "next")[name]

        first = self.clone(self.home, self.initial.name, move.moved, self.initial.operands.__getitem__, "first")
        ahead = self.clone(body, self.root, move.moved, following, "ahead")
        done, elements = move.done, []
        for index, _ in done.shape.leaves():
            before = self.part(self.home, first[done.name], index, self.initial.name)
            after = self.part(body, ahead[done.name], index, self.root)
            elements.append(self.add_state(before, self.copy(body, after, self.root) if move.is_copied else after))
        for old in body.users(done.name) if done.shape.is_tuple else [done]:
            element = elements[0 if old is done else old.number]
            body.redirect(old.name, self.part(body, self.state, (element,), top))
            body.remove(old.name)
        for each in reversed(move.moved):
            if each.name in body.by_name and not body.users(each.name):
                body.remove(each.name)
        return ahead

    def late(self, move: Late) -> dict[str, str]:
        """The first trip has nothing to finish. It runs the collective on a buffer that holds anything, and drops the
        sum, or writes the slices that the second trip writes again."""
        loop, body, home, top = self.loop, self.body, self.home, self.body.order[1]
        slots = {name: self.add_state(self.first_value(name, move), self.kept(name, move)) for name in move.carried}
        late = self.finish_trip(body, top, self.state, move, slots, "late")
        if not all(move.sinks.values()):
            flags = (self.number(home, 0, self.initial.name), self.number(body, 1, self.root))
            has_run = self.part(body, self.state, (self.add_state(*flags),), top)
        for element, overwrites in move.sinks.items():
            new = late[loop.nexts[element]]
            if not overwrites:
                new = self.select(has_run, new, self.part(body, self.state, (element,), top), top)
            body.set_operand(self.root, element, new)
        for each in reversed(move.moved):
            body.remove(each.name)
        for each in reversed(loop.upstream(name for kernel in move.moved for name in kernel.operands)):
            if each.name in body.by_name and each.opcode in opcodes.VIEWS and not body.users(each.name):
                body.remove(each.name)
        results = [each for each in home.users(loop.loop.name) if each.number in move.sinks]
        behind = home.order[home.place(loop.loop.name) + 1]
        last = self.finish_trip(home, behind, loop.loop.name, move, slots, "last")
        for each in results:
            home.redirect(each.name, last[loop.nexts[each.number]])
            home.remove(each.name, [last[loop.nexts[each.number]]])
        return late

    def finish_trip(
        self, sequence: ComputationEditor, before: str, state: str, move: Late, slots: dict[str, int], role: str
    ) -> dict[str, str]:
        take = self.taken_from(sequence, state, before)
        known = {name: take(element) for name, element in slots.items()}
        given = {name for each in move.moved for name in each.operands} - {each.name for each in move.moved}
        views = self.loop.upstream(given - known.keys())
        return self.clone(sequence, before, [*views, *move.moved], take, role, known)

    def first_value(self, name: str, move: Late) -> str:
        home, initial = self.home, self.initial
        if name in move.indices:
            first = self.clone(home, initial.name, self.loop.upstream([name]), initial.operands.__getitem__, "first")
            return self.copy(home, first[name], initial.name)
        shape, place = self.body[name].shape, home.place(initial.name)
        return home.add("unset", "custom-call", shape, place=place, custom_call_target='"AllocateBuffer"')

    def kept(self, name: str, move: Late) -> str:
        """What holds an input for the next trip. Its kernel writes it straight into the state, unless most work
        would then have to wait for the collective that still reads that."""
        loop, flow = self.loop, self.loop.flow
        (value,) = flow.values.held_by(flow.position[name])
        maker = flow.instructions[flow.values.maker[value]]
        is_own = maker.opcode in ("custom-call", "fusion") and value not in flow.bound
        is_own &= all(flow.instructions[at] in move.moved for at in flow.values.readers[value])
        is_own &= sum(flow.values.held_by(flow.position[each]) == [value] for each in move.carried) == 1
        if is_own and not loop.overwritten_by(maker) and not loop.is_most_work(loop.downstream(maker)):
            return name
        return self.copy(self.body, name, next(each.name for each in move.moved if name in each.operands))

    def select(self, has_run: str, new: str, old: str, before: str) -> str:
        """A kernel of its own, so that the one that adds is compiled as it was."""
        fused, shape = self.editor.new_computation("fused_select"), self.body[new].shape
        flag, *choices = fused.add_parameters([_FLAG, shape, shape])
        test = fused.add("has_run", "convert", _of_truths(_FLAG), [flag])
        tests = fused.add("has_run", "broadcast", _of_truths(shape), [test], dimensions="{}")
        fused.add("sum", "select", shape, [tests, *choices])
        attributes, place = {"kind": "kLoop"} | source_metadata(self.body[new]), self.body.place(before)
        return self.body.add(
            "select_fusion", "fusion", shape, [has_run, new, old], place=place, callee=fused, attributes=attributes
        )

    def clone(
        self,
        sequence: ComputationEditor,
        before: str,
        instructions: Iterable[Instruction],
        take: Callable[[int], str],
        role: str,
        known: dict[str, str] | None = None,
    ) -> dict[str, str]:
        """Writes these instructions of the body again, on the state that `take` gives. Returns their new names."""
        renamed, taken = dict(known or {}), dict[int, str]()
        for each in instructions:
            if (element := self.loop.element(each)) is not None:
                renamed[each.name] = taken[element] = taken.get(element) or take(element)
                continue
            # With `.clone` in its name, XLA lets it keep the original's `scheduling_name`.
            new = self.editor.clone(each, [renamed[name] for name in each.operands], f".{role}.clone")
            if opcodes.is_done(each) and each.called:
                new = new.edited(called=sequence[new.operands[0]].called)
            renamed[each.name] = sequence.insert(self.without_offsets(new), sequence.place(before))
            self.cloned[sequence.name].add(new.name)
        return renamed

    def without_offsets(self, instruction: Instruction) -> Instruction:
        """A config has the offset in each trip of the loop. With none, XLA's kernel goes by the index operand."""
        for name in instruction.called if instruction.opcode in ("async-start", "fusion") else ():
            for each in (callee := self.editor[name]):
                callee.update(self.without_offsets(each))
        if _OFFSETS not in instruction.attribute_text:
            return instruction
        config = {key: value for key, value in instruction.backend_config.items() if key != _OFFSETS}
        text = json.dumps(config, separators=(",", ":"))
        return instruction.edited(attributes=instruction.attributes | {"backend_config": text})

    def add_state(self, first: str, following: str) -> int:
        return self.editor.add_state(self.home.name, self.loop.loop.name, first, following)

    def taken_from(self, sequence: ComputationEditor, state: str, before: str) -> Callable[[int], str]:
        return lambda element: self.part(sequence, state, (element,), before)

    def part(self, sequence: ComputationEditor, whole: str, index: tuple[int, ...], before: str) -> str:
        if not index:
            return whole
        shape, place = sequence[whole].shape.at(index), sequence.place(before)
        return sequence.add("element", "get-tuple-element", shape, [whole], place=place, index=str(index[0]))

    def copy(self, sequence: ComputationEditor, name: str, before: str) -> str:
        given, place = sequence[name], sequence.place(before)
        return sequence.add("carried", "copy", given.shape, [name], place=place, attributes=source_metadata(given))

    def number(self, sequence: ComputationEditor, value: int, before: str) -> str:
        constant = sequence.add("has_run", "constant", _FLAG, place=sequence.place(before), literal=value)
        return self.copy(sequence, constant, before)


def _of_truths(shape: Shape) -> Shape:
    return parse_shape("pred" + shape.text.removeprefix(shape.element_type))
