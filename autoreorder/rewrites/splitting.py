"""Takes apart collectives that XLA has combined, so that no operand has to wait for the others.

Each result of such a collective depends on its own operand alone. Where data is only moved, every bit stays. In a
reduction NCCL may add in another order once the sizes change, so those are a kind of their own.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Computation, Instruction, Module, parse_aliasing
from autoreorder.hlo.shapes import Shape, tuple_of
from autoreorder.hlo.syntax import integers
from autoreorder.rewrites.candidates import SPLIT, SPLIT_SUMS, Edit, Offer, Refusal
from autoreorder.rewrites.editing import ComputationEditor, Editor, source_metadata
from autoreorder.rewrites.effects import Effect, OrderedStep, Span

# An all-to-all with several operands is not combined: it sends one to each peer.
_KINDS = {"all-gather": SPLIT, "collective-permute": SPLIT, "all-reduce": SPLIT_SUMS, "reduce-scatter": SPLIT_SUMS}
# Smaller arrays stay together in one part: alone, each would cost a launch that is longer than its transfer.
LEAST_PART_BYTES = 1 << 20
_ALIASING = "output_to_operand_aliasing"
_TAKE_ONE_ARRAY_BARE = frozenset({"all-gather-start", "collective-permute-start"})  # as `(in, out)`
_ANNOTATIONS = (opcodes.GROUP_ATTRIBUTE, opcodes.LATENCY_ATTRIBUTE, "_collectives_group")


class _Combined(NamedTuple):
    computation: Computation
    first: Instruction  # the start, or a bare collective
    last: Instruction  # its done, or itself
    work: Instruction  # has the collective's attributes
    parts: list[list[int]]  # the numbers of each part's operands


def find_splits(module: Module, kinds: Collection[str], least_bytes: int = LEAST_PART_BYTES) -> Offer:
    offer = Offer([], [])
    for each in _combined(module, least_bytes):
        kind = _KINDS[opcodes.kind(module, each.first)]
        if kind not in kinds:
            continue
        identity = kind, each.computation.name, each.first.name, each.last.shape.size_bytes
        if reason := _why_not(module, each):
            offer.refusals.append(Refusal(*identity, reason))
        else:
            offer.candidates.append(Edit(*identity))
    return offer


def split_collectives(module: Module, chosen: Sequence[Edit], least_bytes: int = LEAST_PART_BYTES) -> Module:
    """The parts start where the whole did, in the order of its operands."""
    if not chosen:
        return module
    wanted, editor = {(each.computation, each.instruction) for each in chosen}, Editor(module)
    holders = (c for c in module.computations.values() if any(map(_may_have_channel, c.opcodes)))
    everything = (each for computation in holders for each in computation.instructions)
    channels = count(1 + max((n for each in everything for n in integers(each.attribute("channel_id"))), default=0))
    # Text with XLA's shorthand for async instructions has the same opcodes, but spells them `((in), out)`.
    starts = (each for c in opcodes.sequences(module) for each in c.instructions if each.opcode in _TAKE_ONE_ARRAY_BARE)
    bare = _TAKE_ONE_ARRAY_BARE - {each.opcode for each in starts if len(each.shape.at((0,)).elements) == 1}
    for each in _combined(module, least_bytes):
        if (each.computation.name, each.first.name) in wanted:
            _Splitter(editor, each, channels, each.first.opcode in bare).split()
    return editor.finish()


def split_effect(split: Edit, step: OrderedStep, _offered: Sequence[Edit]) -> Effect:
    """A part can start once its own operand is ready, and need only end before its own first reader.

    What that gains is for the search to find out. It is put at the time by which the parts could draw apart, in the
    share in which the sequence's transfers are exposed; and each part costs a launch in the same share.
    """
    home = step[split.computation]
    flow, (first, last), duration = (
        flow_of(home.computation),
        home.span(split.instruction),
        home.duration(split.instruction),
    )
    start, values, names = flow.position[split.instruction], flow.values, list(flow.position)
    results = home.lives(names[flow.done[start]])
    spans, ready, needed = [], [], []
    for number, (operand, result) in enumerate(
        zip(flow.operands[start], values.held_by(flow.done[start]), strict=False)
    ):
        given = values.held_by(operand)[0]
        maker = names[values.maker[given]]
        ready.append(home.span(maker)[1])
        needed.append(min((home.span(names[each])[0] for each in values.readers[result]), default=last))
        before, after = home.lives(maker).get(values.path[given]), results.get((number,))
        growth = values.shape[result].size_bytes - values.shape[given].size_bytes
        if before and before != after and values.readers[given][-1] == start:
            spans.append(Span(split.computation, home.after(ready[-1], duration), last + 1, growth))
        if after and growth > 0:
            spans.append(Span(split.computation, first, home.after(needed[-1], -duration), -growth))
    spread = max(home.time_at(max(each)) - home.time_at(min(each)) for each in (ready, needed))
    launches = (len(ready) - 1) * step.launch_time
    gain = min(spread, duration - duration // len(ready)) - launches
    freed = tuple(each for each in spans if each.first < each.stop and each.size_bytes < 0)
    return Effect(freed, -round(gain * home.exposed_share) * home.runs or 1, cost=launches * home.runs)


def _may_have_channel(opcode: str) -> bool:
    return opcode.startswith(("all-", "collective-", "ragged-all", "recv", "reduce-scatter", "send"))


def parts_of(split: Module, whole: Edit) -> list[str]:
    """The starts of its parts, in a module in which it has been split."""
    instructions = split.computations[whole.computation].instructions
    return [each.name for each in instructions if each.whole and each.whole.name == whole.instruction]


def _combined(module: Module, least_bytes: int) -> Iterator[_Combined]:
    for computation in opcodes.sequences(module):
        dones = opcodes.dones_by_start(computation)
        for first in computation.instructions:
            if len(first.operands) < 2 or opcodes.kind(module, first) not in _KINDS:
                continue
            last, work = dones.get(first.name, first), opcodes.wrapped(module, first)
            if not len(last.shape.elements) == len(work.operands) == len(first.operands) or work.attribute(
                "slice_sizes"
            ):
                continue
            pairs = zip(computation.operands_of(first), last.shape.elements, strict=True)
            sizes = [max(operand.shape.size_bytes, result.size_bytes) for operand, result in pairs]
            small = [number for number, size in enumerate(sizes) if size < least_bytes]
            parts = [[number] for number, size in enumerate(sizes) if size >= least_bytes] + ([small] if small else [])
            if len(parts) > 1:
                yield _Combined(computation, first, last, work, sorted(parts))


def _why_not(module: Module, whole: _Combined) -> str:
    computation, first, last, work, parts = whole
    if any(key in each.frontend_attributes for each in (first, work) for key in _ANNOTATIONS):
        return "an annotation gives it a group or a time as a whole"
    if work is not first and work.operands != tuple(each.name for each in module.callees(first)[0].parameters):
        return "its async computation holds more than the collective"
    if last is not first and last.operands != (first.name,):
        return "it is updated before its done"
    aliased = parse_aliasing(first.attribute(_ALIASING))
    if any(result[-1:] != (number,) for result, (number, _) in aliased.items()):
        return "a result overwrites the operand of another"
    users = flow_of(computation).users_of(last.name)
    if computation.root is last or any(each.opcode != "get-tuple-element" for each in users):
        return ""
    taken = {each.number for each in users}
    return "one of its results is never read" if any(taken.isdisjoint(part) for part in parts) else ""


def _picked(shape: Shape, part: list[int]) -> Shape:
    """A collective of one operand has no tuple as its result."""
    return tuple_of(*(shape.elements[number] for number in part)) if part[1:] else shape.elements[part[0]]


class _Splitter:
    def __init__(self, editor: Editor, whole: _Combined, channels: Iterator[int], is_bare: bool) -> None:
        self.editor, self.whole, self.channels, self.is_bare = editor, whole, channels, is_bare
        self.draft = editor[whole.computation.name]

    def split(self) -> None:
        draft, (_, first, last, _, parts) = self.draft, self.whole
        between = list(draft)[draft.place(first.name) + 1 : draft.place(last.name)]
        # XLA runs a pair with an empty window on the main stream, where it must not meet another collective.
        is_open = not opcodes.is_marked_sync(first) and not all(map(opcodes.launches_nothing, between))
        is_open = is_open or any(first.name in each.control_predecessors for each in between)
        whole, starts, results = self.alone(), [], []
        for part in parts:
            start = self.start(part).edited(whole=whole)
            starts.append(draft.insert(start, draft.place(first.name if is_open else last.name)))
            if last is first:
                results.append(start.name)
                continue
            done = self.clone(draft[last.name], part, _picked(last.shape, part), (start.name,))
            results.append(
                draft.insert(done.edited(called=start.called if last.called else ()), draft.place(last.name))
            )
        self.hand_over(results)
        draft.remove(last.name, results)
        if last is not first:
            draft.remove(first.name, starts)

    def alone(self) -> Computation:
        """The whole by itself, under all of its names, from which the parts' times are derived."""
        computation, first, last, work, _ = self.whole
        operands = computation.operands_of(first)
        given = [Instruction(f"p{n}", "parameter", each.shape, literal=str(n)) for n, each in enumerate(operands)]
        root = work.edited(
            name=first.name,
            opcode=work.opcode.removesuffix("-start"),
            shape=last.shape,
            operands=tuple(each.name for each in given),
            aliases=tuple(name for each in (first, work, last) for name in (each.name, *each.aliases)),
        )
        return Computation(first.name, (*given, root), root.name)

    def clone(self, original: Instruction, part: list[int], shape: Shape, operands: Sequence[str]) -> Instruction:
        attributes = {key: value for key, value in original.attributes.items() if key != "metadata"}
        if "channel_id" in attributes and part != self.whole.parts[0]:
            attributes["channel_id"] = str(next(self.channels))
        if _ALIASING in attributes:
            aliased = parse_aliasing(attributes.pop(_ALIASING))
            places = [(result[:-1], part.index(number)) for result, (number, _) in aliased.items() if number in part]
            pairs = [f"{{{','.join(map(str, (*at, n) if part[1:] else at))}}}: ({n}, {{}})" for at, n in places]
            attributes |= {_ALIASING: f"{{{', '.join(pairs)}}}"} if pairs else {}
        return original.edited(
            name=self.editor.names.fresh(f"{original.name}.part{part[0]}"),
            shape=shape,
            operands=tuple(operands),
            attributes=attributes | source_metadata(original),
            aliases=(),
        )

    def start(self, part: list[int]) -> Instruction:
        first, work = self.draft[self.whole.first.name], self.whole.work
        operands = [first.operands[number] for number in part]
        shapes = [self.draft[name].shape for name in operands]
        shape = result = _picked(self.whole.last.shape, part)
        if opcodes.result_index(first):
            given = shapes[0] if self.is_bare and not part[1:] else tuple_of(*shapes)
            shape = tuple_of(given, result, *first.shape.elements[2:])
        start = self.clone(first, part, shape, operands)
        if first.opcode != "async-start":
            return start
        wrapper = self.editor.new_computation(f"{first.called[0]}.part{part[0]}")
        wrapper.insert(self.clone(work, part, result, wrapper.add_parameters(shapes)))
        return start.edited(called=(wrapper.name,))

    def hand_over(self, results: list[str]) -> None:
        """Readers of one result take it from its part. Any other takes a new tuple of all."""
        draft, last = self.draft, self.whole.last
        sources = {n: (name, part) for name, part in zip(results, self.whole.parts, strict=True) for n in part}
        for user in draft.users(last.name):
            if user.opcode == "get-tuple-element":
                _take_from(draft, draft[user.name], *sources[user.number])
        if not draft.users(last.name) and draft.root_name != last.name:
            return
        elements = []
        for number, (name, part) in sorted(sources.items()):
            if part[1:]:
                shape, index = last.shape.elements[number], str(part.index(number))
                name = draft.add(
                    "element", "get-tuple-element", shape, [name], place=draft.place(last.name), index=index
                )
            elements.append(name)
        draft.redirect(last.name, draft.add("parts", "tuple", last.shape, elements, place=draft.place(last.name)))


def _take_from(draft: ComputationEditor, element: Instruction, result: str, part: list[int]) -> None:
    if part[1:]:
        index = str(part.index(element.number))
        draft.update(element.edited(operands=(result,), attributes=element.attributes | {"index": index}))
    elif element.control_predecessors:  # a view stays, to carry them
        draft.update(element.edited(opcode="bitcast", operands=(result,), attributes=source_metadata(element)))
    else:
        draft.redirect(element.name, result)
        draft.remove(element.name, [result])
