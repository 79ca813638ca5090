"""Shows a job GPUs that do not exist, as JAX's default backend. XLA compiles for them, but they hold no data."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from .devices import is_present
from .memory_kinds import keep_memory_kinds


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """For good, unlike the hook's: a job that calls `install` replaces that, and must still see the mock GPUs."""
    inner = getattr(owner, name)
    setattr(owner, name, wraps(inner)(lambda *arguments, **named: around(inner, *arguments, **named)))


def devices_of(description: str, topology: str, error: Callable[[str], Exception]) -> list[Any]:
    """`topology` is as XLA spells it: NVLink domains x hosts in a domain x GPUs in a host."""
    import jax
    from jax.experimental import topologies

    keep_memory_kinds()
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # the compiler needs none of CUDA's libraries
    if not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")  # or JAX would look for a real GPU
    try:
        return list(topologies.get_topology_desc(platform="cuda", target_config=description, topology=topology).devices)
    except (RuntimeError, NotImplementedError, ValueError) as cause:
        raise error(
            f"XLA:GPU could not make the devices: {cause}. It needs JAX's CUDA plugin, which runs with no GPU "
            "(pip install 'jax[cuda13]'), and a description of the GPU that this release of JAX can read. Without "
            "CUDA's libraries, ask for the devices before JAX computes anything"
        ) from cause


def show(make_devices: Callable[[], list[Any]], domain_gpus: int, warn: Callable[[str], None]) -> None:
    """The job is the first process of the cluster. `make_devices` is called when JAX starts its backends."""
    import jax
    from jax._src import dispatch, distributed, xla_bridge
    from jax._src.interpreters import pxla

    starting = threading.RLock()

    class HollowArray(jax.ShapeDtypeStruct):  # type: ignore[misc]
        """It has a shape and a place, which is all that a compile asks of it."""

        def __array__(self, *_: Any, **__: Any) -> Any:
            raise TypeError("a HollowArray has no data")

        def block_until_ready(self) -> Any:
            return self

    def hollow(aval: Any, sharding: Any) -> Any:
        return HollowArray(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

    def backends(inner: Any) -> Any:
        with starting:
            if not xla_bridge._backends:
                jax.config.update("jax_platforms", "cpu")
                devices = make_devices()
                inner()
                _describe(devices, domain_gpus)
                xla_bridge._backends["cuda"] = xla_bridge._default_backend = devices[0].client
        return inner()

    def device_put(inner: Any, array: Any, *, device: Any, **named: Any) -> Any:
        sharding = getattr(device, "sharding", device)  # a layout comes with one
        sharding = jax.sharding.SingleDeviceSharding(sharding) if isinstance(sharding, jax.Device) else sharding
        if isinstance(sharding, jax.sharding.Sharding) and not is_present(min(sharding.device_set, key=id)):
            return hollow(jax.typeof(array), sharding)
        return inner(array, device=device or jax.devices("cpu")[0], **named)

    def put_shards(inner: Any, aval: Any, sharding: Any, shards: Any, devices: Any, *more: Any, **named: Any) -> Any:
        is_hollow = len(devices) and not is_present(devices[0])
        return hollow(aval, sharding) if is_hollow else inner(aval, sharding, shards, devices, *more, **named)

    def make_mesh(inner: Any, *arguments: Any, **named: Any) -> Any:
        """The step can be priced all the same."""
        try:
            return inner(*arguments, **named)
        except ValueError as error:
            if "multi-slice" not in str(error):
                raise
        warn("on a real cluster, jax.make_mesh refuses several NVLink domains; reshape jax.devices() into a Mesh")
        domain, jax.Device.slice_index = jax.Device.slice_index, 0
        try:
            return inner(*arguments, **named)
        finally:
            jax.Device.slice_index = domain

    wrap(jax, "make_mesh", make_mesh)
    wrap(xla_bridge, "backends", backends)
    wrap(dispatch, "_device_put_impl", device_put)
    wrap(dispatch, "check_arg", lambda inner, value: isinstance(value, HollowArray) or inner(value))
    wrap(pxla, "batched_device_put", put_shards)
    for module in (jax.distributed, distributed):  # it would wait for the other processes
        wrap(module, "initialize", lambda *_, **__: None)


def _describe(devices: list[Any], domain_gpus: int) -> None:
    """XLA leaves out which of them are local, and puts all into one NVLink domain."""
    device, client = type(devices[0]), type(devices[0].client)
    local, real_stats = [each for each in devices if each.process_index == 0], device.memory_stats

    def memory_stats(self: Any) -> Any:
        """Empty, so that the cluster's memory counts. A job that prints a figure gets 0."""
        return real_stats(self) if is_present(self) else Counter()

    def domain(self: Any) -> int:
        if is_present(self):
            raise AttributeError("only GPUs have an NVLink domain")
        return int(self.id // domain_gpus)

    client.local_devices, client.local_device_count = lambda _: list(local), lambda _: len(local)
    device.slice_index = device.partition_index = property(domain)
    device.memory_stats = memory_stats
