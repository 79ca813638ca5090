"""Answers for a module: from the cache if it can, and else by a search or a plan. Heavy parts load only for those."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import autoreorder
import cost_models
from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo.structure import digest
from autoreorder.job.compile_facts import Facts, facts_from_environment
from autoreorder.job.dispatch import SMALL_BYTES, Answer, Settings
from autoreorder.options import Options, Use
from autoreorder.target import Target

if TYPE_CHECKING:
    from autoreorder.compiler.cache import Cache
    from autoreorder.hlo.module import Module
    from autoreorder.search.plans.plan import Plan

_LIBRARIES = ("highspy", "numba", "numpy", "ortools", "pulp", "scipy")  # those whose release can change an order
# Of a GPU. A module with less in temporaries is taken to fit it, whatever its arguments.
_AMPLE_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Solver:
    options: Options
    plans: list[Plan]
    cache: Cache | None = None
    progress: Callable[[float], None] | None = None

    @classmethod
    def of(cls, options: dict[str, Any], plan: files.PathLike | None, uses_cache: bool = False) -> Solver:
        """From a caller's keywords."""
        solver = cls(Options.of(Use.PASS, options), [])
        if plan is not None:
            from autoreorder.search.plans.plan import read_plans

            solver = replace(solver, plans=read_plans(plan))
        if uses_cache:
            from autoreorder.compiler.cache import Cache, writable_folder

            folder = writable_folder()
            solver = replace(solver, cache=Cache(folder) if folder else None)
        return solver

    @cached_property
    def digest(self) -> str:
        """Of all that decides an order, but for the module and its compile. Files count by their contents."""
        return digest(_code_digest(), self.options.digest(), self.plans)

    def settings(
        self, only: str | None, strict: bool, record: files.PathLike | None, dump_to: files.PathLike | None
    ) -> Settings:
        try:
            re.compile(only or "")
        except re.error as error:
            raise InputError(f"only must be a regular expression, not {only!r}: {error}") from None
        searches = not self.plans
        return Settings(
            digest=digest(self.digest, only),
            only=only,
            strict=strict,
            record=None if record is None else os.path.abspath(record),
            dump_to=None if dump_to is None else os.path.abspath(dump_to),
            planned=[plan.module for plan in self.plans],
            minimizes_memory=searches and self.options.minimize == "memory",
            splits=searches and any(kind.startswith("split") for kind in self.options.rewrite),
            ample_bytes=self._ample_bytes() if searches else None,
            gpu=self.options.cluster.gpu,
            fits_device=self.options.memory_limit == "device",
        )

    def _ample_bytes(self) -> int | None:
        options, limit = self.options, self.options.memory_limit
        amounts = [limit] if isinstance(limit, int) else []
        if limit == "device":
            amounts.append(int(_AMPLE_SHARE * options.cluster.device_memory_bytes))
        if options.minimize == "memory" and options.rewrite:
            amounts.append(SMALL_BYTES)
        return min(amounts, default=None)

    def __call__(self, data: bytes, name: str, facts: Facts | None) -> Answer:
        """Facts are missing outside JAX's hook."""
        target = for_compile(self.options.target, facts or facts_from_environment())
        if self.cache is None:
            return self._solve(data, name, target)[0]
        from autoreorder.compiler import stored_results
        from autoreorder.verify import Rules

        key = digest(self.digest, stored_results.key(data, target, self.options.profile is not None))
        rules = Rules.of(target, self.options.rewrite)
        if answer := stored_results.replay(self.cache.load(key), data, name, rules):
            return answer
        with self.cache.turn(key):
            if answer := stored_results.replay(self.cache.load(key), data, name, rules):
                return answer
            answer, module = self._solve(data, name, target)
            self.cache.store(key, stored_results.entry(answer, module, name))
        return answer

    def _solve(self, data: bytes, name: str, target: Target) -> tuple[Answer, Module | None]:
        from autoreorder.compiler.search import solve

        return solve(data, name, self.options.goal, target, self.options.profile, self.plans, self.progress)


def for_compile(target: Target, facts: Facts) -> Target:
    from autoreorder.allocation.device_memory import usable_bytes

    return replace(
        target,
        multi_streaming=target.multi_streaming or facts.multi_streaming,
        jax_version=facts.jax_version,
        rematerializes=facts.rematerializes and facts.platform != "cpu",
        slop_factor=target.slop_factor if facts.slop_factor is None else facts.slop_factor,
        user_buffers=facts.user_buffers,
        device_memory_size=facts.device_memory_size,
        pool_bytes=usable_bytes(target) * facts.pool_percent // 100,
    )


@cache
def _code_digest() -> str:
    """A version number would not tell two checkouts apart."""
    found = hashlib.blake2b(repr([metadata.version(name) for name in _LIBRARIES]).encode(), digest_size=16)
    for package in (autoreorder, cost_models):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            found.update(path.read_bytes())
    return found.hexdigest()
