"""Which devices a collective joins, in every spelling.

Device d is replica d // partitions, partition d % partitions.
"""

from __future__ import annotations

import math
import re
from functools import cached_property, lru_cache
from itertools import pairwise

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.limits import MAX_DEVICES, MAX_GROUPED_DEVICES, MAX_RANK
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.syntax import integers

RankGroups = tuple[tuple[int, ...], ...]

PAIRS_ATTRIBUTE = "_xla_send_recv_source_target_pairs"
_IOTA = r"\[([\d,\s]+)\](?:T\(([\d,\s]+)\))?"
_MESH = re.compile(r"mesh\[([^\]]{0,4096})\](?:,\s*device_ids=\(([^{]*)\))?\s*\{([^}]{0,4096})\}")
_EXPLICIT = re.compile(r"\{\s*+(?:\{[\d,\s]++\}\s*+,?\s*+)*+\}")
_HAS_GLOBAL_ID_FIELD = ("all-gather", "all-reduce", "reduce-scatter")
_LISTING = opcodes.COMMUNICATING | {f"{kind}-start" for kind in opcodes.COMMUNICATING}


class _Groups(tuple[tuple[int, ...], ...]):
    """It is hashed once, so that looking it up does not cost each collective a pass over all devices."""

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


def device_count(module: Module) -> int:
    """From the header. Old dumps, some protos and hand-written text have no counts: then the groups tell."""
    stated = _header_count(module, "replica_count") * _header_count(module, "num_partitions")
    if stated > MAX_DEVICES:
        raise InputError(f"{module.source}: {stated:,} devices are more than the limit of {MAX_DEVICES:,}")
    highest = _sharded_over(module) - 1 if stated == 1 else 0
    holders = (each.prototype for each in module.computations.values() if not _LISTING.isdisjoint(each.opcodes))
    lists = {
        (_spelling(each), each.opcode): each for c in holders for each in c.instructions if each.opcode in _LISTING
    }
    if sum(max(stated, _implied_count(spelling)) for spelling in {key[0] for key in lists}) > MAX_GROUPED_DEVICES:
        raise InputError(
            f"{module.source}: its different replica groups list more devices than the limit of {MAX_GROUPED_DEVICES:,}"
        )
    return max(stated, highest + 1, *(_highest(_listed(module, each)) + 1 for each in lists.values()))


def device_groups(module: Module, instruction: Instruction, devices: int) -> RankGroups:
    """The groups of a collective, or of the one inside an async start, as global device ids."""
    work = opcodes.wrapped(module, instruction)
    return _as_devices(_listed(module, work), _id_space(work), *_grid(module, devices))


def device_pairs(module: Module, instruction: Instruction, devices: int) -> tuple[tuple[int, int], ...]:
    """The (source, target) devices of a collective-permute, send or recv."""
    if not _listed(module, opcodes.wrapped(module, instruction)):
        return ()
    return tuple((source, target) for source, target in device_groups(module, instruction, devices))


def _header_count(module: Module, key: str) -> int:
    value = module.attributes.get(key, "1")
    if not re.fullmatch(r"[1-9][0-9]{0,17}", value):
        raise InputError(f"{module.source}: {key} in the HloModule line must be a positive whole number, not {value}")
    return int(value)


def _sharded_over(module: Module) -> int:
    """A header from 2023 has no counts, and its groups may list replicas only. Its parameters' shardings do tell."""
    tilings = (re.search(r"devices=\[([\d,]{1,200})\]", each.attribute("sharding")) for each in module.entry.parameters)
    return min(max((math.prod(integers(tiling[1])) for tiling in tilings if tiling), default=1), MAX_DEVICES)


def _grid(module: Module, devices: int) -> tuple[int, int]:
    """Replicas and partitions. Where the header does not account for the devices, ids are taken as devices."""
    replicas, partitions = _header_count(module, "replica_count"), _header_count(module, "num_partitions")
    return (replicas, partitions) if replicas * partitions == devices else (0, devices)


def _spelling(work: Instruction) -> str:
    if work.opcode in opcodes.POINT_TO_POINT:
        return work.frontend_attributes.get(PAIRS_ATTRIBUTE, "{}")
    is_permute = work.opcode.startswith("collective-permute")
    return work.attribute("source_target_pairs" if is_permute else "replica_groups") or "{}"


def _implied_count(spelling: str) -> int:
    """Of an iota or a mesh, without spelling it out. One that is too large by itself gets its error when it is read."""
    head = "" if spelling.startswith("{") else spelling.partition("]")[0]
    return min(math.prod(integers(" ".join(re.findall(r"[\[,=]\s*\d+", head)[:MAX_RANK]))), MAX_DEVICES)


def _listed(module: Module, work: Instruction) -> RankGroups:
    is_paired = work.opcode.startswith("collective-permute") or work.opcode in opcodes.POINT_TO_POINT
    spelling = _spelling(work)
    try:
        groups = parse_groups(spelling)
    except ValueError as error:
        raise module.error(work, f"cannot read the devices {spelling[:80]}: {error}") from None
    if is_paired and any(len(pair) != 2 for pair in groups):
        raise module.error(work, f"{spelling[:80]} is not a list of source-target pairs")
    if _has_repeats(groups, is_paired):
        raise module.error(work, f"{spelling[:80]} lists a device twice")
    return groups


