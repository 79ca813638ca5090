"""The process in which JAX lowers and compiles one point. It answers one request, and ends.

XLA reads `XLA_FLAGS` once in a process, cannot be stopped at the hook but by an exit, and aborts on what it dislikes.
"""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import logging
import math
import os
import pickle
import resource
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from autoreorder.compiler.mock_devices import devices_of, topology
from autoreorder.errors import InputError
from autoreorder.job import hook as jax_hook
from autoreorder.job.compile_facts import Facts
from autoreorder.job.dispatch import KEPT, Answer, Dispatcher, Settings
from autoreorder.job.outline import Outline
from autoreorder.options import parse_tokens
from autoreorder.studies.tune.program import POOL_VARIABLES, Build, Program
from autoreorder.studies.tune.stablehlo import StableHlo

LOWER, TO_THE_HOOK, IN_FULL = "lower", "to the hook", "in full"
_MOST_LETTERS = 500  # of an error: XLA's can hold a whole module
_NO_DATA = " The devices hold no data and run nothing: describe arrays with jax.ShapeDtypeStruct or jax.eval_shape"

Reply = dict[str, Any]  # the fields of the task's outcome


class Request(NamedTuple):
    stage: str
    build: Build
    stablehlo: bytes
    options: dict[str, Any]  # of the pass, for a full compile


class _Step(NamedTuple):
    lowered: Any
    tokens: int | None
    nodes: int


def _step_of_function(build: Build) -> _Step:
    import jax

    nodes, name, knobs = build.nodes or 1, build.program.name, dict(build.knobs)
    devices = devices_of(build.target, topology(build.cluster, nodes))
    function = _import(build.program)
    try:
        inspect.signature(function).bind(devices, **knobs)
    except TypeError as error:
        raise InputError(f"{name}{inspect.signature(function)} cannot take the devices and knobs: {error}") from None
    made = function(devices, **knobs)
    is_pair = isinstance(made, tuple | list) and len(made) == 2 and not hasattr(made, "lower")
    step, tokens = made if is_pair else (made, None)
    lowered = step.lower() if hasattr(step, "lower") and not callable(step) else step  # such as what `trace` gives
    if not isinstance(lowered, jax.stages.Lowered):
        raise InputError(
            f"{name} returns {type(step).__name__}, not a lowered step. Return jax.jit(step).lower(*arguments), or "
            "that and the tokens in a step"
        )
    return _Step(lowered, parse_tokens(tokens), nodes)


def _import(program: Program) -> Callable[..., Any]:
    """As `python FILE` would, with the folder of the command on the path too, but not as `__main__`."""
    if not os.path.isfile(program.path):
        raise InputError(f"{program.path}: a worker does not have this file; each needs it at the same path")
    if os.path.isdir(program.folder):
        os.chdir(program.folder)
    sys.path[:0], sys.argv = [os.path.dirname(program.path), program.folder], [program.path]
    spec = importlib.util.spec_from_file_location("__tuned__", program.path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, program.function, None)
    if not callable(function):
        raise InputError(f"{program.name}: the file has no function of that name")
    return function


def _step_of_stablehlo(build: Build, data: bytes) -> _Step:
    step, name = StableHlo(data, build.program.name), build.program.name
    nodes = math.ceil(step.device_count / build.cluster.gpus_per_node)
    if build.nodes not in (None, nodes):
        raise InputError(f"{name} was lowered for {step.device_count} GPUs, so --nodes can only be {nodes}")
    step.devices = devices_of(build.target, topology(build.cluster, nodes))
    return _Step(step, None, nodes)


def _describe(step: _Step, flags_before: str, domain_gpus: int) -> Reply:
    """The digest also has what `jit` keeps beside the module: its compiler options, and the order of its devices."""
    import jax

    inner = getattr(step.lowered, "_lowering", None)
    order = [device.id for device in getattr(inner, "_device_list", None) or ()]
    beside = jax.__version__, jax.config.jax_optimization_level, order, getattr(inner, "_compiler_options_kvs", ())
    pool = "".join(os.environ.get(name, "") for name in POOL_VARIABLES)
    return {
        "digest": hashlib.sha256(f"{beside!r}{pool} {step.lowered.as_text()}".encode()).hexdigest(),
        "has_pool": bool(pool),
        "tokens": step.tokens,
        "nodes": step.nodes,
        "jax_version": jax.__version__,
        "sets_flags": os.environ.get("XLA_FLAGS", "") != flags_before,
        "mixes_domains": _mixes_domains(order, domain_gpus),
    }


