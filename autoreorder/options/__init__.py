"""All that a caller may choose. A field here is a keyword of the library and a flag of the commands."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, get_args

from autoreorder.errors import InputError
from autoreorder.goal import EffortName, Goal, MemoryLimit, Objective, SolverName
from autoreorder.options.values import (
    parse_amount,
    parse_cluster,
    parse_collectives,
    parse_count,
    parse_host_memory_limit,
    parse_jax_version,
    parse_memory_limit,
    parse_overlap,
    parse_profile,
    parse_reserve,
    parse_rewrites,
    parse_seconds,
    parse_share,
    parse_tokens,
    parse_trip_counts,
    parse_words,
)
from autoreorder.target import Target

if TYPE_CHECKING:
    from autoreorder.durations.profile import Profile
    from cost_models import Cluster

DEFAULT_CLUSTER = "dgx-h100"

Remat = Literal["input", "auto"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Use(Flag):
    """Where an option has a meaning."""

    OPTIMIZE = auto()
    ANALYZE = auto()
    CHECK = auto()
    COMPARE = auto()
    PASS = auto()
    TUNE = auto()  # beside those of the pass


_SEARCH = Use.OPTIMIZE | Use.PASS
_PREDICTION = _SEARCH | Use.ANALYZE | Use.COMPARE
_THROUGHPUT = Use.OPTIMIZE | Use.ANALYZE | Use.TUNE


class Keyword(NamedTuple):
    """An option as callers give it."""

    uses: Use
    flag_type: Any  # what the command line makes of the flag's words
    default: Any
    help: str
    parse: Callable[[Any], Any]  # checks a value; it also takes its own results


def _switch(given: object) -> bool:
    if isinstance(given, str):  # "false" would count as true
        raise InputError(f"an option that is on or off must be True or False, not {given!r}")
    return bool(given)


def _option(uses: Use, flag_type: Any, default: Any, help: str, parse: Callable[[Any], Any] = _switch) -> Any:
    return field(default=default, metadata={"keyword": Keyword(uses, flag_type, default, help, parse)})


def _choice(name: str, choices: Any, default: str, help: str, uses: Use = _SEARCH) -> Any:
    def parse(value: object) -> object:
        if value not in get_args(choices):
            raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
        return value

    return _option(uses, choices, default, help, parse)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Values are checked, and files read, when it is made. So a typo does not wait for a search."""

    cluster: Cluster = _option(
        _PREDICTION,
        str,
        DEFAULT_CLUSTER,
        "A preset (see `autoreorder clusters`) or a cluster file.",
        parse_cluster,
    )
    profile: Profile | None = _option(
        _PREDICTION, str | None, None, "Measured durations: a PGLE profile or a trace.", parse_profile
    )
    overlap: tuple[float, float] | None = _option(
        _PREDICTION,
        str | None,
        None,
        "How much a kernel and a collective slow each other down, such as 1.7,1.1, or free for not at all. It replaces "
        "the cluster's own factors, and leaves out its gaps between kernels and waits for other GPUs.",
        parse_overlap,
    )
    trip_count: tuple[tuple[str, int], ...] = _option(
        _PREDICTION,
        list[str] | None,
        (),
        "LOOP=N: how often a loop turns, where the module does not show it. May be repeated.",
        parse_trip_counts,
    )
    jax_version: str = _option(
        Use.OPTIMIZE | Use.ANALYZE | Use.COMPARE,
        str | None,
        None,
        "The JAX that compiled the module, such as 0.11.2, where the dump does not tell. XLA allocates by its rules.",
        parse_jax_version,
    )
    memory_limit: MemoryLimit = _option(
        _SEARCH | Use.ANALYZE,
        str,
        "input",
        "The most that XLA may allocate for temporaries on each GPU: input, none, a size such as 40GB, or device: what "
        "the GPU leaves after arguments, results and a reserve.",
        parse_memory_limit,
    )
    minimize: Objective = _choice(
        "minimize", Objective, "time", "With memory: the least peak within the input's step time."
    )
    reserve: int = _option(
        _SEARCH | Use.ANALYZE,
        str | None,
        None,
        "Memory on each GPU that the job needs beside this step, such as 12GB.",
        parse_reserve,
    )
    max_slowdown: float | None = _option(
        _SEARCH,
        str | None,
        None,
        "How much slower than the input the step may get, such as 5%. Without it, --minimize memory may cost no time, "
        "and meeting a memory limit may cost any.",
        parse_share,
    )
    rewrite: tuple[str, ...] = _option(
        _SEARCH | Use.CHECK,
        list[str] | None,
        (),
        "What may change beside the order: none, all, or some of offload, recompute, split, pipeline, unfill and "
        "split-sums. all means the first five, which do not change a bit of the results.",
        parse_rewrites,
    )
    remat: Remat = _choice(
        "remat",
        Remat,
        "input",
        "With auto, what the backward pass stores is chosen anew. Unless they are stated, that brings --memory-limit "
        "device and --rewrite all.",
        Use.PASS,
    )
    host_memory_limit: int | None = _option(
        _SEARCH, str | None, None, "The most temporary bytes in host memory for each GPU.", parse_host_memory_limit
    )
    effort: EffortName = _choice("effort", EffortName, "normal", "How much work the search may do.")
    solver: SolverName = _choice("solver", SolverName, "auto", "The default combines local search and CP-SAT.")
    # Not for the pass: hosts differ in speed, and must not differ in their orders.
    time_limit: float | None = _option(
        Use.OPTIMIZE,
        float | None,
        None,
        "Seconds of search. It gives up determinism: use it offline only.",
        parse_seconds,
    )
    ignore_groups: bool = _option(
        Use.OPTIMIZE | Use.ANALYZE | Use.CHECK, bool, False, "Drop the scheduling groups, to see what they cost."
    )
    keep_collective_order: bool = _option(
        _SEARCH | Use.CHECK, bool, False, "Keep the input's order of collectives, for ranks that run different modules."
    )
    max_in_flight: int | None = _option(
        _SEARCH | Use.CHECK, str | None, None, "The most collectives that may be queued at once.", parse_count
    )
    force_sync: tuple[str, ...] = _option(
        _SEARCH | Use.CHECK,
        list[str] | None,
        (),
        "A kind of collective to keep synchronous, such as all-reduce. May be repeated.",
        parse_collectives,
    )
    multi_streaming: bool = _option(
        _SEARCH | Use.ANALYZE | Use.CHECK,
        bool,
        False,
        "The job sets --xla_gpu_experimental_enable_collective_multi_streaming. In a dump folder, this is detected.",
    )
    collective_call: tuple[str, ...] = _option(
        _SEARCH | Use.ANALYZE | Use.CHECK,
        list[str] | None,
        (),
        "The target of a custom call that waits for other GPUs, and so counts as a collective. May be repeated.",
        partial(parse_words, "collective-call"),
    )
    pure_call: tuple[str, ...] = _option(
        _SEARCH | Use.ANALYZE | Use.CHECK,
        list[str] | None,
        (),
        "The target of a custom call that only computes its results, or a pattern such as 'my_*'. Others that are "
        "not known keep their order, and gain no overlap with a collective. May be repeated.",
        partial(parse_words, "pure-call"),
    )
    lift_barriers: bool = _option(Use.PASS, bool, False, "Remove `opt-barrier`s, so that work may cross them.")
    tokens_per_step: int | None = _option(
        _THROUGHPUT, str | None, None, "The tokens of one step on all GPUs, to show tokens a second.", parse_tokens
    )
    model_flops: float | None = _option(
        _THROUGHPUT,
        str | None,
        None,
        "The FLOPs that the model needs for one step on all GPUs, such as 2.1e17, to show MFU.",
        partial(parse_amount, "model-flops", "2.1e17"),
    )

    stated: frozenset[str] = frozenset()  # the options that the caller gave, even if at their defaults
    for_pass: bool = False

    def __post_init__(self) -> None:
        for name, keyword in _KEYWORDS.items():
            object.__setattr__(self, name, keyword.parse(getattr(self, name)))

    @classmethod
    def of(cls, use: Use, given: Mapping[str, Any]) -> Options:
        """From a caller's keywords."""
        if unknown := sorted(given.keys() - keywords(use).keys()):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}; the options are {', '.join(keywords(use))}")
        implied = {"memory_limit": "device", "rewrite": "all"} if given.get("remat") == "auto" else {}
        given = {**implied, **given}
        return cls(**given, stated=frozenset(given), for_pass=Use.PASS in use)

    @property
    def goal(self) -> Goal:
        goal = Goal(**self._shared_with(Goal))
        is_stated = self.host_memory_limit is not None or "host_memory_limit" in self.stated
        return goal if is_stated else replace(goal, host_memory_limit="pool")

    @property
    def job_goal(self) -> Goal:
        """Under `run` and `install`, a step that does not fit is made to fit, as far as the user has left that open."""
        goal = self.goal if "memory_limit" in self.stated else replace(self.goal, memory_limit="fit")
        return (
            goal
            if "rewrite" in self.stated
            else replace(goal, rewrite=parse_rewrites("all"), rewrites_only_to_fit=True)
        )

    @property
    def target(self) -> Target:
        """As far as the options tell. A job adds what it reads from its machine and its compile."""
        place: dict[str, Any] = dict.fromkeys(
            ("passes_follow", "keeps_forms", "hosts_must_agree", "rematerializes"), self.for_pass
        )
        return Target(**self._shared_with(Target) | place, reserve_bytes=self.reserve)

    def _shared_with(self, kind: type[Goal | Target]) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(kind) if each.name in _KEYWORDS}

    def digest(self) -> str:
        """The same on every host for options that decide the same: files count by their contents, not their names."""
        profile = self.profile and [vars(each) for each in self.profile.recordings]
        contents = self.job_goal, self.target.digest(), profile, self.remat, "cluster" in self.stated
        return hashlib.blake2b(repr(contents).encode(), digest_size=16).hexdigest()


_KEYWORDS: dict[str, Keyword] = {each.name: each.metadata["keyword"] for each in fields(Options) if each.metadata}


def keywords(use: Use) -> dict[str, Keyword]:
    return {name: keyword for name, keyword in _KEYWORDS.items() if use & keyword.uses}


def takes_options(
    use: Use, annotation: Callable[[Keyword], Any] = lambda _: Any, without: Collection[str] = ()
) -> Callable[[_Function], _Function]:
    """Spells out a function's `**options` in its signature, which is what `help` and the command line read.

    An option that the function has a parameter for is left to that.
    """

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=annotation(each))
            for name, each in keywords(use).items()
            if name not in signature.parameters and name not in without
        ]
        function.__annotations__ |= {each.name: each.annotation for each in added}
        function.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        return function

    return decorate
