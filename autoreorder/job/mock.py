"""`--mock-nodes`: the job goes on until it has compiled its step for GPUs that do not exist, or tries to use them.

It leaves `report.json` and the step's final module in a folder, for `compiler/mock_job.py`.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import logging
import math
import os
import re
import resource
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from . import hook, mock_gpus
from .devices import is_present

if TYPE_CHECKING:
    from .job import Job
    from .program import Program

REPORT, MODULE, LIFELINE = "report.json", "module.pb", "lifeline"
POOL_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_ACTIVE = "_autoreorder_mock"  # on JAX, since `run` loads this package under another name
_OF_A_STEP = re.compile(r"stablehlo\.(dot_general|convolution)\b|chlo\.ragged_dot|transpose\(jvp\(")
_TOKENS = re.compile(r"tensor<((?:\d+x){2,})u?i(?:16|32|64)>")
_SHORTEST_SEQUENCE = 8  # the last axis of an array of random keys is shorter
_OF_NO_DATA = re.compile(r"compile-only client|HollowArray")
_CPU_BYTES, _LEAST_CALL_BYTES = 2 << 30, 1 << 16  # so that no job trains on the CPU, or fills its memory
_MOST_LETTERS = 500  # of an error: XLA's can hold a whole module
_REMEDY = (
    "The mock GPUs hold no data and run nothing. Compile the step first, as in jax.jit(step).lower(*shapes).compile(), "
    "with shapes from jax.eval_shape or jax.ShapeDtypeStruct"
)


class _NotTheStep(Exception):
    pass


class Mock:
    def __init__(self, job: Job, settings: dict[str, Any]) -> None:
        self.settings, self.folder = settings, Path(settings["folder"])
        self._only: str | None = job.settings.only
        self._tokens: int | None = None
        self._given_flags: str = settings["given_flags"]
        self._own_flags, self._cpu_bytes, self._thread = "", 0, threading.local()

    def expect_step(self, tokens: int | None) -> None:
        """For a tuned function or file: the next program is the step."""
        self._only, self._tokens = "", tokens

    def make_devices(self) -> list[Any]:
        """XLA has not read its flags yet, and the job has had its say."""
        self._own_flags = flags_of(os.environ)
        os.environ["XLA_FLAGS"] = " ".join((self._given_flags, self._own_flags, self.settings["flags"]))
        return mock_gpus.devices_of(self.settings["description"], self.settings["topology"], self.refuse)

    def call(self, inner: Any, *arguments: Any, **named: Any) -> Any:
        """Around each call of a jitted function. What names no device and is not the step runs on the CPU."""
        import jax

        name, jaxpr = named["name"], named["jaxpr"]
        is_jaxs_own = (jaxpr.debug_info.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep)
        self._thread.called = name
        try:
            if not is_jaxs_own:
                with suppress(_NotTheStep):
                    inner(*arguments, **named)
            self._cpu_bytes += max(sum(_size(each) for each in jaxpr.out_avals), _LEAST_CALL_BYTES)
            if self._cpu_bytes <= _CPU_BYTES:
                with suppress(_NotTheStep), jax.default_device(jax.devices("cpu")[0]):
                    self._thread.is_on_cpu = True
                    results, _, *rest = inner(*arguments, **named)
                    return results, None, *rest  # with the executable, JAX would make later calls without us
        finally:
            self._thread.called, self._thread.is_on_cpu = "", False
        hint = "" if is_jaxs_own else f". If {name} is the step, name it with --only"
        return self.fail(
            f"{_place(traceback.extract_stack())}the job ends here, as it would run {name}. {_REMEDY}{hint}"
        )

    def compile(self, inner: Any, lowering: Any, *arguments: Any, **named: Any) -> Any:
        """Around `MeshComputation.compile`."""
        devices = list(named.get("device_assignment") or lowering._device_list or ())
        if not devices or is_present(devices[0]) or getattr(self._thread, "is_compiling", False):
            return inner(lowering, *arguments, **named)
        beside = lowering._compiler_options_kvs, arguments, named.get("compiler_options")
        return self.compile_module(lowering._hlo, devices, lambda: inner(lowering, *arguments, **named), beside)

    def compile_module(self, module: Any, devices: list[Any], compile_: Callable[[], Any], options: object) -> Any:
        """Ends the job if this is its step. Another program is reported only until the next."""
        import jax

        name = module.operation.attributes["sym_name"].value
        only, text = self._only, module.operation.get_asm(enable_debug_info=True)
        is_step = bool(_OF_A_STEP.search(text) if only is None else re.search(only, name))
        if getattr(self._thread, "called", "") and (getattr(self._thread, "is_on_cpu", False) or not is_step):
            raise _NotTheStep
        order = [each.id for each in devices]
        variables = sorted(each for each in os.environ.items() if each[0].startswith(("JAX_", *POOL_VARIABLES)))
        beside = jax.__version__, jax.config.jax_optimization_level, order, options, self._own_flags, variables
        digest = hashlib.sha256(f"{beside!r} {self._tokens} {module}".encode()).hexdigest()
        if is_step and digest == self.settings["known"]:
            self.end({"digest": digest})
        jax.config.update("jax_enable_compilation_cache", False)
        job: Any = hook.active()
        programs: list[Program] = []
        job.listeners.append(programs.append)
        self._thread.is_compiling = True
        try:
            compiled = compile_()
        finally:
            self._thread.is_compiling = False
            job.listeners.remove(programs.append)
        if programs and (is_step or only is None):
            found = {"digest": digest, "tokens": self._tokens, "argument_tokens": _tokens(module), "devices": order}
            self._report(found | self._results(programs[-1]))
        return self.end() if is_step else compiled

    def _results(self, program: Program) -> dict[str, Any]:
        import jax

        (self.folder / MODULE).write_bytes(program.final_module)
        assert program.machine
        room = program.machine.free_bytes - program.held_bytes
        peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return {
            "record": program.record,
            "allocated_bytes": program.allocated_bytes,
            "room_bytes": min(room, program.answer.limit_bytes or 0) if program.answer.limit == "size" else room,
            "jax_version": jax.__version__,
            "replaces_flags": self._given_flags not in self._own_flags,
            "resident_bytes": 1024 * sum(peaks),
        }

    def on_exception(self, inner: Any, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        place, words = _place(traceback.extract_tb(trace)), " ".join(str(error).split())[:_MOST_LETTERS]
        if _OF_NO_DATA.search(words):
            self.fail(f"{place}the job ends here, as it needs data on the GPUs. {_REMEDY}")
        self._report({"error": f"{place}{kind.__name__}: {words}"})
        inner(kind, error, trace)

    def fail(self, message: str) -> NoReturn:
        self.end({"error": message})

    def refuse(self, message: str) -> NoReturn:
        """For a fault that no other point of a tune would escape."""
        self.end({"error": message, "is_input_error": True})

    def end(self, report: dict[str, Any] | None = None) -> NoReturn:
        """No handler of the job's may catch it, or go on to save a checkpoint."""
        if report:
            self._report(report)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1 if report and "error" in report else 0)

    def _report(self, fields: dict[str, Any]) -> None:
        (self.folder / REPORT).write_text(json.dumps(fields))

    def end_with_the_command(self) -> None:
        """That holds the lock for as long as it lives."""
        with suppress(OSError), open(self.folder / LIFELINE) as lifeline:
            fcntl.lockf(lifeline, fcntl.LOCK_SH)
        shutil.rmtree(self.folder, ignore_errors=True)
        os._exit(1)


