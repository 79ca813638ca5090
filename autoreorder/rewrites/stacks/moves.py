"""Moves one proved stack to host memory: its fill, its holders, a store for each write and a load for each window.

If only a share of it is to go, that share of each slice does. The rest is a thinner stack on the device, which the
loops carry beside it. So every iteration has the same traffic, and no loop has to be cut in two.

No copy insertion follows, so the order written here must be safe as it stands. The search keeps what it implies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.shapes import Shape
from autoreorder.rewrites.candidates import PARTS
from autoreorder.rewrites.editing import ComputationEditor, Editor, source_metadata
from autoreorder.rewrites.offloading import in_host_memory
from autoreorder.rewrites.stacks.fills import ELEMENT, allocate, park, replace_fill
from autoreorder.rewrites.stacks.loads import Load, Prefetch, late_writers, plan_loads
from autoreorder.rewrites.stacks.slice_copies import SliceCopies, StackPart
from autoreorder.rewrites.stacks.slices import Rows, array, one_slice, slice_by_slice
from autoreorder.rewrites.stacks.uses import Access, Stack, Visit, copied_parameter, filler_of
from autoreorder.rewrites.stacks.windows import add_operand, take_window, window_shape

ALIGNMENT = 256  # elements; a piece begins at a multiple of this, as XLA's own buffers do of as many bytes


def move_to_host(editor: Editor, copies: SliceCopies, stack: Stack, parts: int, is_late: bool) -> None:
    _Mover(editor, copies, stack, parts, is_late).move()


class _Mover:
    def __init__(self, editor: Editor, copies: SliceCopies, stack: Stack, parts: int, is_late: bool) -> None:
        self.editor, self.copies, self.stack = editor, copies, stack
        first = stack.accesses[0].slicing
        self.whole = slice_by_slice(first.whole, first.axis)
        self.window, self.rest = one_slice(self.whole, 0), None
        count, length = self.whole.dimensions[0], self.window.element_count
        self.cut = -(-length * parts // (PARTS * ALIGNMENT)) * ALIGNMENT  # the elements of a slice that go to the host
        if self.cut < length:
            shapes = (count, self.cut), (count, length - self.cut), (1, length)
            self.whole, self.rest, self.window = (array(self.whole.element_type, each) for each in shapes)
        self.host = in_host_memory(self.whole)
        self.late = late_writers(editor.module, stack) if is_late else []
        self.stores: list[tuple[ComputationEditor, str]] = []  # their dones
        self.newest = ""  # the stack on the host, after the last store
        self.sources: dict[Access, list[StackPart]] = {}  # from which each reader's slice is loaded
        self.rests: dict[Visit, tuple[str, str]] = {}  # the stack on the device, before each loop and in it
        # The windows that a kernel takes in place of one operand, each with its own operand's number.
        self.operands: dict[tuple[str, int], dict[tuple[str, Shape], int]] = defaultdict(dict)

    def move(self) -> None:
        stack, home = self.stack, self.editor[self.stack.home.name]
        for computation, name, index in stack.holders:
            sequence = self.editor[computation]
            sequence.reshape(name, index, self.host)
            if sequence[name].opcode == "copy":
                sequence.update(sequence[name].edited(opcode="bitcast", attributes={}))
        rest = allocate(home, "stack", self.rest, stack.fill.name) if self.rest else ""
        if stack.is_parked:
            self.newest = park(self.editor, stack, self.whole)
        else:
            self.newest = allocate(home, "stack", self.host, stack.fill.name)
            if stack.accesses[0].number is not None:
                replace_fill(self.editor, stack, self.newest)
        self.follow(stack.events, rest)
        previous: dict[Visit | None, str] = {}  # a load starts once the window before it is in use, so few are held
        for load in plan_loads(self.editor.module, stack.events):
            first = load.readers[0]
            after = [previous[load.visit]] if load.visit and load.visit in previous else []
            sequence, user = self.editor[first.computation.name], first.user.name
            if load.prefetch:
                window = self.prefetch(load)
            else:
                window = self.load(sequence, self.sources[first], first, load.rows, user, after)[-1]
            for reader in load.readers:
                self.read(reader, window)
            previous[load.visit] = user
        for sequence, done in reversed(self.stores):
            sequence.sink(done)
        for visit in self.rests:
            self.editor[visit.home.name].drop_unused(lambda each: each.name.startswith("stack.rest"))

    def parts(self, on_host: str, rest: str) -> list[StackPart]:
        """The copy on the device comes first: it is short, and need not wait for the link."""
        return [StackPart(rest, self.cut), StackPart(on_host, 0)] if rest else [StackPart(on_host)]

    def follow(self, events: list[Access | Visit], rest: str) -> str:
        """Writes the stores. `rest` is the stack on the device before these events, and the result is after them."""
        for event in events:
            if isinstance(event, Visit):
                rest = self.visit(event, rest) if event.accesses else rest
                continue
            on_host = self.newest if event.number is None or event.missed_writes else self.operand(event)
            self.sources[event] = self.parts(on_host, rest)
            if event.is_write and event not in self.late:
                rest = self.write(event)
        return rest

    def visit(self, visit: Visit, rest: str) -> str:
        home, body = self.editor[visit.home.name], self.editor[visit.loop.called[1]]
        inner, slot = self.carry(visit, rest, "stack.rest") if rest else ("", 0)
        self.rests[visit] = rest, inner
        late = next((each for each in visit.own if each in self.late), None)
        window, window_slot, inner = self.store_early(visit, late, inner) if late else ("", 0, inner)
        inner = self.follow(visit.events, inner)
        if rest:
            body.set_operand(body.root_name, slot, inner)
            rest = _element(home, visit.loop.name, slot, "stack.rest")
        if not late:
            return rest
        results = self.on_window(late, window)
        for name in results:
            body.redirect(name, self.sources[late][-1].stack)
        body.set_operand(body.root_name, window_slot, results[0])
        last = _element(home, visit.loop.name, window_slot, "window")
        return self.store_from_state(
            home, visit.loop.name, visit, rest, last, late, late.rows.only(late.rows.trips - 1)
        )

    def carry(self, visit: Visit, first: str, stem: str) -> tuple[str, int]:
        """Adds to the loop's state. Returns what holds that in the body, which hands it on as it is, and its number."""
        home, body = self.editor[visit.home.name], self.editor[visit.loop.called[1]]
        slot, state = len(home[visit.loop.name].shape.elements), body.parameter().name
        held = body.add(stem, ELEMENT, home[first].shape, [state], place=body.place(state) + 1, index=str(slot))
        return held, self.editor.add_state(home.name, visit.loop.name, first, held)

    def store_early(self, visit: Visit, writer: Access, rest: str) -> tuple[str, int, str]:
        """Stores the last iteration's slice, from a window that the loop carries. Returns that, its number and `rest`.

        The first iteration has no slice to store. So it stores what the slice before its own holds already.
        """
        home, body = self.editor[visit.home.name], self.editor[visit.loop.called[1]]
        initial, shape, rows = visit.loop.operands[0], window_shape(writer), writer.rows.shifted(-1)
        if writer.follows_write:
            parts = self.parts(home[initial].operands[visit.element[0]], self.rests[visit][0])
            first = _viewed(home, self.load(home, parts, writer, rows.only(0), initial)[-1], shape, initial)
        else:
            first = allocate(home, "window", shape, initial)
        window, slot = self.carry(visit, first, "window")
        count = len(self.stores)
        rest = self.store_from_state(body, body.parameter().name, visit, rest, window, writer, rows)
        body.order_after(writer.user.name, [done for _, done in self.stores[count:]])
        return window, slot, rest

    def store_from_state(
        self, sequence: ComputationEditor, state: str, visit: Visit, rest: str, window: str, writer: Access, rows: Rows
    ) -> str:
        """Before anything else takes the stack from `state`, which is the loop or the parameter of its body."""
        takers = [each.name for each in sequence.users(state) if (each.number,) == visit.element]
        on_host = _element(sequence, state, visit.element[0], "stack")
        pairs = self.store(sequence, self.parts(on_host, rest), window, writer, rows)
        for taker in takers:
            sequence.redirect(taker, self.newest)
            sequence.remove(taker, [self.newest])
        self.stores += [(sequence, done) for _, done in pairs]
        return pairs[0][1] if rest else ""

    def operand(self, access: Access) -> str:
        assert access.number is not None
        return self.editor[access.computation.name][access.user.name].operands[access.number]

    def write(self, writer: Access) -> str:
        """The done of its store stands for the stack from here on. Returns the same of the stack on the device."""
        sequence, user, parts = self.editor[writer.computation.name], writer.user.name, self.sources[writer]
        source = copied_parameter(writer.fused, writer.slicing) if opcodes.is_start(writer.user) else None
        if source and not writer.result:
            pairs = self.store(sequence, parts, sequence[user].operands[source.number], writer, writer.rows)
            sequence.redirect(writer.last.name, self.newest)
            # The store keeps the place of the copy that it replaces, since its source may be overwritten after it.
            # It does not wait for that copy's control predecessors: they can hold it back until nothing hides it.
            for old, heirs in zip((user, writer.last.name), zip(*pairs, strict=True), strict=True):
                for new in heirs:
                    sequence.move(new, sequence.place(old))
                sequence.remove(old, heirs)
        else:
            results = self.on_window(writer, self.blank_window(writer))
            pairs = self.store(sequence, parts, results[0], writer, writer.rows)
            for name in results:
                sequence.redirect(name, self.newest, spared=[start for start, _ in pairs])
            self.stores += [(sequence, done) for _, done in pairs]
        return pairs[0][1] if self.rest else ""

    def blank_window(self, writer: Access) -> str:
        """For a writer to update. Empty if it makes its own, or is given one that is loaded."""
        if writer.number is None or writer.needs_load:
            return ""
        sequence, shape = self.editor[writer.computation.name], window_shape(writer)
        filler = filler_of(self.editor.module, self.stack.home, self.stack.fill)
        if not (writer.finds_fill and filler):
            return allocate(sequence, "window", shape, writer.user.name)
        fused = self.editor.new_computation("fused_fill")
        fused.add("fill", "broadcast", shape, [fused.insert(self.editor.clone(filler, (), ""))], dimensions="{}")
        return sequence.add(
            "window", "fusion", shape, place=sequence.place(writer.user.name), callee=fused, kind="kLoop"
        )

    def on_window(self, writer: Access, window: str) -> list[str]:
        """Lets a writer write into a window. Returns the instructions that hold that afterwards."""
        sequence = self.editor[writer.computation.name]
        take_window(self.editor, writer, self.copies.is_nested)
        if window and writer.number is not None:
            sequence.set_operand(writer.user.name, writer.number, window)
        results = [writer.last.name]
        if writer.result:
            results = [each.name for each in sequence.users(writer.last.name) if each.number == writer.result[0]]
        for name in results:
            sequence.reshape(name, (), window_shape(writer))
        return results

    def store(
        self, sequence: ComputationEditor, parts: list[StackPart], source: str, writer: Access, rows: Rows
    ) -> list[tuple[str, str]]:
        """A start and a done for each part."""
        fill, metadata = self.stack.fill.name, source_metadata(writer.user)
        pairs = [self.copies.add(sequence, fill, each, source, rows, True, metadata) for each in parts]
        self.newest = pairs[-1][1]
        return pairs

    def load(
        self,
        sequence: ComputationEditor,
        parts: list[StackPart],
        access: Access,
        rows: Rows,
        reader: str,
        after: Sequence[str] = (),
        window: str | None = None,
    ) -> list[str]:
        """Its instructions, which start as early as they may, but behind `after`. The last stands before `reader`."""
        origins = [_hoist(sequence, each.stack, reader) for each in parts]
        added = [allocate(sequence, "window", self.window, reader)] if self.rest and not window else []
        window = added[0] if added else window if self.rest else None
        for part in parts:
            added += self.copies.add(
                sequence, self.stack.fill.name, part, window, rows, False, source_metadata(access.user)
            )
            window = added[-1]
        given = {name for each in added for name in sequence[each].operands}.difference(added)
        for name in added:
            sequence.move(name, sequence.place(reader))
        place = max(map(sequence.place, (*given, *after))) + 1
        if (sequence, origins[-1]) in self.stores:  # it waits for a store, which needs time too
            place = max(place, (sequence.place(origins[-1]) + sequence.place(added[0]) + 2) // 2)
        for offset, name in enumerate(added[:-1]):
            sequence.move(name, min(place + offset, sequence.place(name)))
        return added

    def prefetch(self, load: Load) -> str:
        """The loop's state gets the window as a last element. The last iteration loads a slice that nothing reads."""
        visit, access = load.visit, load.readers[0]
        assert visit
        home, body = self.editor[visit.home.name], self.editor[visit.loop.called[1]]
        initial, (element,), (outer_rest, rest) = visit.loop.operands[0], visit.element, self.rests[visit]
        parts = self.parts(home[initial].operands[element], outer_rest)
        window, slot = self.carry(visit, self.load(home, parts, access, load.rows.only(0), initial)[-1], "window")
        parts = self.parts(_element(body, body.parameter().name, element, "stack"), rest)
        readers, root = [each.last.name for each in load.readers], body.root_name
        if load.prefetch is Prefetch.IN_PLACE:
            overwriter, *_, following = self.load(body, parts, access, load.rows.shifted(1), root, readers, window)
        else:
            staged = self.load(body, parts, access, load.rows.shifted(1), root)[-1]
            overwriter = following = body.add("window", "copy", self.window, [staged], place=body.place(root))
        body.order_after(overwriter, readers)
        body.set_operand(root, slot, following)
        return window

    def read(self, reader: Access, window: str) -> None:
        sequence, user = self.editor[reader.computation.name], reader.user.name
        assert reader.number is not None
        shape, taken = window_shape(reader), self.operands[user, reader.number]
        if (window, shape) not in taken:
            view = _viewed(sequence, window, shape, user)
            number = add_operand(self.editor, reader, view) if taken else reader.number
            sequence.set_operand(user, number, view)
            taken[window, shape] = number
        if not reader.is_write:
            take_window(self.editor, replace(reader, number=taken[window, shape]), self.copies.is_nested)


def _element(sequence: ComputationEditor, state: str, number: int, stem: str) -> str:
    shape = sequence[state].shape.elements[number]
    return sequence.add(stem, ELEMENT, shape, [state], place=sequence.place(state) + 1, index=str(number))


def _viewed(sequence: ComputationEditor, window: str, shape: Shape, user: str) -> str:
    is_same = sequence[window].shape == shape
    return window if is_same else sequence.add("window", "bitcast", shape, [window], place=sequence.place(user))


def _hoist(sequence: ComputationEditor, name: str, reader: str) -> str:
    """Moves a view up to what it shows, and returns that. A store that stands behind `reader` is moved up too."""
    each = sequence[name]
    is_view = each.opcode in ("bitcast", ELEMENT)
    if not is_view and sequence.place(name) < sequence.place(reader):
        return name
    origins = [_hoist(sequence, operand, reader) for operand in each.operands]
    sequence.move(name, max(map(sequence.place, (*each.operands, *each.control_predecessors))) + 1)
    return origins[0] if is_view else name
