"""From what a job has read to what a search takes: a goal, a target and a profile. What the user states wins."""

from __future__ import annotations

import base64
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import cost_models
from autoreorder.allocation.device_memory import usable_bytes
from autoreorder.errors import InputError
from autoreorder.goal import Goal
from autoreorder.job import pools
from autoreorder.job.compile_facts import Facts
from autoreorder.job.machine import Machine
from autoreorder.options import Options
from autoreorder.sizes import format_size
from autoreorder.target import Target
from cost_models.hardware import gpu_named

if TYPE_CHECKING:
    from autoreorder.durations.profile import Profile
    from cost_models import Cluster

STATED, READ, MEASURED, ASSUMED = "stated", "read", "measured", "assumed"
_USUAL_SERVERS = {
    "A100": "dgx-a100", "A100-40GB": "dgx-a100", "A800": "dgx-a100", "V100": "dgx-a100",
    "H100": "dgx-h100", "H800": "dgx-h100", "H20": "dgx-h100", "H200": "dgx-h200", "GH200": "gh200-slingshot",
    "B200": "dgx-b200", "B300": "dgx-b300", "GB200": "gb200-nvl72", "GB300": "gb300-nvl72",
}  # fmt: skip
_CARDS_SERVER = "pcie-box"
_CAUTIOUS_RAM_BYTES = 32 << 30  # for each GPU of a node whose RAM nobody knows
_RATES = ("bf16_tflops", "fp8_tflops", "tf32_tflops", "fp32_tflops", "fp64_tflops", "hbm_gb_per_s")


@dataclass(frozen=True)
class Situation:
    goal: Goal
    target: Target
    profile: Profile | None
    machine: Machine | None = None  # with what was assumed filled in; None for CPUs
    sources: dict[str, str] | None = None  # of the figures in `described`
    has_figures: bool = True  # for its kind of GPU
    warnings: tuple[str, ...] = ()
    is_profile_stated: bool = False
    stores_as_written: bool = False  # a step on GPUs, without --remat auto

    def described(self) -> dict[str, Any] | None:
        """The `target` of a record."""
        if not (self.machine and self.sources):
            return None
        cluster = self.target.cluster
        return {
            "cluster": cluster.name,
            "gpu": self.machine.gpu,
            "device_bytes": self.machine.device_bytes,
            "pool_bytes": self.machine.usable_bytes,
            "reserve_bytes": self.target.reserve_bytes,
            "host_bytes": self.target.host_pool_bytes,
            "host_gb_per_s": round(cluster.host_copy_gb_per_s(to_host=False, all_gpus=True), 1),
            "sources": self.sources,
        }

    def assumptions(self, offloads: bool) -> str:
        """Those that the result rests on."""
        if not (self.machine and self.sources):
            return ""
        cluster = self.target.cluster
        phrases = {
            "cluster": f"the links of {cluster.name}" if self.has_figures else "every speed, as the GPU is not known",
            "device_bytes": f"{format_size(self.machine.device_bytes)} on each GPU",
            "reserve_bytes": "nothing else on the GPUs",
        }
        if offloads:
            phrases["host_bytes"] = "the node's RAM"
            phrases["host_gb_per_s"] = (
                f"a host link of {cluster.host_copy_gb_per_s(to_host=False, all_gpus=True):.0f} GB/s"
            )
        assumed = [phrase for key, phrase in phrases.items() if self.sources[key] == ASSUMED]
        return f"assumed: {', '.join(assumed)}" if assumed else ""


def situation_of(options: Options, facts: Facts) -> Situation:
    """Without a machine, as under another driver than JAX, the options and the cluster say all."""
    target = replace(
        options.target,
        multi_streaming=options.multi_streaming or facts.multi_streaming,
        jax_version=facts.jax_version,
        temp_buffer_mode=facts.temp_buffer_mode,
        rematerializes=facts.rematerializes,
        slop_factor=Target.slop_factor if facts.slop_factor is None else facts.slop_factor,
        user_buffers=facts.user_buffers,
        device_memory_size=facts.device_memory_size,
        correction_bytes=facts.correction_bytes,
    )
    profile, warnings = _profile(options, facts)
    situation = Situation(options.goal, target, profile, warnings=warnings, is_profile_stated=bool(options.profile))
    if facts.platform == "cpu":  # XLA:CPU has no other memory to offload to
        goal = replace(options.goal, rewrite=tuple(each for each in options.rewrite if each != "offload"))
        return replace(situation, goal=goal, target=replace(target, host_pool_bytes=0))
    if facts.machine is None:
        machine = Machine(gpu=target.cluster.gpu, is_present=False, device_bytes=usable_bytes(target))
        machine = replace(machine, gpus_per_node=target.cluster.gpus_per_node, resident_bytes=options.reserve)
        return replace(situation, machine=machine)
    return _on_machine(
        options, facts.machine, replace(situation, goal=options.job_goal, stores_as_written=options.remat != "auto")
    )


