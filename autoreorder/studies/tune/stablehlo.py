"""Compiles StableHLO as JAX would have compiled the function that it came from."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
from contextlib import suppress
from typing import Any

from autoreorder.errors import InputError
from autoreorder.job.hook import require_working_jax

_FFI_CALL = re.compile(r'custom_call @"?([\w.$-]++)"?\([^\n]*?(?:api_version = 4|mhlo\.backend_config)')
_SHARDINGS = ("sdy.sharding", "mhlo.sharding")


class StableHlo:
    def __init__(self, data: bytes, source: str) -> None:
        require_working_jax(InputError)
        from jax._src.interpreters import mlir

        self._ir = mlir.ir
        try:
            self.module = mlir.ir.Module.parse(data, mlir.make_ir_context())
        except mlir.ir.MLIRError as error:
            cause = " ".join(str(error).split()).replace('"-":', "line ")[:300]
            raise InputError(f"{source}: this release of JAX cannot read it as StableHLO: {cause}") from None
        self._text = str(self.module)
        if "@CustomSPMDPartitioning" in self._text:
            raise InputError(
                f"{source}: it calls Python to partition an operation (`custom_partitioning`, as fused attention "
                "does), which a file cannot hold. Dump it with plain attention, or tune a function"
            )
        attributes = self.module.operation.attributes
        self._replicas, self._partitions = (
            attributes[key].value if key in attributes else 1 for key in ("mhlo.num_replicas", "mhlo.num_partitions")
        )
        self.device_count: int = self._replicas * self._partitions

    def compile(self, devices: list[Any]) -> Any:
        import numpy as np
        from jax._src import compiler
        from jax._src.lib import _jax

        assignment = np.array(devices).reshape(self._replicas, self._partitions)
        options = compiler.get_compile_options(self._replicas, self._partitions, assignment)
        build = options.executable_build_options
        build.use_shardy_partitioner = "sdy." in self._text or "mhlo.sharding" not in self._text
        build.allow_spmd_sharding_propagation_to_parameters = self._lack_shardings("arg_attrs", "inputs")
        build.allow_spmd_sharding_propagation_to_output = self._lack_shardings("res_attrs", "results")
        _stand_in_for(set(_FFI_CALL.findall(self._text)))
        given = {"backend": devices[0].client, "computation": self.module, "devices": assignment, "host_callbacks": []}
        given |= {"compile_options": options, "executable_devices": _jax.DeviceList(tuple(devices))}
        taken = inspect.signature(compiler.compile_or_get_cached).parameters  # they differ between releases
        with self.module.context:
            return compiler.compile_or_get_cached(**{name: each for name, each in given.items() if name in taken})

    def _lack_shardings(self, key: str, side: str) -> list[bool]:
        """For each argument or result. JAX lets XLA choose the sharding of those that state none."""
        main = self._ir.SymbolTable(self.module.operation)["main"]
        if key not in main.attributes:
            return [True] * len(getattr(main.type, side))
        return [not any(name in each for name in _SHARDINGS) for each in main.attributes[key]]


def _stand_in_for(targets: set[str]) -> None:
    """XLA compiles a call of a library's kernel only if it has a handler for it. None runs here, so any one serves."""
    import jax

    major = next(name[-2:] for name in sys.modules.copy() if re.fullmatch(r"jax_plugins\.xla_cuda\d\d", name))
    for target in sorted(targets):
        handler = next(iter(importlib.import_module(f"jax_cuda{major}_plugin._prng").registrations().values()))
        with suppress(RuntimeError):  # it has one already
            jax.ffi.register_ffi_target(target, handler, platform="CUDA")