def attach(job: Job, settings: dict[str, Any]) -> None:
    import jax
    from jax._src import compiler, pjit
    from jax._src.interpreters import pxla

    mock = Mock(job, settings)
    setattr(jax, _ACTIVE, mock)
    threading.Thread(target=mock.end_with_the_command, daemon=True).start()
    mock_gpus.show(mock.make_devices, settings["domain_gpus"], partial(job.dispatcher.say_once, logging.WARNING))
    mock_gpus.wrap(pjit, "_pjit_call_impl_python", mock.call)
    mock_gpus.wrap(pxla.MeshComputation, "compile", mock.compile)
    mock_gpus.wrap(compiler, "backend_compile_and_load", _without_callbacks)
    mock_gpus.wrap(sys, "excepthook", mock.on_exception)


def _without_callbacks(
    inner: Any, backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
) -> Any:
    """A client that only compiles refuses the Python functions of `jax.debug.print`, and would never call them."""
    callbacks = host_callbacks if is_present(executable_devices[0]) else ()
    return inner(backend, module, executable_devices, options, callbacks)


def active() -> Mock:
    import jax

    mock: Mock = getattr(jax, _ACTIVE)
    return mock


def flags_of(environment: Mapping[str, str]) -> str:
    """XLA takes anything but flags for a file's name."""
    flags = environment.get("XLA_FLAGS", "").strip()
    return flags if flags.startswith("-") or not flags else Path(flags).read_text()


def _size(aval: Any) -> int:
    return int(getattr(aval, "size", 0) * getattr(getattr(aval, "dtype", None), "itemsize", 0))


def _tokens(module: Any) -> int | None:
    """A language model's batch is its largest argument of integers with two axes or more."""
    from jax._src.lib.mlir import ir

    inputs = ir.SymbolTable(module.operation)["main"].type.inputs
    shapes = [list(map(int, found[1][:-1].split("x"))) for each in inputs if (found := _TOKENS.match(str(each)))]
    return max((math.prod(shape) for shape in shapes if shape[-1] >= _SHORTEST_SEQUENCE), default=None)


def _place(frames: traceback.StackSummary) -> str:
    """The last line that is neither JAX's, nor ours, nor Python's own."""
    import jax

    ours = os.path.dirname(os.path.dirname(__file__))
    others = os.path.dirname(jax.__file__) + os.sep, ours + os.sep, "<", contextlib.__file__
    own = [each for each in frames if not each.filename.startswith(others)]
    return f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}: " if own else ""
