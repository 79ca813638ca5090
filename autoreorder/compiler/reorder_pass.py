"""The whole of autoreorder as one pass, from a scheduled `HloModuleProto` to the same with a better schedule."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from autoreorder import files, pipeline
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.hlo import opcodes
from autoreorder.hlo.dump_folder import HOOK_SUFFIX
from autoreorder.hlo.module import Module
from autoreorder.hlo.proto_reader import decode_module, parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.structure import digest
from autoreorder.model.overlap import step_bound
from autoreorder.options import Options, Use, takes_options
from autoreorder.plans.matching import choose_plan
from autoreorder.plans.plan import read_plans
from autoreorder.results import Result
from autoreorder.rewrites.barriers import count_barriers
from autoreorder.sizes import format_size

_logger = logging.getLogger(__name__)

_WORTH_TELLING = 0.99  # of the step time


class ReorderPass:
    """Call it with a serialized `HloModuleProto` that XLA has scheduled. It returns the same module with a better
    schedule, or None to keep XLA's. The same module and options give the same bytes on every host.

    The options are those of `autoreorder.optimize`, but for `time_limit` and `ignore_groups`, and:

    - `lift_barriers` removes `opt-barrier`s, so that work may cross them.
    - `plan` is a file from `autoreorder optimize --plan`, or a folder of them. It is replayed instead of a search,
      so `cluster`, `profile`, `minimize` and `effort` have no say in the order.
    - `dump_to` is a folder in which each module that has something to reorder is saved as it came.

    Bad options raise `InputError` here. A module that cannot be reordered keeps its order, with a warning to the
    logger `autoreorder`, as it would on every host. Any other error is raised, for no host may fall back alone.
    """

    @takes_options(Use.PASS)
    def __init__(
        self,
        *,
        plan: files.PathLike | None = None,
        dump_to: files.PathLike | None = None,
        progress: pipeline.Progress | None = None,
        **options: Any,
    ) -> None:
        self._options = Options.of(Use.PASS, options, in_compiler=True)
        self._plans = [] if plan is None else read_plans(plan)
        self._dump_to = None if dump_to is None else Path(dump_to)
        self._progress = progress

    def __call__(self, module_proto: bytes) -> bytes | None:
        data = bytes(module_proto)
        message = decode_module(data, "the module given to ReorderPass")
        if not self._has_choices(message):
            _logger.debug("%s: nothing to reorder", message.name)
            return None
        if self._dump_to:
            _save(data, message.name, self._dump_to)
        try:
            module = parse_proto(data, message.name)
            if not module.is_scheduled:
                raise InputError("it has no schedule yet; the pass belongs after XLA's scheduler")
            reordered = self._replay(module) if self._plans else self._search(module)
        except (InputError, NoLegalOrderError) as error:
            _logger.warning("%s keeps XLA's order: %s", message.name, error)
            return None
        return None if reordered is None else format_proto(reordered)

    def _has_choices(self, message: Any) -> bool:
        """Judged on the bare proto, because JAX compiles many tiny helpers. Time is won only by overlap."""
        is_for_memory = self._options.minimize == "memory" or self._options.memory_limit not in ("input", None)
        if is_for_memory and not self._plans:
            return any(len(each.instructions) > 2 for each in message.computations)
        if any(plan.module == message.name for plan in self._plans):
            return True
        found = {each.opcode for computation in message.computations for each in computation.instructions}
        return any(opcode.endswith("-start") or opcode in opcodes.POINT_TO_POINT for opcode in found)

    def _replay(self, module: Module) -> Module:
        plan = choose_plan(module, self._plans)
        result = pipeline.replay(pipeline.prepare(module, self._options), self._options, plan)
        _logger.info(
            "%s: replayed %s, made for %.3f of XLA's step time (simulated)", module.name, plan.source, plan.time_ratio
        )
        return result.module

    def _search(self, module: Module) -> Module | None:
        options = self._options
        result = pipeline.search(pipeline.prepare(module, options), options, self._progress)
        for warning in result.warnings:
            _logger.warning("%s", warning)
        before, after = result.input, result.output
        is_better = after.step_us < before.step_us or after.temporary_bytes < before.temporary_bytes
        if is_better:
            _logger.info(
                "%s: reordered; step %.3f -> %.3f ms, lower bound %.3f ms, temporaries %s -> %s (simulated)",
                *(module.name, before.step_us / 1e3, after.step_us / 1e3, result.lower_bound_us / 1e3),
                *(format_size(before.temporary_bytes), format_size(after.temporary_bytes)),
            )
        else:
            _logger.info("%s keeps XLA's order: none better was found", module.name)
        if options.minimize == "time" and not options.lift_barriers and count_barriers(module):
            _tell_of_barriers(result)
        return result.module if is_better else None


def _tell_of_barriers(result: Result) -> None:
    """A quick second search, and only if the bound leaves room for a gain."""
    worth_telling_us = _WORTH_TELLING * result.output.step_us
    options = replace(result.options, lift_barriers=True, effort="low")
    try:
        baseline = pipeline.prepare(result.source, options)
        if step_bound(baseline.lowered.step) / 1e3 >= worth_telling_us:
            return
        lifted = pipeline.search(baseline, options)
    except NoLegalOrderError:
        return
    if lifted.output.step_us < worth_telling_us:
        _logger.info(
            "%s: lift_barriers=True would gain more: a step of %.3f ms, against %.3f ms (simulated)",
            *(result.source.name, lifted.output.step_us / 1e3, result.output.step_us / 1e3),
        )


def settings_digest(reorder: ReorderPass) -> str:
    """Of all that decides what the pass does to a module, files by their contents."""
    try:
        version = metadata.version("autoreorder")
    except metadata.PackageNotFoundError:
        version = "not installed"
    return digest(version, reorder._options.digest(), reorder._plans)


def _save(data: bytes, name: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be created: {error.strerror or error}") from error
    safe_name = re.sub(r"[^\w.-]", "_", name)[:100]
    files.write_bytes(folder / f"{safe_name}.{digest(data)[:8]}{HOOK_SUFFIX}", data)