def _on_machine(options: Options, machine: Machine, situation: Situation) -> Situation:
    is_stated, gpu = "cluster" in options.stated, gpu_named(machine.gpu)
    cluster = options.cluster if is_stated else _cluster_of(machine, gpu)
    sources = {
        "cluster": STATED if is_stated else ASSUMED,
        "gpu": READ,
        "device_bytes": STATED if is_stated and machine.device_bytes == usable_bytes(options.target) else READ,
        "pool_bytes": READ if machine.pool_bytes else STATED if machine.pool_share < 1 else ASSUMED,
        "reserve_bytes": STATED if "reserve" in options.stated else ASSUMED if machine.resident_bytes is None else READ,
        "host_bytes": READ if machine.is_present and machine.host_bytes else ASSUMED,
        "host_gb_per_s": STATED if is_stated else MEASURED if machine.to_gpu_rate else ASSUMED,
    }
    machine = _with_host_memory(machine, cluster, options.host_memory_limit or 0)
    if not machine.is_present and is_stated:
        machine = replace(machine, gpus_per_node=cluster.gpus_per_node)
        sources["host_bytes"] = STATED if cluster.host_memory_gib else ASSUMED
    host_bytes: int | None = pools.most_offloaded_bytes(machine.pinned_pool_bytes or 0, machine.host_bytes)
    goal = situation.goal
    if goal.host_memory_limit != "pool":  # what is stated cannot make the pool any larger than it is
        pool = machine.pinned_pool_bytes or 0
        host_bytes = pool if goal.host_memory_limit is None else min(goal.host_memory_limit, pool)
        goal, sources["host_bytes"] = replace(goal, host_memory_limit=host_bytes), STATED
    target = replace(
        situation.target,
        cluster=cluster,
        device_bytes=machine.device_bytes,
        pool_bytes=machine.usable_bytes,
        reserve_bytes=machine.resident_bytes or 0,
        host_pool_bytes=host_bytes,
    )
    warnings = situation.warnings
    if is_stated and gpu and gpu != cluster.gpu:
        warnings += (f"the program is compiled for {machine.gpu!r}, but the cluster's GPU is the {cluster.gpu}",)
    situation = replace(situation, has_figures=is_stated or gpu is not None, warnings=warnings)
    return replace(situation, goal=goal, target=target, machine=machine, sources=sources)


def _with_host_memory(machine: Machine, cluster: Cluster, stated_limit: int) -> Machine:
    """On GPUs that do not exist, as `run` would find it and set it."""
    usual = int(cluster.host_memory_gib * 2**30) // cluster.gpus_per_node
    host_bytes = machine.host_bytes or (0 if machine.is_present else usual) or _CAUTIOUS_RAM_BYTES
    pool = machine.pinned_pool_bytes
    pool = pools.pinned_pool_for(host_bytes, stated_limit) if pool is None else pool
    return replace(machine, host_bytes=host_bytes, pinned_pool_bytes=pool)


def _cluster_of(machine: Machine, gpu: str | None) -> Cluster:
    """The server in which that GPU usually sits, with the job's own topology and host link."""
    cluster = cost_models.load_cluster(_USUAL_SERVERS.get(gpu or "", _CARDS_SERVER))
    if gpu is None:
        cluster = _guessed(machine)
    elif gpu != cluster.gpu:
        cluster = replace(cluster.with_values({"gpu": gpu}), name=f"{cluster.name} with the {gpu}")
    if machine.domain_gpus:
        cluster = replace(cluster, gpus_per_node=machine.gpus_per_node, nvlink_domain_gpus=machine.domain_gpus)
    elif machine.gpus_per_node != cluster.gpus_per_node and not cluster.nvlink_domain_gpus:
        per_gpu = cluster.host_memory_gib / cluster.gpus_per_node
        cluster = replace(cluster, gpus_per_node=machine.gpus_per_node, host_memory_gib=per_gpu * machine.gpus_per_node)
    return with_link(cluster, machine)


def with_link(cluster: Cluster, machine: Machine | None) -> Cluster:
    """As the job measured it, if it did."""
    if not (machine and machine.to_gpu_rate and machine.to_host_rate and machine.duplex_share):
        return cluster
    link = {"host_gb_per_s": machine.to_gpu_rate, "to_host_gb_per_s": machine.to_host_rate}
    shares = {"host_efficiency": 1.0, "host_shared_efficiency": 1.0, "host_duplex_efficiency": machine.duplex_share}
    return replace(cluster, **link, **shares)  # type: ignore[arg-type]


def _guessed(machine: Machine) -> Cluster:
    """Good enough to rank what to offload, and no more: a plain card, scaled by the count of multiprocessors."""
    card = cost_models.load_cluster(_CARDS_SERVER)
    scale = (machine.multiprocessors or card.multiprocessors) / card.multiprocessors
    rates: dict[str, Any] = {name: getattr(card, name) * scale for name in _RATES}
    return replace(card, name=f"a guess for the {machine.gpu}", memory_gib=machine.device_bytes / 2**30, **rates)


def _profile(options: Options, facts: Facts) -> tuple[Profile | None, tuple[str, ...]]:
    """The user's, or else the one that XLA's own scheduler had. It prefers the compile's to that of its flag."""
    if options.profile or not (facts.profile or facts.profile_path):
        return options.profile, ()
    from autoreorder.durations.profile import parse_profile, read_profile

    try:
        if facts.profile:
            return parse_profile(base64.b64decode(facts.profile), "PGLE's profile"), ()
        return read_profile(facts.profile_path), ()
    except InputError as error:
        return None, (f"the profile that XLA was given is not used: {error}",)