def _mixes_domains(order: list[int], domain_gpus: int) -> bool:
    """A module numbers its GPUs by their places in the mesh, and the cost model takes neighbours to share NVLink."""
    runs = (order[first : first + domain_gpus] for first in range(0, len(order), domain_gpus))
    return any(len({device // domain_gpus for device in run}) > 1 for run in runs)


class _Stop(Dispatcher):
    """In the pass's place, it ends the process with what the pass would have been shown."""

    def __init__(self, reply: Callable[[Reply], NoReturn]) -> None:
        fields = dict.fromkeys(inspect.signature(Settings).parameters) | {"digest": "tune"}
        super().__init__(Settings(**fields), lambda *_: Answer(KEPT, ""), logging.log, InputError)  # type: ignore[arg-type]
        self._reply = reply

    def __call__(self, data: bytes, outline: Outline, facts: Facts | None) -> Answer:
        if facts and facts.platform == "gpu":
            self._reply({"module": data, "facts": facts})
        if facts and facts.platform:
            self._reply({"error": "the step is not on the given devices: its arguments need shardings over them"})
        return Answer(KEPT, "XLA compiles it for its own use")


def _compile_in_full(step: _Step, options: dict[str, Any]) -> Reply:
    """With the very pass that the job will have."""
    from autoreorder.compiler.reorder_pass import ReorderPass

    jax_hook.attach(jax_hook.Hook(ReorderPass(**options)._dispatcher, False, InputError))
    compiled = step.lowered.compile()
    memory = compiled.get_compiled_memory_stats() if isinstance(step.lowered, StableHlo) else compiled.memory_analysis()
    return {"temporary_bytes": memory.temp_size_in_bytes}


def _answer(request: Request, reply: Callable[[Reply], NoReturn]) -> Reply:
    jax_hook.require_working_jax(InputError)
    import jax
    from jax._src.lib import xla_client

    xla_client.CompileOptions()  # XLA reads its flags now, before the user's file can set others
    build, flags = request.build, os.environ.get("XLA_FLAGS", "")
    step = _step_of_function(build) if build.program.function else _step_of_stablehlo(build, request.stablehlo)
    jax.config.update("jax_enable_compilation_cache", False)
    if request.stage == LOWER:
        return _describe(step, flags, build.cluster.domain_gpus)
    if request.stage == IN_FULL:
        return _compile_in_full(step, request.options)
    jax_hook.attach(jax_hook.Hook(_Stop(reply), False, InputError))
    step.lowered.compile()
    return {"error": "XLA compiled the step without scheduling it"}


def _cause(error: BaseException, program: Program) -> str:
    """With the last line of the user's file that led to it."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == program.path]
    place = f"{os.path.basename(program.path)}:{lines[-1]}: " if lines else ""
    hint = _NO_DATA if "compile-only client" in str(error) else ""
    return f"{place}{type(error).__name__}: {' '.join(str(error).split())[:_MOST_LETTERS]}{hint}"


def main() -> None:
    """The request comes on standard input, whose end means that nobody waits any more."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # for what the user's code prints
    request: Request = pickle.load(requests)

    def reply(fields: Reply) -> NoReturn:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pickle.dump(fields | {"resident_bytes": peak}, replies)
        replies.flush()
        os._exit(0)

    def end_with_the_worker() -> None:
        requests.read()
        os._exit(1)

    threading.Thread(target=end_with_the_worker, daemon=True).start()
    try:
        reply(_answer(request, reply))
    except InputError as error:
        reply({"error": str(error), "is_input_error": True})
    except (Exception, SystemExit) as error:
        reply({"error": _cause(error, request.build.program)})
