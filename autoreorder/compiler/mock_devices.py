"""GPUs that need not exist. The real XLA:GPU compiles programs for them, but nothing can run there."""

from __future__ import annotations

import os
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo.limits import MAX_DEVICES

if TYPE_CHECKING:
    from cost_models import Cluster

_DUMPED_NAME = "*gpu_target_config.pbtxt"


def target_config(cluster: Cluster, given: files.PathLike | None) -> str:
    """XLA's description of the GPU: from a file or a dump folder, or else the one that is shipped."""
    if given is None:
        shipped = resources.files("autoreorder.configs") / "targets" / f"{cluster.gpu}.pbtxt"
        if shipped.is_file():
            return shipped.read_text()
        raise InputError(
            f"{cluster.name}: no description of the {cluster.gpu} is shipped. Run any JAX program on "
            f"one with XLA_FLAGS=--xla_dump_to=FOLDER, and give that folder or its {_DUMPED_NAME} as "
            "--gpu-target-config (in Python, gpu_target_config=)"
        )
    path = min(Path(given).glob(_DUMPED_NAME), default=None) if os.path.isdir(given) else given
    if path is None:
        raise InputError(f"{given}: the folder holds no {_DUMPED_NAME}")
    text = files.read_text(path)
    if "gpu_device_info" not in text:
        raise InputError(f"{path}: not XLA's description of a GPU, which a dump folder has as {_DUMPED_NAME}")
    return text


def topology(cluster: Cluster, nodes: int) -> str:
    """As XLA spells it: NVLink domains x hosts in a domain x GPUs in a host."""
    if not isinstance(nodes, int) or not 1 <= nodes <= MAX_DEVICES // cluster.gpus_per_node:
        raise InputError(f"nodes must be a whole number from 1 to {MAX_DEVICES // cluster.gpus_per_node:,}: {nodes!r}")
    per_host = min(cluster.gpus_per_node, cluster.domain_gpus)  # XLA has no domain that is smaller than a host
    hosts = nodes * cluster.gpus_per_node // per_host
    per_domain = min(cluster.domain_gpus // per_host, hosts)
    if hosts % per_domain:
        raise InputError(f"{cluster.name}: XLA needs whole NVLink domains of {per_domain} nodes, and {nodes} are not")
    return f"{hosts // per_domain}x{per_domain}x{per_host}"
