"""Problems that are too large for brute force, and whose optimum can be worked out on paper."""

from autoreorder.model.problem import DONE, KERNEL, NETWORK, START, Buffer, Node, Problem


def layers(count, gather=80, kernel=100, weight=10, **more):
    """Each layer gathers its weight, waits for it, and runs a kernel on it and on the last layer's result.

    As numbered, nothing overlaps and one weight is alive. With room for two, only the first gather is exposed.
    """
    nodes, buffers = [], []
    for at in range(0, 3 * count, 3):
        nodes += [
            Node(START, gather, (), NETWORK, at + 1, communicates=True, is_work=False),
            Node(DONE, 0, (at,), partner=at, is_work=False),
            Node(KERNEL, kernel, (at - 1, at + 1) if at else (1,)),
        ]
        buffers.append(Buffer(weight, at, (at + 2,)))
    return Problem(tuple(nodes), tuple(buffers), **more)
