"""Random problems, and their optimum by brute force. It shares no code with the simulator or the rules."""

import itertools
import random
from dataclasses import replace

from autoreorder.model.calls import Call
from autoreorder.model.problem import DONE, EARLY, KERNEL, LATE, NONE, START, UNLIMITED, VIEW, Buffer, Node, Problem


def random_problem(seed, size=8, annotated=False, views=False):
    rng = random.Random(seed)
    nodes, values, waiting = [], [], []
    while len(nodes) < size or waiting:
        at = len(nodes)
        before = tuple(sorted(rng.sample(values[-6:], min(len(values[-6:]), rng.choice((0, 1, 1, 2))))))
        if waiting and (rng.random() < 0.5 or len(nodes) + len(waiting) >= size):
            start = waiting.pop(rng.randrange(len(waiting)))
            control = before[:1] if annotated and rng.random() < 0.1 else ()
            nodes[start] = nodes[start]._replace(partner=at)
            nodes.append(Node(DONE, 0, tuple(sorted({start, *control})), partner=start, is_work=nodes[start].is_work))
        elif rng.random() < 0.4 and len(nodes) + len(waiting) + 2 <= size:
            stream, blocks = rng.choice((0, 0, 0, 1)), rng.random() < 0.15
            start = Node(START, rng.randint(1, 9), before, stream, blocks=blocks, communicates=not stream)
            is_send = not stream and not blocks and rng.random() < 0.15
            nodes.append(start._replace(is_work=bool(stream), was_sync=blocks, stays_async=is_send))
            if rng.random() < (0.3 if blocks else 0.8 if is_send else 1):  # a send's done may be in another sequence
                waiting.append(at)
                continue
        elif views and rng.random() < 0.4:
            nodes.append(Node(VIEW, 0, before, is_work=False))
        else:
            hint = rng.choice((0, 0, 0, 0, EARLY, LATE)) if annotated else 0
            nodes.append(Node(KERNEL, rng.randint(0, 9), before, hint=hint))
        values.append(at)
    if annotated and rng.random() < 0.7:  # neighbours in a topological order have no gap between them
        first = rng.randrange(len(nodes) - 1)
        for i in range(first, min(first + rng.randint(2, 4), len(nodes))):
            nodes[i] = nodes[i]._replace(group=0, hint=0)
    cap = rng.choice((1, 2, UNLIMITED)) if annotated else UNLIMITED
    return Problem(tuple(nodes), _random_buffers(rng, nodes), cap)


def _random_buffers(rng, nodes):
    def last(i):
        return nodes[i].partner if nodes[i].role == START and nodes[i].partner != NONE else i

    def users(i):
        """Whoever reads a view reads what it is a view of."""
        readers = [u for u, node in enumerate(nodes) if last(i) in node.predecessors]
        return set().union(*(users(u) if nodes[u].role == VIEW else {last(u)} for u in readers))

    makers = [i for i, node in enumerate(nodes) if node.role in (KERNEL, START)]
    return tuple(Buffer(rng.randint(1, 9), i, tuple(users(i) or {last(i)})) for i in makers)


def random_step(seed, size=6):
    """Two callees, and an entry in which one kernel has become a loop over both or a choice between them."""
    rng = random.Random(seed)
    trips, is_choice = rng.choice(((1, True), (1, False), (3, False)))
    callees = [replace(random_problem(seed + 1000 * i, size - 1), runs=trips) for i in (1, 2)]
    entries = (random_problem(each, size) for each in itertools.count(seed))
    entry = next(each for each in entries if any(node.role == KERNEL for node in each.nodes))
    caller = rng.choice([i for i, node in enumerate(entry.nodes) if node.role == KERNEL])
    call = Call(caller, len(entry.buffers), (0, 1), (1, 1) if is_choice else (trips, trips), is_choice=is_choice)
    return *callees, replace(entry, buffers=(*entry.buffers, Buffer(0, caller, (caller,))), calls=(call,))


def topological_orders(problem, prefix=()):
    if len(prefix) == len(problem):
        yield prefix
    for i, node in enumerate(problem.nodes):
        if i not in prefix and all(p in prefix for p in node.predecessors):
            yield from topological_orders(problem, (*prefix, i))


def price(problem, order):
    """(time, peak)."""
    clock, free, finish = 0, {}, {}
    for i in order:
        node = problem.nodes[i]
        if node.role == START:
            finish[i] = free[node.stream] = max(clock, free.get(node.stream, 0)) + node.duration
            clock = finish[i] if node.blocks else clock
        else:
            clock = max(clock, finish[node.partner]) if node.role == DONE else clock + node.duration
    at = {i: place for place, i in enumerate(order)}
    lives = [(at[maker], max(at[user] for user in users), size) for size, maker, users in problem.buffers]
    peak = max(sum(size for first, last, size in lives if first <= place <= last) for place in range(len(order)))
    return max([clock, *free.values()]), peak


def obeys_rules(problem, order):
    nodes, at = problem.nodes, {i: place for place, i in enumerate(order)}
    members = [at[i] for i, node in enumerate(nodes) if node.group != NONE]
    if members and max(members) - min(members) != len(members) - 1:
        return False
    windows = {
        i: (at[i], at.get(node.partner, at[i] if node.blocks else len(order)))
        for i, node in enumerate(nodes)
        if node.communicates
    }
    for i, (first, last) in windows.items():
        others = [window for other, window in windows.items() if other != i]
        is_sync = nodes[i].blocks or not (nodes[i].stays_async or any(nodes[n].is_work for n in order[first:last]))
        if is_sync and any(a < last and first < b for a, b in others):
            return False
        queued = sum(a < first < b for other, (a, b) in windows.items() if not nodes[other].stays_async)
        if queued >= problem.max_in_flight and not nodes[i].stays_async:
            return False
    for i, node in enumerate(nodes):
        if node.hint == EARLY:
            between = order[max((at[p] for p in node.predecessors), default=-1) + 1 : at[i]]
        elif node.hint == LATE:
            between = order[at[i] + 1 : min((at[s] for s in problem.successors[i]), default=len(order))]
        else:
            continue
        if any(nodes[other].hint != node.hint or (other < i) != (at[other] < at[i]) for other in between):
            return False
    return True


def legal_prices(problem):
    return {order: price(problem, order) for order in topological_orders(problem) if obeys_rules(problem, order)}


def step_prices(step):
    """Every (time, peak) that a `random_step` can have."""
    *callees, entry = step
    [call], found = entry.calls, set()
    for inner in itertools.product(*(set(legal_prices(callee).values()) for callee in callees)):
        times, peaks = zip(*inner, strict=True)
        nodes = list(entry.nodes)
        nodes[call.node] = nodes[call.node]._replace(duration=max(times) if call.is_choice else call.trips * sum(times))
        buffers = (*list(entry.buffers)[:-1], entry.buffers[-1]._replace(size=max(peaks)))
        found |= set(legal_prices(replace(entry, nodes=tuple(nodes), buffers=buffers)).values())
    return found
