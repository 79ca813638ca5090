"""Reading a node and its GPUs. The files and devices are stand-ins that answer as Linux and XLA's source do."""

import os
from types import SimpleNamespace

import pytest

from autoreorder.compiler.solver import Solver
from autoreorder.job import devices, host_link, node, pools
from autoreorder.job.compile_facts import Facts
from tests.compiler.support import needs_hook

GIB, H100_BYTES = 1 << 30, 85_017_493_504
GROWING = {"allocator": "default", "memory_fraction_policy": "0.75+"}


@pytest.fixture(autouse=True)
def linux(tmp_path, monkeypatch):
    """Writes a node's files. By default it has eight GPUs, and two NUMA nodes of 1 TiB."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(node, "ROOT", tmp_path)
    for name in (pools.PINNED_VARIABLE, "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    write({f"dev/nvidia{each}": "" for each in (*range(8), "ctl", "-uvm")})
    for number in (0, 1):
        write(numa(number, 1024, "0-55"))
    return write


def numa(number, gib, cpus):
    folder = f"sys/devices/system/node/node{number}"
    return {f"{folder}/meminfo": f"Node {number} MemTotal: {gib << 20} kB", f"{folder}/cpulist": cpus}


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 256),
        (numa(2, 186, ""), 256),  # a GPU's own memory, on Grace
        (numa(1, 512, "56-111"), 128),
        ({"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/step/memory.max": "max"}, 256),
        ({"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/memory.max": 800 * GIB}, 100),
        ({"proc/self/cgroup": "3:cpu:/\n2:memory:/pod", "sys/fs/cgroup/memory/memory.limit_in_bytes": 80 * GIB}, 10),
    ],
)
def test_the_ram_for_each_gpu(linux, files, gib):
    linux(files)
    assert node.ram_for_each_gpu(node.gpu_count(), 8) == gib * GIB


@pytest.mark.parametrize(
    ("options", "environment", "fraction", "pinned"),
    [
        ({"allocator": "default"}, {}, 0.9, "192"),  # JAX 0.11
        (GROWING, {}, None, "192"),
        ({"collective_memory_size": GIB}, {}, None, "192"),
        ({}, {"XLA_FLAGS": "--xla_gpu_enable_nccl_user_buffers=true"}, None, "192"),
        (GROWING | {"preallocate": False}, {}, 0.9, "192"),
        ({"memory_fraction": 0.5}, {pools.PINNED_VARIABLE: "20"}, 0.5, "20"),
        (GROWING, {"XLA_FLAGS": "--xla_gpu_memory_fraction_policy=0.6"}, None, "192"),
    ],
)
def test_the_pools_are_enlarged_only_where_the_user_is_silent(monkeypatch, options, environment, fraction, pinned):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    known = pools.Pools()
    with known.enlarged(options, 0) as used:
        assert (used.get("memory_fraction"), os.environ[pools.PINNED_VARIABLE]) == (fraction, pinned)
    assert os.environ.get(pools.PINNED_VARIABLE) == environment.get(pools.PINNED_VARIABLE)
    assert known.pinned_pool_bytes() == int(pinned) * GIB


@needs_hook
def test_the_backend_starts_with_them(jax, monkeypatch):
    from jaxlib import xla_client

    import autoreorder.jax

    def start(plugin_name, options=None, distributed_client=None):
        return options, os.environ.get(pools.PINNED_VARIABLE)

    monkeypatch.setattr(xla_client, "make_c_api_client", start)
    monkeypatch.setattr(jax, "_autoreorder_pools", pools.Pools(), raising=False)
    with autoreorder.jax.install():
        assert xla_client.make_c_api_client("cuda", {}, None) == ({"memory_fraction": 0.9}, "192")
        assert xla_client.make_c_api_client("tpu", {}) == ({}, None)


@pytest.mark.parametrize(("pool", "ram", "most"), [(192, 256, 153.6), (64, 64, 32), (64, 20, 8), (0, 256, 0)])
def test_what_is_pinned_stays_within_three_quarters_of_the_ram(pool, ram, most):
    offloaded = pools.most_offloaded_bytes(pool * GIB, ram * GIB)
    assert offloaded == int(most * GIB)
    assert not offloaded or pools.pinned_bytes(offloaded, pool * GIB) <= 0.75 * ram * GIB


class Device(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


def gpus(kind, count, domain, stats, arrays=()):
    """A process for each GPU, of which this is the first."""
    client = SimpleNamespace(process_index=lambda: 0, live_arrays=lambda: arrays, devices=lambda: made)
    common = {"client": client, "device_kind": kind, "device_memory_bytes_limit": H100_BYTES, "core_count": 132}
    made = [
        Device(id=at, process_index=at, partition_index=at // domain, memory_stats=lambda: stats, **common)
        for at in range(count)
    ]
    return made


def situation(made, plugin=GROWING, arguments=(), **options):
    solver, known = Solver.of(options, None), pools.Pools()
    with known.enlarged(plugin, 0):
        pass
    machine = devices.read_machine(made, solver.settings(), known, arguments)
    return solver.options_for(Facts("gpu", "0.12.2", machine=machine))


@needs_hook
@pytest.mark.parametrize(
    ("kind", "domain", "node_gpus", "cluster"),
    [
        ("NVIDIA H200", 8, 8, "dgx-h200"),
        ("NVIDIA GB200", 16, 4, "gb200-nvl72"),
        ("NVIDIA A100-SXM4-40GB", 4, 4, "dgx-a100 with the A100-40GB"),
        ("NVIDIA L40S", 8, 8, "pcie-box with the L40S"),
        ("AMD Instinct MI300X", 8, 8, "a guess for the AMD Instinct MI300X"),
    ],
)
def test_the_kind_and_the_topology_make_the_cluster(tmp_path, kind, domain, node_gpus, cluster):
    for number in range(node_gpus, 8):
        (tmp_path / f"dev/nvidia{number}").unlink()
    found = situation(gpus(kind, 32, domain, None)).target.cluster
    assert (found.name, found.gpus_per_node, found.domain_gpus) == (cluster, node_gpus, domain)


@needs_hook
@pytest.mark.parametrize(
    ("plugin", "share", "usable"),
    [(GROWING, 0.75, 0.95), ({"memory_fraction": 0.75}, 0.75, 0.75), ({"allocator": "default"}, 0.9, 0.9)],
)
def test_the_pool_is_what_the_allocator_can_reach(plugin, share, usable):
    made = gpus("NVIDIA H100", 8, 8, {"bytes_limit": int(share * H100_BYTES), "bytes_in_use": 0})
    assert situation(made, plugin).target.pool_bytes == pytest.approx(usable * H100_BYTES, rel=0.001)


@needs_hook
def test_only_arguments_that_exist_are_taken_off_what_is_in_use():
    def weights(on, parts):
        sharding = SimpleNamespace(memory_kind="device", device_set=set(on), shard_shape=lambda s: (s[0] // parts,))
        return SimpleNamespace(shape=(8 * GIB,), dtype=SimpleNamespace(itemsize=4), sharding=sharding)

    def resident_gib(*arrays):
        live[:] = arrays
        return situation(made, arguments=[((8 * GIB,), 4), ((GIB,), 2)]).target.reserve_bytes / GIB

    live = []
    made = gpus("NVIDIA H100", 8, 8, {"bytes_limit": 70 * GIB, "bytes_in_use": 40 * GIB + 1}, live)
    assert resident_gib(weights(made, 1), weights(made, 8), weights(made, 8)) == 36.25  # a gathered copy, and a twin
    assert resident_gib(weights(made[:1], 1)) == 40.25  # the call will make shards of it


@needs_hook
def test_what_is_stated_wins_but_cannot_make_a_gpu_or_a_pool_larger():
    made = gpus("NVIDIA H100", 8, 8, None)
    found = situation(made, cluster="dgx-b200", host_memory_limit="1TB")
    assert (found.target.cluster.name, found.target.device_bytes) == ("dgx-b200", H100_BYTES)
    assert found.goal.host_memory_limit == 192 * GIB
    assert "but the cluster's GPU is the B200" in found.warnings[0]
    assert situation(made, {"allocator": "vmm"}).target.host_pool_bytes == 0


@needs_hook
def test_the_link_is_timed_each_way_and_both_ways_and_rounded_down(jax, monkeypatch):
    """JAX's CPU has pinned memory too. The clock advances as a link of 50, 25 and together half of that would."""
    now, queued, put = [0.0], [], jax.device_put

    def device_put(array, place, **named):
        queued.append(place.memory_kind)
        return put(array, place, **named)

    def wait(arrays):
        seconds = max(host_link.PROBE_BYTES / {"device": 50e9, "pinned_host": 25e9}[each] for each in queued)
        now[0] += seconds * len(set(queued))
        queued.clear()
        return arrays

    monkeypatch.setattr(host_link, "PROBE_BYTES", 1000)
    monkeypatch.setattr(host_link, "PHASE_SECONDS", 1e-7)
    monkeypatch.setattr(host_link, "time", SimpleNamespace(time=lambda: now[0], perf_counter=lambda: now[0]))
    monkeypatch.setattr(jax, "device_put", device_put)
    monkeypatch.setattr(jax, "block_until_ready", wait)
    assert host_link.measure(jax.devices()[:1]) == {"to_gpu_rate": 49.8, "to_host_rate": 23.2, "duplex_share": 0.5}
