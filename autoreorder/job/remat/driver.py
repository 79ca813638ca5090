"""Chooses inside JAX's compile, where its options are known. No user code runs again: only the jaxpr is traced anew."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import jax
from jax._src import compiler, pjit, source_info_util
from jax._src.interpreters import pxla
from jax.extend.core import jaxprs_in_params

from .. import hosts
from ..machine import LINK
from ..program import ByModule
from .check import difference
from .description import Description, shardings
from .edit import edited, least_choice
from .messages import Policy, PolicyDecision, as_written, by_number
from .numbering import NumberedJaxpr
from .regions import Block, find_block

if TYPE_CHECKING:
    from ..job import Job

_SOURCE = "_autoreorder_source"  # our attribute of JAX's `MeshComputation`
# Autotuning needs the GPU and the other hosts, takes minutes, and may differ between hosts.
_PROBE_OPTIONS = {"xla_gpu_autotune_level": 0}
_WIRING = re.compile(r"%\w+|sdy\.mesh .*|<@[\w.$]+, \[.*?\]")  # operands and shardings, in StableHLO
_MOST_CHARACTERS = 400  # of an error in a message
_PROFILE = "fdo_profile"  # PGLE compiles a step twice, and its profile is of the first choice
_OTHER_BITS = (
    "with --remat auto the mathematics is proven the same, but XLA fuses anew, so low-precision results can change as "
    "they do under another checkpoint policy: on the CPU, float32 gradients agree within rounding, and bfloat16 ones "
    "have differed by up to 0.7% in norm"
)


class _NotProvenError(Exception):
    pass


@dataclass(eq=False)
class _Source:
    """What a computation was lowered from. It lives only as long as the copy that the caller got."""

    jaxpr: Any
    lower: Callable[[Any], Any]
    computation: Any  # the one in JAX's cache

    @cached_property
    def program(self) -> NumberedJaxpr:
        return NumberedJaxpr(self.jaxpr)

    @cached_property
    def block(self) -> Block | None:
        return find_block(self.program, self.program.body)

    def lowered(self, choice: Policy, row_axes: dict[int, int], is_survey: bool = False, proves: bool = False) -> Any:
        assert self.block
        jaxpr = edited(self.program, self.block, choice, row_axes, is_survey)
        if proves and (fault := difference(self.jaxpr, jaxpr)):
            raise _NotProvenError(f"the edited step is not proven to be the same: {fault}")
        return self.lower(jaxpr)


@dataclass(eq=False)
class Driver:
    job: Job
    # By JAX's computation and the compile's options: the edited one, or None. With effects, each call asks.
    _chosen: WeakKeyDictionary[Any, dict[str, Any]] = field(default_factory=WeakKeyDictionary)
    _without_gradient: WeakSet[Any] = field(default_factory=WeakSet)
    _decided: dict[str, PolicyDecision] = field(default_factory=dict)
    _records: ByModule = field(default_factory=ByModule)

    def attach(self) -> None:
        self.job.wrap(pjit, "_pjit_lower", self._lower)
        self.job.wrap(pxla.MeshComputation, "compile", self._compile)
        self.job.listeners.append(lambda program: self._records.__setitem__(program.module, program.record))

    def _lower(self, inner: Any, jaxpr: Any, *arguments: Any, **named: Any) -> Any:
        """JAX caches the computation for as long as the jaxpr lives, so only a copy may hold the jaxpr."""
        computation = inner(jaxpr, *arguments, **named)
        is_new = computation not in self._chosen
        if computation in self._without_gradient or (is_new and not _is_differentiated(jaxpr, set())):
            self._without_gradient.add(computation)
            return computation
        own = copy.copy(computation)
        setattr(own, _SOURCE, _Source(jaxpr, lambda other: inner(other, *arguments, **named), computation))
        return own

    def _compile(self, inner: Any, own: Any, compiler_options: Any = None, **named: Any) -> Any:
        source: _Source | None = getattr(own, _SOURCE, None)
        if source is None:
            if own not in self._without_gradient:
                self._refuse_if_differentiated(own)
            return inner(own, compiler_options, **named)
        options = dict(own._compiler_options_kvs) | (compiler_options or {})
        options.pop(_PROFILE, None)
        chosen, key = self._chosen.setdefault(source.computation, {}), repr(sorted(options.items()))
        if key not in chosen and self.job.settings.picks(_name_of(own)):
            devices = list(own._device_list or named.get("device_assignment") or ())
            compile_ = _Compile(
                self, source, devices, options, lambda each, more: inner(each, more, **named), compiler_options
            )
            chosen[key], executable = compile_.run()
        else:
            executable = inner(chosen.get(key) or source.computation, compiler_options, **named)
        own.const_args = (chosen.get(key) or source.computation).const_args  # JAX reads them after the compile
        return executable

    def _refuse_if_differentiated(self, computation: Any) -> None:
        name, text = _name_of(computation), computation.stablehlo().operation.get_asm(enable_debug_info=True)
        if self.job.settings.picks(name) and "transpose(jvp(" in text:
            raise self.job.error(
                f"{name}: --remat auto did not see its jaxpr. It was lowered before `install`, or JAX "
                f"{jax.__version__} lowers in a way that autoreorder does not know"
            )


@dataclass(eq=False)
class _Compile:
    driver: Driver
    source: _Source
    devices: list[Any]
    options: dict[str, Any]  # those of `jit` and those given
    compile: Callable[[Any, Any], Any]
    given: dict[str, Any] | None

    @property
    def job(self) -> Job:
        return self.driver.job

    @cached_property
    def name(self) -> str:
        return _name_of(self.source.computation)

    @cached_property
    def key(self) -> str:
        """The same on all hosts, though their constants may differ, and after a restart."""
        module = self.source.computation.stablehlo()
        wiring = _WIRING.findall(module.operation.get_asm(enable_debug_info=False, large_elements_limit=1))
        return _digest(self.name, hosts.identify(module, self.devices), wiring, sorted(self.options.items()))

    def run(self) -> tuple[Any, Any]:
        """The edited computation, if there is one, and the executable."""
        decision, computation = self._agreed()
        if computation is None:
            return None, self._finish(decision, self.source.computation)
        if computation.compile_args["kept_var_idx"] == self.source.computation.compile_args["kept_var_idx"]:
            self.job.as_written[computation.stablehlo()] = self.source.computation.stablehlo()
        if decision["drops_profile"]:
            self.job.changes[computation.stablehlo()] = {"profile": None}
        executable = self._finish(decision, computation)
        record = self.driver._records.get(computation.stablehlo(), {})
        if (record.get("trial") or {}).get("used") == "xla":  # `--trial` has found the step as written faster
            return computation, executable
        if self.job.agree(self.devices, f"{self.key} holds", json.dumps(_holds(decision, record)).encode()) == b"true":
            self.job.log(logging.INFO, f"{self.name}, on each GPU (simulated):\n{decision['table']}")
            self.job.dispatcher.say_once(logging.INFO, _OTHER_BITS)
            return computation, executable
        del executable  # a loaded one holds memory
        decision = as_written("the edited step came out worse in the full compile", decision["record"]["as_written"])
        self._keep(decision)
        return None, self._finish(decision, self.source.computation)

    def _finish(self, decision: PolicyDecision, computation: Any) -> Any:
        opening = "" if decision["choice"] else "what the backward pass stores is left as written: "
        self.job.tag(computation.stablehlo(), "remat", decision["record"], opening + decision["record"]["reason"])
        return self.compile(computation, self.given)

    def _agreed(self) -> tuple[PolicyDecision, Any]:
        """A host offers only a decision that it has proven, and proves the one that it is given."""
        if not _can_price(self.devices):
            return as_written("only programs for GPUs can be priced"), None
        if (shared := self.job.agreed(self.devices, self.key)) is None:
            own, computation = self._own()
            shared = self.job.agree(self.devices, self.key, offered := json.dumps(own).encode())
            if shared == offered:
                return own, computation
        self._keep(decision := json.loads(shared))
        try:
            return decision, self._proven(decision)
        except _NotProvenError as error:
            raise self.job.error(f"{self.name}: another host's choice of what to store fails here: {error}") from error

    def _own(self) -> tuple[PolicyDecision, Any]:
        """Any primitive's rules may refuse the edit, the user's own included, and so may XLA. One host can then leave
        the step as written without harm, since the others follow the first decision."""
        try:
            if known := self.driver._decided.get(self.key) or self.job.recall(self._kept_key()):
                with suppress(_NotProvenError):  # another jaxpr can have the same StableHLO, and other numbers
                    computation = self._proven(known)
                    self.driver._decided[self.key] = known
                    return known, computation
            decision = self._choose()
            computation = self._proven(decision)
        except Exception as error:
            why = str(error) if isinstance(error, _NotProvenError) else f"the edit failed: {_brief(error)}"
            if self.job.settings.strict:
                raise self.job.error(f"{self.name}: {why}. With `strict`, that is an error") from error
            self.job.log(logging.WARNING, f"{self.name} stores what it was written to: {why}")
            return as_written(why), None
        self._keep(decision)
        return decision, computation

    def _proven(self, decision: PolicyDecision) -> Any:
        if decision["choice"] is None:
            return None
        computation = self.source.lowered(decision["choice"], by_number(decision["row_axes"]), proves=True)
        identity = hosts.identify(computation.stablehlo(), self.devices)
        if decision["identity"] not in ("", identity):
            raise _NotProvenError("the choice was made for another program")
        decision["identity"] = identity
        return computation

    def _choose(self) -> PolicyDecision:
        source, block = self.source, self.source.block
        if block is None:
            return as_written("it has no pair of scans, nor unrolled layers, that can be reached")
        survey = source.lowered(least_choice(block), {}, is_survey=True)
        description = Description(source.program, block, shardings(survey.stablehlo()))
        written = self._scheduled(source.computation)
        state: dict[str, Any] = {"name": self.name, "wanted": "written", "regions": description.regions}

        @cache
        def probe(place: int) -> bytes:
            return self._scheduled(source.lowered(state["probes"][place]["choice"], description.row_axes))

        answers: dict[str, Callable[[], bytes | None]] = {
            "survey": partial(self._scheduled, survey),
            "link": partial(self.job.measure_link, self.devices),
            **dict.fromkeys(("written", "rival"), lambda: written),
            **dict.fromkeys(("probe", "finalist"), lambda: probe(state["place"])),
        }
        while "decision" not in state:
            data = answers[state["wanted"]]()
            state, _ = self.job.ask("remat", {"state": state, "situation": self._situation()}, data)
        decision: PolicyDecision = state["decision"]
        decision["row_axes"] = [[*each] for each in description.row_axes.items()]
        return decision

    def _scheduled(self, computation: Any) -> bytes:
        return self.job.scheduled(lambda: self.compile(computation, (self.given or {}) | _PROBE_OPTIONS))

    def _situation(self) -> dict[str, Any]:
        options = compiler.get_compile_options(1, 1, env_options_overrides=dict(self.options))
        arrays = (each for each in self.source.jaxpr.in_avals if hasattr(each, "dtype"))
        return self.job.situation(self.devices, options, arrays)

    def _kept_key(self) -> str:
        """A choice holds for this program under these options, on such a machine."""
        situation = self._situation()
        situation["machine"] = (situation["machine"] or {}) | dict.fromkeys(LINK)  # only the first run measures it
        return _digest(self.key, self.job.settings.digest, situation)

    def _keep(self, decision: PolicyDecision) -> None:
        self.driver._decided[self.key] = decision
        self.job.keep(self._kept_key(), decision)


def _can_price(devices: list[Any]) -> bool:
    return bool(devices) and devices[0].platform == "gpu"


def _holds(decision: PolicyDecision, record: dict[str, Any]) -> bool:
    """Whether the full compile, with its autotuning and its own search, still beats the step as written."""
    rival_us, output = decision["rival_us"], record.get("output")
    return rival_us is None or (record.get("fits") is not False and not (output and output["step_us"] > rival_us))


def _is_differentiated(jaxpr: Any, seen: set[int]) -> bool:
    seen.add(id(jaxpr))
    scopes = (each for eqn in jaxpr.eqns for each in eqn.source_info.name_stack.stack)
    if any(isinstance(each, source_info_util.Transform) and each.name == "transpose" for each in scopes):
        return True
    inner = (each for eqn in jaxpr.eqns for each in jaxprs_in_params(eqn.params))
    return any(id(each) not in seen and _is_differentiated(each, seen) for each in inner)


def _digest(*parts: object) -> str:
    return f"remat {hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()}"


def _name_of(computation: Any) -> str:
    return str(computation.stablehlo().operation.attributes["sym_name"].value)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_MOST_CHARACTERS]}"
