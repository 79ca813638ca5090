"""Work that leaves the GPU: collectives, sends and receives, and copies to and from the host."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from autoreorder.durations.table import Transfer
from autoreorder.durations.traffic import traffic
from autoreorder.durations.wrappers import launched_inside
from autoreorder.hlo import opcodes, replica_groups
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.streams import is_host_transfer
from cost_models import Cluster, host_copy_us
from cost_models.collectives import canonical_op, direct_all_reduce_cost, placements, slowest_cost
from cost_models.ops import PERMUTE
from cost_models.overlap import collective_overlap, link_kind
from cost_models.placement import Placement

_MAY_COPY = frozenset({"copy", "dynamic-slice", "dynamic-update-slice", "fusion", "slice"})
_HOST_CALLS = {"MoveToHost": "copy to host", "MoveToDevice": "copy from host"}  # before the offloading pass
_COMMUNICATING = opcodes.COMMUNICATING | {"collective-reduce"}
# XLA marks an all-reduce that it runs as a kernel of its own, and the fusion around one.
_OWN_KERNEL = ("KERNEL_STRATEGY_TRITON", "__triton_collective")


class Transfers:
    def __init__(self, module: Module, cluster: Cluster) -> None:
        self._module, self._cluster = module, cluster
        # By the identity of the cached groups, since hashing thousands of ids for each collective is slow.
        self._placed: dict[tuple[int, bool], tuple[object, list[Placement], str]] = {}

    @cached_property
    def device_count(self) -> int:
        return replica_groups.device_count(self._module)

    def describe(self, computation: Computation, instruction: Instruction) -> Transfer | None:
        timed = self.timed(computation, instruction)
        return timed[1] if timed else None

    def timed(
        self, computation: Computation, instruction: Instruction, in_own_kernel: bool = False
    ) -> tuple[float, Transfer] | None:
        """Microseconds and an account of them, if it is a transfer."""
        kind = instruction.opcode.removesuffix("-start")
        if kind in _COMMUNICATING and not is_host_transfer(instruction):
            return self._collective(computation, instruction, kind, in_own_kernel or _is_own_kernel(instruction))
        if direction := self._host_direction(computation, instruction, kind):
            return self._host_copy(computation, instruction, direction)
        if not (inside := self._inside(instruction)):
            return None
        in_own_kernel = _is_own_kernel(instruction)
        parts = [timed for inner in inside if (timed := self.timed(*inner, in_own_kernel))]
        return self._grouped(parts) if parts else None

    def _inside(self, instruction: Instruction) -> list[tuple[Computation, Instruction]]:
        """Of fusions, only those around a library call can hold a transfer."""
        may_hold = instruction.opcode == "async-start" or "kCustom" in instruction.attribute_text
        return launched_inside(self._module, instruction) if may_hold else []

    def _grouped(self, parts: list[tuple[float, Transfer]]) -> tuple[float, Transfer]:
        """Collectives in one async computation are one NCCL group, with one launch."""
        longest_us, longest = max(parts, key=lambda part: part[0])
        total_us = sum(us for us, _ in parts) - (len(parts) - 1) * self._cluster.collective_launch_us
        return max(total_us, longest_us), replace(longest, size_bytes=sum(each.size_bytes for _, each in parts))

    def _collective(
        self, computation: Computation, work: Instruction, kind: str, is_own_kernel: bool
    ) -> tuple[float, Transfer]:
        op = canonical_op(kind)
        size_bytes = _full_bytes(computation, work, kind)
        shapes, group = self._placement(work, op)
        widest = max(shapes)
        if is_own_kernel and op == "all-reduce" and widest.nodes == 1:
            cost = direct_all_reduce_cost(self._cluster, size_bytes, widest.ranks)
        else:
            cost = slowest_cost(self._cluster, op, size_bytes, shapes)
        link, overlap = link_kind(self._cluster, op, widest), collective_overlap(self._cluster, op, widest)
        account = Transfer(
            kind, size_bytes, group, cost.algorithm, cost.limiting_link, cost.bus_gb_per_s, link, overlap
        )
        return cost.time_us, account

    def _placement(self, work: Instruction, op: str) -> tuple[list[Placement], str]:
        groups = replica_groups.device_groups(self._module, work, self.device_count)
        key = id(groups), op == PERMUTE
        if key not in self._placed:
            listed = replica_groups.device_pairs(self._module, work, self.device_count) if op == PERMUTE else groups
            shapes = placements(self._cluster, op, listed)
            self._placed[key] = groups, shapes, _summary(len(listed), max(shapes), op)
        return self._placed[key][1:]

    def _host_direction(self, computation: Computation, work: Instruction, kind: str) -> str:
        if kind in _MAY_COPY:
            to_host = opcodes.result_shape(work).on_host
            from_host = any(computation.by_name[name].shape.on_host for name in work.operands)
            return "copy to host" if to_host else "copy from host" if from_host else ""
        if kind == "custom-call":
            return _HOST_CALLS.get(work.attribute("custom_call_target"), "")
        return "copy to host" if kind in ("outfeed", "send") else "copy from host" if kind in ("infeed", "recv") else ""

    def _host_copy(self, computation: Computation, work: Instruction, direction: str) -> tuple[float, Transfer]:
        if work.opcode in ("outfeed", "send") and work.operands:
            size_bytes = computation.by_name[work.operands[0]].shape.size_bytes
        else:
            size_bytes = round(traffic(self._module, computation, work).written)
        us = host_copy_us(
            self._cluster, size_bytes, to_host=direction == "copy to host", all_gpus=self.device_count > 1
        )
        return us, Transfer(direction, size_bytes, "host", "copy engine", "host link", size_bytes / us / 1e3)


def _is_own_kernel(instruction: Instruction) -> bool:
    return any(mark in instruction.attribute_text for mark in _OWN_KERNEL)


def _full_bytes(computation: Computation, work: Instruction, kind: str) -> int:
    """Several operands are one combined collective. A ragged all-to-all is taken to send its whole input."""
    if kind in ("all-gather", "recv"):
        return opcodes.result_shape(work).size_bytes
    operands = computation.operands_of(work)
    only_first = kind in ("ragged-all-to-all", "send") or "slice_sizes" in work.attribute_text
    return sum(each.shape.size_bytes for each in (operands[:1] if only_first else operands))


def _summary(count: int, largest: Placement, op: str) -> str:
    plural = "" if count == 1 else "s"
    what = f"{count} pair{plural}" if op == PERMUTE else f"{count} group{plural} of {largest.ranks}"
    return f"{what}, across {largest.nodes} nodes" if largest.nodes > 1 else f"{what}, inside a node"
