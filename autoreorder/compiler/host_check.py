"""Checks that all processes of a job issue their collectives in one order, because two orders are a hang."""

from __future__ import annotations

import logging
import time
from collections import Counter
from typing import Any

from autoreorder.errors import AutoreorderError
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.structure import digest

_logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 300.0
_POLL_SECONDS = 0.2


class HostCheck:
    """Works through the key-value store of `jax.distributed`.

    A process that took the program from the compilation cache, or that has no part in it, never reports. So a wait
    that runs out is only a warning: whoever reports late still compares itself with all who came before.
    """

    def __init__(self, store: Any, process: int, process_count: int, patience: float = _PATIENCE_SECONDS) -> None:
        self._store, self._process, self._process_count, self._patience = store, process, process_count, patience
        self._compiled: Counter[str] = Counter()

    def confirm(self, before: Module, after: Module) -> None:
        """Raises an error if another process has given this program's collectives another order."""
        program = digest(before.name, [each.shape.text for each in before.entry.parameters])
        self._compiled[program] += 1
        folder = f"autoreorder/{program}/{self._compiled[program]}/"
        mine = collective_order(before, after)
        self._store.key_value_set(f"{folder}{self._process}", mine, allow_overwrite=True)
        deadline = time.monotonic() + self._patience
        while True:
            reported = {int(key.rpartition("/")[2]): order for key, order in self._store.key_value_dir_get(folder)}
            if others := sorted(process for process, order in reported.items() if order != mine):
                raise AutoreorderError(
                    f"{before.name}: processes {self._process} and {others[0]} would issue its collectives in "
                    "different orders, and the job would hang. Give every host the same settings and versions, and "
                    "use a plan or keep_collective_order=True if their autotuning differs"
                )
            if len(reported) >= self._process_count:
                return
            if time.monotonic() > deadline:
                _logger.warning(
                    "%s: the order of collectives was compared on only %d of %d processes; the others did not "
                    "compile it within %.0f s",
                    *(before.name, len(reported), self._process_count, self._patience),
                )
                return
            time.sleep(_POLL_SECONDS)


def collective_order(before: Module, after: Module) -> str:
    """A digest of each collective's kind, shape and groups, and of its rank in XLA's order, which tells twins apart."""
    orders = []
    for computation in opcodes.sequences(before):
        ranks = {each.name: rank for rank, each in enumerate(_on_network(before, computation.instructions))}
        issued = _on_network(after, after.computations[computation.name].instructions)
        orders.append([(ranks[each.name], *_signature(after, each)) for each in issued])
    return digest(*filter(None, orders))


def _on_network(module: Module, instructions: tuple[Instruction, ...]) -> list[Instruction]:
    """Loops and calls count too, for the collectives inside them."""
    return [each for each in instructions if opcodes.kind(module, each) in opcodes.COMMUNICATING | opcodes.CONTROL_FLOW]


def _signature(module: Module, instruction: Instruction) -> tuple[str, ...]:
    work = opcodes.wrapped(module, instruction)
    groups = work.attribute("replica_groups") or work.attribute("source_target_pairs")
    return opcodes.kind(module, instruction), opcodes.result_shape(instruction).text, groups
