"""The whole of autoreorder as one pass, from a scheduled `HloModuleProto` to the same with a better schedule."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from autoreorder import api, files
from autoreorder.compiler.plans import read_plans
from autoreorder.compiler.replay import replay
from autoreorder.compiler.structure import digest
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.hlo import opcodes
from autoreorder.hlo.dump_folder import HOOK_SUFFIX
from autoreorder.hlo.module import Module
from autoreorder.hlo.proto_reader import decode_module, parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.lowering.rules import Rules
from autoreorder.model.problem import UNLIMITED
from autoreorder.pipeline import parse_memory_limit
from autoreorder.rewrites import barriers

if TYPE_CHECKING:
    from autoreorder.compiler.search import Search
    from cost_models import Cluster

_logger = logging.getLogger(__name__)


class PassOptions(TypedDict, total=False):
    """`ReorderPass`'s, for callers that hand them on."""

    cluster: api.Path | Cluster
    profile: api.Path | None
    memory_limit: str | float | None
    minimize: str
    effort: str
    keep_collective_order: bool
    lift_barriers: bool
    plan: api.Path | None
    dump_to: api.Path | None
    progress: Callable[[float], None] | None


class ReorderPass:
    """Call it with a serialized `HloModuleProto` that XLA has scheduled. It returns the same module with a better
    schedule, or None to keep XLA's. The same module and options give the same bytes on every host.

    The options are those of `autoreorder.optimize`, and:

    - `lift_barriers` removes `opt-barrier`s, so that work may cross them. Nothing else changes more than the schedule.
    - `plan` is a file from `autoreorder optimize --plan`, or a folder of them. It is replayed instead of a search,
      so `cluster`, `profile`, `minimize` and `effort` have no say.
    - `dump_to` is a folder in which each module that has something to reorder is saved as it came.

    Bad options raise `InputError` here. A module that cannot be reordered keeps its order, with a warning to the
    logger `autoreorder`, as it would on every host. Any other error is raised, for no host may fall back alone.
    """

    def __init__(
        self,
        *,
        cluster: api.Path | Cluster = api.DEFAULT_CLUSTER,
        profile: api.Path | None = None,
        memory_limit: str | float | None = "input",
        minimize: str = "time",
        effort: str = "normal",
        keep_collective_order: bool = False,
        lift_barriers: bool = False,
        plan: api.Path | None = None,
        dump_to: api.Path | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self._rules = Rules(keep_collective_order=keep_collective_order, schedule_only=True)
        self._lift_barriers = lift_barriers
        self._dump_to = None if dump_to is None else Path(dump_to)
        self._plans = [] if plan is None else read_plans(plan)
        self._memory_limit = parse_memory_limit(memory_limit)
        self._search: Search | None = None
        if plan is None:
            from autoreorder.compiler import search

            self._search = search.Search(api.make_pricing(cluster, profile), memory_limit, minimize, effort, progress)
        self._is_for_memory = plan is None and (minimize == "memory" or self._memory_limit not in (None, UNLIMITED))

    def __call__(self, module_proto: bytes) -> bytes | None:
        data = bytes(module_proto)
        message = decode_module(data, "the module given to ReorderPass")
        if not self._has_choices(message):
            _logger.debug("%s: nothing to reorder", message.name)
            return None
        if self._dump_to:
            _save(data, message.name, self._dump_to)
        try:
            reordered = self._reorder(parse_proto(data, message.name))
        except (InputError, NoLegalOrderError) as error:
            _logger.warning("%s keeps XLA's order: %s", message.name, error)
            return None
        return None if reordered is None else format_proto(reordered)

    def _has_choices(self, message: Any) -> bool:
        """Judged on the bare proto, because JAX compiles many tiny helpers. Time is won only by overlap."""
        if self._is_for_memory:
            return any(len(each.instructions) > 2 for each in message.computations)
        if any(plan.module == message.name for plan in self._plans):
            return True
        found = {each.opcode for computation in message.computations for each in computation.instructions}
        return any(opcode.endswith("-start") or opcode in opcodes.POINT_TO_POINT for opcode in found)

    def _reorder(self, module: Module) -> Module | None:
        if not module.is_scheduled:
            raise InputError("it has no schedule yet; the pass belongs after XLA's scheduler")
        if self._lift_barriers:
            module = barriers.lift_barriers(module)
        if self._search:
            return self._search.improve(module, self._rules)
        reordered, plan = replay(module, self._plans, self._rules, self._memory_limit)
        _logger.info(
            "%s: replayed %s, made for %.3f of XLA's step time (simulated)", module.name, plan.source, plan.time_ratio
        )
        return reordered


def settings_digest(reorder: ReorderPass) -> str:
    """Of all that decides what the pass does to a module, files by their contents."""
    try:
        version = metadata.version("autoreorder")
    except metadata.PackageNotFoundError:
        version = "not installed"
    searched = reorder._search and reorder._search.settings
    shared = reorder._rules, reorder._lift_barriers, reorder._memory_limit, reorder._dump_to
    return digest(version, shared, reorder._plans, searched)


def _save(data: bytes, name: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be created: {error.strerror or error}") from error
    safe_name = re.sub(r"[^\w.-]", "_", name)[:100]
    files.write_bytes(folder / f"{safe_name}.{digest(data)[:8]}{HOOK_SUFFIX}", data)