def _id_space(work: Instruction) -> str:
    if work.attribute("use_global_device_ids") == "true":
        return "devices"
    if work.attribute("channel_id") in ("", "0"):
        return "replicas"
    return "replicas with partitions" if work.opcode.removesuffix("-start") in _HAS_GLOBAL_ID_FIELD else "partitions"


@lru_cache(maxsize=256)
def _has_repeats(groups: RankGroups, is_paired: bool) -> bool:
    listed = groups if is_paired else [device for group in groups for device in group]
    return len(set(listed)) < len(listed)


@lru_cache(maxsize=256)
def _highest(groups: RankGroups) -> int:
    return max((max(group) for group in groups), default=0)


@lru_cache(maxsize=256)
def _as_devices(groups: RankGroups, space: str, replicas: int, partitions: int) -> RankGroups:
    if space == "replicas with partitions" and groups == ((0,),) and not replicas:
        replicas = 1
    id_count = partitions if space == "partitions" else replicas
    if space == "devices" or not replicas or _highest(groups) >= id_count:
        return groups or _Groups([tuple(range(max(replicas, 1) * partitions))])
    groups = groups or (tuple(range(id_count)),)
    if space == "partitions":
        return _Groups(tuple(r * partitions + p for p in group) for r in range(replicas) for group in groups)
    if space == "replicas":
        return _Groups(tuple(r * partitions + p for r in group) for p in range(partitions) for group in groups)
    return _Groups(tuple(r * partitions + p for r in group for p in range(partitions)) for group in groups)


@lru_cache(maxsize=256)
def parse_groups(spelling: str) -> RankGroups:
    """Explicit, iota or mesh. Empty means everyone. Raises ValueError."""
    if _EXPLICIT.fullmatch(spelling):
        groups = _Groups(integers(group) for group in re.findall(r"\{([\d,\s]*\d[\d,\s]*)\}", spelling))
        _bounded((_highest(groups) + 1,))
        return groups
    if iota := re.fullmatch(rf"\[\s*(\d+)\s*,\s*(\d+)\s*\]<={_IOTA}", spelling):
        ids = _iota(iota[3], iota[4])
        if int(iota[1]) * int(iota[2]) != len(ids):
            raise ValueError(f"{len(ids)} devices do not make {iota[1]} groups of {iota[2]}")
        return _rows(ids, int(iota[2]))
    if mesh := _MESH.fullmatch(spelling):
        return _mesh_groups(mesh[1], mesh[2], mesh[3])
    raise ValueError("not an explicit, iota or mesh list")


def _bounded(sizes: tuple[int, ...]) -> int:
    if len(sizes) > MAX_RANK:
        raise ValueError(f"more axes than the limit of {MAX_RANK}")
    count = math.prod(sizes)
    if not 0 < count <= MAX_DEVICES:
        raise ValueError(f"{count:,} devices, where 1 to the limit of {MAX_DEVICES:,} are allowed")
    return count


def _iota(dimensions: str, permutation: str | None) -> list[int]:
    sizes = integers(dimensions)
    axes = integers(permutation) if permutation else tuple(range(len(sizes)))
    return _transposed(list(range(_bounded(sizes))), sizes, axes)


def _transposed(ids: list[int], sizes: tuple[int, ...], axes: tuple[int, ...]) -> list[int]:
    if sorted(axes) != list(range(len(sizes))):
        raise ValueError("the axes are not a permutation")
    offsets = [0]
    for axis in axes:
        if sizes[axis] > 1:
            stride = math.prod(sizes[axis + 1 :])
            offsets = [offset + step * stride for offset in offsets for step in range(sizes[axis])]
    return [ids[offset] for offset in offsets]


def _rows(ids: list[int], width: int) -> RankGroups:
    return _Groups(tuple(ids[at : at + width]) for at in range(0, len(ids), width))


def _mesh_groups(axes: str, device_ids: str | None, chosen: str) -> RankGroups:
    sizes = {name: int(size) for name, size in re.findall(r"'?([^'=,\s][^'=,]*)'?\s*=\s*(\d+)", axes)}
    ids = list(range(_bounded(tuple(sizes.values()))))
    if device_ids:
        iota = re.fullmatch(_IOTA, device_ids)
        listed = _iota(iota[1], iota[2]) if iota else list(integers(device_ids))
        if sorted(listed) != ids:
            raise ValueError("device_ids are not a permutation of the mesh's devices")
        ids = listed
    # Each chosen (sub-)axis is a span of its axis: from the product of the factors before it to that times its size.
    spans = []
    for name, before, size in re.findall(r"'?([^',:\s][^',:]*)'?(?::\((\d+)\)(\d+))?", chosen):
        if name not in sizes:
            raise ValueError(f"the mesh has no axis {name}")
        spans.append((name, int(before or 1), int(before or 1) * int(size or sizes[name])))
    factors: list[tuple[str, int, int]] = []
    for name, size in sizes.items():
        cuts = sorted({1, size, *(cut for axis, *ends in spans if axis == name for cut in ends)})
        if cuts[0] < 1 or cuts[-1] > size or any(high % low for low, high in pairwise(cuts)):
            raise ValueError(f"a sub-axis does not divide axis {name}")
        factors += [(name, low, high) for low, high in pairwise(cuts)]
    inner = [i for name, low, high in spans for i, f in enumerate(factors) if f[0] == name and low <= f[1] < high]
    outer = [i for i in range(len(factors)) if i not in inner]
    lengths = tuple(high // low for _, low, high in factors)
    return _rows(_transposed(ids, lengths, (*outer, *inner)), math.prod(lengths[i] for i in inner))
