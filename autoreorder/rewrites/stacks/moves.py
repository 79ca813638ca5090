"""Moves one proved stack to host memory: its fill, its holders, a store for each write and a load for each window.

No copy insertion follows, so the order written here must be safe as it stands. The search keeps what it implies.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.shapes import Shape, tuple_of
from autoreorder.rewrites.dead_code import keep_results
from autoreorder.rewrites.editing import ComputationEditor, Editor, source_metadata
from autoreorder.rewrites.offloading import host_copy, in_host_memory
from autoreorder.rewrites.stacks.loads import Load, Prefetch, plan_loads
from autoreorder.rewrites.stacks.slices import Rows, SliceCopies, one_slice, slice_by_slice
from autoreorder.rewrites.stacks.uses import Access, Stack, copied_parameter, is_fill
from autoreorder.rewrites.stacks.windows import add_operand, take_window, window_shape

_ALLOCATE = {"custom_call_target": '"AllocateBuffer"'}
_ELEMENT = "get-tuple-element"


def move_to_host(editor: Editor, copies: SliceCopies, stack: Stack) -> None:
    _Mover(editor, copies, stack).move()


class _Mover:
    def __init__(self, editor: Editor, copies: SliceCopies, stack: Stack) -> None:
        self.editor, self.copies, self.stack = editor, copies, stack
        self.home = editor[stack.home.name]
        first = stack.accesses[0].slicing
        self.whole = slice_by_slice(first.whole, first.axis)
        self.host = in_host_memory(self.whole)
        self.window = one_slice(self.host, 0)
        self.stores: list[tuple[ComputationEditor, str]] = []  # their dones
        self.sources: dict[Access, str] = {}  # the instruction from which each reader's slice is loaded
        # The windows that a kernel takes in place of one operand, each with its own operand's number.
        self.operands: dict[tuple[str, int], dict[tuple[str, Shape], int]] = defaultdict(dict)

    def move(self) -> None:
        for computation, name, index in self.stack.holders:
            draft = self.editor[computation]
            draft.reshape(name, index, self.host)
            if draft[name].opcode == "copy":
                draft.update(draft[name].edited(opcode="bitcast", attributes={}))
        newest = empty = self.park() if self.stack.is_parked else self.allocate()
        for access in self.stack.accesses:
            if access.result is not None:
                newest = self.store(access, empty)
            else:
                self.sources[access] = newest if access.missed_writes else self.operand(access)
        previous = None
        for load in plan_loads(self.editor.module, self.stack):
            window = self.carried(load) if load.prefetch else self.load(load, previous)
            for reader in load.readers:
                self.read(reader, window)
            previous = load
        for draft, done in reversed(self.stores):
            _sink(draft, done)

    def allocate(self) -> str:
        place = self.home.place(self.stack.fill.name)
        empty = self.home.add("stack", "custom-call", self.host, place=place, attributes=_ALLOCATE)
        if self.stack.accesses[0].number is not None:
            self.drop_fill(empty)
        return empty

    def park(self) -> str:
        """Stores all of it, and loads it again if anything takes it from the loop.

        The store waits for earlier loops: their own slices would queue behind it, which the simulator does not see.
        """
        home, fill, names, (visit,) = self.home, self.stack.fill, self.editor.names, self.stack.visits
        initial, (element,) = visit.loop.operands[0], visit.element
        given = home[initial].operands[element]
        earlier = [each.name for each in list(home)[: home.place(initial)] if each.opcode == "while"]
        view = home.add("stack", "bitcast", self.whole, [given], place=max(map(home.place, (given, *earlier))) + 1)
        start, done = host_copy(fill, view, self.whole, names, to_host=True)
        home.order_after(home.insert(start, home.place(view) + 1), earlier)
        home.set_operand(initial, element, home.insert(done, home.place(initial)))
        for taker in self.stack.takers:
            home.reshape(taker.name, (), self.host)
            load, place = host_copy(fill, taker.name, self.whole, names, to_host=False), home.place(taker.name) + 1
            home.redirect(taker.name, home.add("stack", "bitcast", taker.shape, [load[-1].name], place=place))
            for each in reversed(load):
                home.insert(each, place)
        return done.name

    def operand(self, access: Access) -> str:
        assert access.number is not None
        return self.editor[access.computation.name][access.user.name].operands[access.number]

    def drop_fill(self, empty: str) -> None:
        home, fill = self.home, self.stack.fill.name
        makers = [fill, *home[fill].operands] if home[fill].opcode == _ELEMENT else [fill]
        home.order_after(empty, (name for each in makers for name in home[each].control_predecessors))
        home.redirect(fill, empty, spared=self.stack.copies)
        self.drop_if_unused(fill, empty)

    def drop_if_unused(self, name: str, heir: str) -> None:
        home = self.home
        fill = home[name]
        given = self.stack.home.by_name.get(name)
        if (
            home.users(name)
            or name == home.root_name
            or not (given and is_fill(self.editor.module, self.stack.home, given))
        ):
            return
        home.remove(name, [heir] if home.place(heir) <= home.place(name) else [])
        if fill.opcode == "copy":
            self.drop_if_unused(fill.operands[0], heir)
        elif fill.opcode == _ELEMENT:
            self.drop_unused_results(fill.operands[0])

    def drop_unused_results(self, maker: str) -> None:
        """Of a fusion that fills several arrays."""
        home = self.home
        others = home.users(maker)
        if home.root_name == maker or any(each.opcode != _ELEMENT for each in others):
            return
        if others:
            keep_results(self.editor, home, maker, others)
        else:
            home.remove(maker)

    def store(self, writer: Access, empty: str) -> str:
        """Returns the done, which stands for the stack from here on."""
        draft, user = self.editor[writer.computation.name], writer.user.name
        stack = empty if writer.number is None else self.operand(writer)
        if (
            opcodes.is_start(writer.user)
            and (source := copied_parameter(writer.fused, writer.slicing))
            and not writer.result
        ):
            return self.replace_copy(draft, writer, [stack, draft[user].operands[source.number]])
        take_window(self.editor, writer, self.copies.is_nested)
        if writer.number is not None:
            window = draft.add(
                "window", "custom-call", window_shape(writer), place=draft.place(user), attributes=_ALLOCATE
            )
            draft.set_operand(user, writer.number, window)
        results = [writer.last.name]
        if writer.result:
            results = [each.name for each in draft.users(writer.last.name) if each.number == writer.result[0]]
        for name in results:
            draft.reshape(name, (), window_shape(writer))
        start, done = self.copies.add(
            draft, self.stack.fill.name, [stack, results[0]], writer.rows, source_metadata(writer.user)
        )
        for name in results:
            draft.redirect(name, done, spared=[start])
        self.stores.append((draft, done))
        return done

    def replace_copy(self, draft: ComputationEditor, writer: Access, arrays: list[str]) -> str:
        """The store keeps the place of the copy that it replaces, since its source may be overwritten after it."""
        pair = self.copies.add(draft, self.stack.fill.name, arrays, writer.rows, source_metadata(writer.user))
        draft.redirect(writer.last.name, pair[1])
        for old, new in zip((writer.user.name, writer.last.name), pair, strict=True):
            draft.move(new, draft.place(old))
            draft.order_after(new, draft[old].control_predecessors)
            draft.remove(old, [new])
        return pair[1]

    def load(self, load: Load, previous: Load | None) -> str:
        """In a loop it starts once the window before it is in use, so that few are held at a time."""
        first = load.readers[0]
        after = [previous.readers[0].user.name] if previous and load.visit and previous.visit is load.visit else []
        draft = self.editor[first.computation.name]
        return self.fetch(draft, self.sources[first], load, load.rows, first.user.name, after)[1]

    def fetch(
        self, draft: ComputationEditor, stack: str, load: Load, rows: Rows, reader: str, after: list[str]
    ) -> tuple[str, str]:
        """A load that starts as early as it may, but behind `after`, and is done just before `reader`."""
        origin = _hoist(draft, stack)
        start, done = self.copies.add(draft, self.stack.fill.name, [stack], rows, source_metadata(load.readers[0].user))
        draft.move(done, draft.place(reader))
        places = [draft.place(start), *(draft.place(name) + 1 for name in after)]
        if (draft, origin) in self.stores:  # it waits for a store, which needs time too
            places.append((draft.place(start) + draft.place(done)) // 2)
        draft.move(start, min(max(places), draft.place(done)))
        return start, done

    def carried(self, load: Load) -> str:
        """The loop's state gets the window as a last element. The last iteration loads a slice that nothing reads."""
        assert load.visit
        loop, (element,) = self.home[load.visit.loop.name], load.visit.element
        condition, body = (self.editor[name] for name in loop.called)
        initial, state = self.home[loop.operands[0]], body.parameter().name
        _, first = self.fetch(self.home, initial.operands[element], load, load.rows.only(0), initial.name, [])
        place, slot = body.place(state) + 1, str(len(initial.operands))
        stack = body.add("stack", _ELEMENT, self.host, [state], place=place, index=str(element))
        window = body.add("window", _ELEMENT, self.window, [state], place=place, index=slot)
        readers = [each.last.name for each in load.readers]
        ahead = load.rows.shifted(1)
        is_in_place = load.prefetch is Prefetch.IN_PLACE
        overwriter, following = self.fetch(body, stack, load, ahead, body.root_name, readers if is_in_place else [])
        if not is_in_place:
            overwriter = following = body.add(
                "window", "copy", self.window, [following], place=body.place(body.root_name)
            )
        body.order_after(overwriter, readers)
        self.home.update(initial.edited(operands=(*self.home[initial.name].operands, first)))
        body.update(body[body.root_name].edited(operands=(*body[body.root_name].operands, following)))
        holders = (self.home, initial.name), (self.home, loop.name), (body, state), (body, body.root_name)
        for draft, name in (*holders, (condition, condition.parameter().name)):
            draft.reshape(name, (), tuple_of(*draft[name].shape.elements, self.window))
        return window

    def read(self, reader: Access, window: str) -> None:
        draft, user = self.editor[reader.computation.name], reader.user.name
        assert reader.number is not None
        shape, taken = window_shape(reader), self.operands[user, reader.number]
        if (window, shape) not in taken:
            view = window
            if shape != self.window:
                view = draft.add("window", "bitcast", shape, [window], place=draft.place(user))
            number = add_operand(self.editor, reader, view) if taken else reader.number
            draft.set_operand(user, number, view)
            taken[window, shape] = number
        take_window(self.editor, replace(reader, number=taken[window, shape]), self.copies.is_nested)


def _hoist(draft: ComputationEditor, name: str) -> str:
    """Moves a view up to what it shows, and returns that."""
    view = draft[name]
    if view.opcode not in ("bitcast", _ELEMENT):
        return name
    origin = _hoist(draft, view.operands[0])
    draft.move(name, max(map(draft.place, (*view.operands, *view.control_predecessors))) + 1)
    return origin


def _sink(draft: ComputationEditor, done: str) -> None:
    """Moves a done, with its views, down to the first other instruction that needs it."""
    moving = [done]
    for each in list(draft)[draft.place(done) + 1 :]:
        if set(moving).isdisjoint((*each.operands, *each.control_predecessors)):
            continue
        if each.opcode == "bitcast":
            moving.append(each.name)
            continue
        for name in moving:
            draft.move(name, draft.place(each.name))
        return
