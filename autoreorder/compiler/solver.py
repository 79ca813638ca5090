"""Answers for a module: from the cache if it can, and else by a search or a plan. Heavy parts load only for those."""

from __future__ import annotations

import importlib
import json
import logging
import os
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autoreorder import files
from autoreorder.allocation.device_memory import usable_bytes
from autoreorder.compiler.situation import ASSUMED, Situation, situation_of
from autoreorder.errors import InputError
from autoreorder.hlo.structure import digest
from autoreorder.job.compile_facts import Facts
from autoreorder.job.dispatch import SMALL_BYTES, Answer, Fields, Settings
from autoreorder.options import Options, Use
from autoreorder.store import Store, code_digest, open_cache

if TYPE_CHECKING:
    from autoreorder.compiler.stored_results import StoredResults
    from autoreorder.search.plans.plan import Plan

# Of a GPU. Where XLA's own figure cannot be read, a module with less in temporaries is taken to fit.
_AMPLE_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Solver:
    options: Options
    plans: list[Plan]
    strict: bool = False
    cache: Store | None = None
    progress: Callable[[float], None] | None = None

    @classmethod
    def of(cls, options: Fields, plan: files.PathLike | None, strict: bool = False, uses_cache: bool = False) -> Solver:
        """From a caller's keywords."""
        solver = cls(Options.of(Use.PASS, options), [], strict, open_cache() if uses_cache else None)
        if plan is None:
            return solver
        from autoreorder.search.plans.plan import read_plans

        return replace(solver, plans=read_plans(plan))

    @cached_property
    def digest(self) -> str:
        """Of all that decides an order, but for the module, its compile and the machine, of which a reserve is part.

        Files count by their contents. Under `strict`, no search takes the place of a plan that is refused.
        """
        options = replace(self.options, reserve=0)
        return digest(code_digest(), options.digest(), self.plans, self.strict and bool(self.plans))

    def settings(
        self,
        only: str | None = None,
        record: files.PathLike | None = None,
        dump_to: files.PathLike | None = None,
        checks_hosts: bool = True,
    ) -> Settings:
        try:
            re.compile(only or "")
        except re.error as error:
            raise InputError(f"only must be a regular expression, not {only!r}: {error}") from None
        options, searches = self.options, not self.plans
        return Settings(
            digest=digest(self.digest, only),
            only=only,
            strict=self.strict,
            record=None if record is None else os.path.abspath(record),
            dump_to=None if dump_to is None else os.path.abspath(dump_to),
            checks_hosts=checks_hosts,
            planned=[plan.module for plan in self.plans],
            minimizes_memory=searches and options.minimize == "memory",
            splits=searches and any(kind.startswith("split") for kind in options.rewrite),
            ample_bytes=self._ample_bytes() if searches else None,
            makes_fit=options.job_goal.memory_limit in ("fit", "device"),
            device_bytes=usable_bytes(options.target) if "cluster" in options.stated else None,
            reserve_bytes=options.reserve if "reserve" in options.stated else None,
            host_limit_bytes=options.host_memory_limit or 0,
            features=self._features(),
        )

    def _features(self) -> Fields:
        """By the name of its module in `job/`, the settings of each feature that is on."""
        return {"remat": True} if self.options.remat == "auto" else {}

    def _ample_bytes(self) -> int | None:
        options, limit = self.options, self.options.memory_limit
        amounts = [limit] if isinstance(limit, int) else []
        if limit == "device":
            amounts.append(int(_AMPLE_SHARE * options.cluster.device_memory_bytes))
        if options.minimize == "memory" and options.rewrite:
            amounts.append(SMALL_BYTES)
        return min(amounts, default=None)

    def ask(self, kind: str, fields: Fields, data: bytes | None) -> tuple[Fields, bytes | None]:
        """A request of the job's. Its kind is the name of the module in this package that serves it."""
        serve: Callable[..., tuple[Fields, bytes | None]] = importlib.import_module(f"{__package__}.{kind}").serve
        return serve(self, fields, data)

    def options_for(self, facts: Facts | Fields) -> Situation:
        """The goal, target and profile of a compile, with the host link as it was last measured on such a node."""
        facts = facts if isinstance(facts, Facts) else Facts.from_json(facts)
        machine = facts.machine
        if machine and machine.is_present and (link := self.recall(machine.link_key)):
            facts = facts if machine.to_gpu_rate else replace(facts, machine=machine.with_worst_of([link]))
        return situation_of(self.options, facts)

    def keep(self, key: str, value: Any) -> None:
        self._save(digest(key), json.dumps(value).encode())

    def recall(self, key: str) -> Any:
        return json.loads(self.cache.load(digest(key)) or b"null") if self.cache else None

    def answer(
        self, data: bytes, name: str, facts: Facts, agreed: Fields | None = None, shared: bool = False
    ) -> Answer:
        """`agreed` is another host's answer, whose order this one is to have. A `shared` answer holds its plan."""
        from autoreorder.compiler.stored_results import StoredResults

        situation = self.options_for(facts)
        stored = StoredResults(self.cache, digest(self.digest, shared), data, name, situation) if self.cache else None
        answer = stored.replay(agreed) if stored else None
        if answer is None and agreed:
            from autoreorder.compiler.search import adopt

            answer = adopt(data, name, situation, agreed)
        if answer is None:
            with stored.turn() if stored else nullcontext():
                answer = stored.replay(agreed) if stored else None
                answer = answer or self._solve(data, name, situation, shared, stored)
        return _in_situation(answer, situation)

    def _solve(
        self, data: bytes, name: str, situation: Situation, shared: bool, stored: StoredResults | None
    ) -> Answer:
        from autoreorder.compiler.search import solve

        answer, module = solve(data, name, situation, self.plans, self.strict, shared, self.progress)
        if stored:
            self._save(*stored.entry(answer, module))
        return answer

    def _save(self, key: str, entry: bytes) -> None:
        if self.cache:
            with suppress(InputError):  # the cache only saves time
                self.cache.delete_unused()
                self.cache.save(key, entry)


def _in_situation(answer: Answer, situation: Situation) -> Answer:
    """With what is not stored, because one result may serve several machines."""
    before, after = answer.input, answer.output
    if not (before and after):
        return answer
    offloads, machine, sources = after["host_bytes"] > before["host_bytes"], situation.machine, situation.sources
    return replace(
        answer,
        messages=[*((logging.WARNING, each) for each in situation.warnings), *answer.messages],
        machine=machine,
        target=situation.described(),
        assumptions=situation.assumptions(offloads),
        wants_link=bool(
            offloads and machine and machine.is_present and sources and sources["host_gb_per_s"] == ASSUMED
        ),
    )
