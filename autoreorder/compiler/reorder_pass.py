"""The whole of autoreorder as one pass, from a scheduled `HloModuleProto` to the same with a better schedule."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autoreorder import files
from autoreorder.compiler.solver import Solver
from autoreorder.errors import InputError
from autoreorder.hlo.proto_reader import decode_module
from autoreorder.job.compile_facts import facts_from_environment
from autoreorder.job.dispatch import Dispatcher
from autoreorder.job.outline import outline_of
from autoreorder.options import Use, takes_options

_logger = logging.getLogger(__name__)


class ReorderPass:
    """Call it with a serialized `HloModuleProto` that XLA has scheduled. It returns the same module with a better
    schedule, or None to keep XLA's. The same module and options give the same bytes on every host.

    The options are those of `autoreorder.optimize`, but for `time_limit` and `ignore_groups`, and:

    - `lift_barriers` removes `opt-barrier`s, so that work may cross them.
    - `plan` is a file from `autoreorder optimize --plan`, or a folder of them. It is replayed instead of a search,
      so `cluster`, `profile`, `minimize` and `effort` have no say in the order. Other modules are searched.
    - `only` is a regular expression. Modules whose names do not contain a match keep their order.
    - `strict` makes an error of a refused plan, an unmet memory limit and a profile with holes.
    - `record` is a file that gets a line of JSON for each module. The attribute `records` has the same.
    - `dump_to` is a folder in which each module that has something to reorder is saved, before and after.
    - `cache` keeps results on disk, so that a module is searched once.

    Bad options raise `InputError` here. A module that cannot be reordered keeps its order, with a warning to the
    logger `autoreorder`, as it would on every host. Any other error is raised, for no host may fall back alone.
    """

    @takes_options(Use.PASS)
    def __init__(
        self,
        *,
        plan: files.PathLike | None = None,
        only: str | None = None,
        strict: bool = False,
        record: files.PathLike | None = None,
        dump_to: files.PathLike | None = None,
        cache: bool = False,
        progress: Callable[[float], None] | None = None,
        **options: Any,
    ) -> None:
        self._solver = replace(Solver.of(options, plan, strict, cache), progress=progress)
        self._dispatcher = Dispatcher(self._solver.settings(only, record, dump_to), _logger.log, InputError)
        self.records = self._dispatcher.records

    def __call__(self, module_proto: bytes, *_further: object) -> bytes | None:
        data = bytes(module_proto)
        bare = decode_module(data, "the module given to ReorderPass").SerializeToString()  # without an HloProto around
        outline = outline_of(bare)
        return self._dispatcher.run(
            data, outline, lambda: self._solver.answer(data, outline.name, facts_from_environment())
        )
