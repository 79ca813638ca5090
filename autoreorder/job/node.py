"""What Linux tells of the node: its RAM, its GPUs and its make."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def gpu_count() -> int:
    """0 if it cannot be told. A container shows only the GPUs that it was given."""
    return sum(re.fullmatch(r"nvidia\d+", each.name) is not None for each in (ROOT / "dev").glob("nvidia*"))


def ram_bytes() -> int:
    """As far as every GPU can have its share of it nearby: each pins on its own NUMA node.

    NUMA nodes with no CPU are left out. On Grace, those are the GPUs' own memory.
    """
    folders = (ROOT / "sys/devices/system/node").glob("node[0-9]*")
    totals = [_bytes_in(each / "meminfo") for each in folders if _text(each / "cpulist")]
    totals = [each for each in totals if each]
    return min(totals) * len(totals) if totals else _bytes_in(ROOT / "proc/meminfo")


def cgroup_bytes() -> int | None:
    """The lowest limit of this process's cgroup and of those above it, in either version of cgroups."""
    limits = []
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.*)$", _text(ROOT / "proc/self/cgroup"), re.M):
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        limits += [_text(ROOT / "sys/fs/cgroup" / controllers / up / name) for up in (path, *Path(path).parents)]
    return min((int(each) for each in limits if each.isdecimal()), default=None)


def available_bytes() -> int:
    """What can still be taken. Of the cgroup's use, only this process's own is known not to be cached files."""
    available, limit = _bytes_in(ROOT / "proc/meminfo", "MemAvailable"), cgroup_bytes()
    return available if limit is None else min(available, limit - _bytes_in(ROOT / "proc/self/status", "VmRSS"))


def ram_for_each_gpu(node_gpus: int, job_gpus: int) -> int:
    """The node's GPUs share its RAM, and the job's share its cgroup. In whole GiB, in which like nodes are equal."""
    limit = cgroup_bytes()
    share = ram_bytes() // node_gpus
    return (share if limit is None else min(share, limit // job_gpus)) >> 30 << 30


def kind() -> str:
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)", _text(ROOT / "proc/cpuinfo"), re.M)
    product = _text(ROOT / "sys/devices/virtual/dmi/id/product_name")
    return f"{product}; {os.cpu_count()} x {model[1] if model else os.uname().machine}"


def _bytes_in(path: Path, key: str = "MemTotal") -> int:
    """An amount that the kernel gives in kB, in bytes."""
    found = re.search(rf"{key}:\s*(\d+) kB", _text(path))
    return int(found[1]) << 10 if found else 0


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
