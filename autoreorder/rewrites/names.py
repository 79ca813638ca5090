"""Fresh names for what a rewrite adds."""

from __future__ import annotations

from autoreorder.hlo.module import Module


class Names:
    """XLA wants the names of a module's instructions and computations to be unique."""

    def __init__(self, module: Module) -> None:
        self._taken = set(module.computations)
        self._taken.update(each.name for c in module.computations.values() for each in c.instructions)
        self._next: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 0) + 1
            name = f"{wanted}.{self._next[wanted]}"
        self._taken.add(name)
        return name
