"""The figures that the name of a GPU or of a network stands for. docs/clusters.md gives their sources."""

from __future__ import annotations

import re

DataSheet = dict[str, float | int | bool]

_SHEET_COLUMNS = (
    "memory_gib", "hbm_gb_per_s", "multiprocessors", "bf16_tflops", "fp8_tflops", "tf32_tflops", "fp32_tflops",
    "fp64_tflops", "nvlink_gb_per_s", "pcie_gb_per_s",
)  # fmt: skip

# What a generation reaches of its data sheet: (Ampere, Hopper, Blackwell).
_BY_GENERATION: dict[str, tuple[float | bool, ...]] = {
    "nvlink_switch": (True, True, True),
    "nvlink_reduction": (False, True, True),
    # Fitted by benchmarks/collective_accuracy.py.
    "collective_launch_us": (10.4, 6.1, 9.6),
    "nvlink_efficiency": (0.674, 0.838, 0.732),
    "nvlink_ll128_efficiency": (0.75, 0.94, 0.48),
    "nvlink_latency_us": (1.19, 0.56, 0.86),
    "nic_ring_efficiency": (1.0, 1.0, 0.83),
    "ring_step_us": (3.3, 3.3, 6.6),
    # 1 us / (1 / LL's rate - 1 / the ring's), at the rates that NCCL's tuner assumes: 87.7 and 240 GB/s, 141 and 360,
    # 282 and 720.
    "protocol_switch_kib": (135.0, 226.0, 452.0),
    # Measured on Hopper, and assumed for the others. GEMMs are on real data, which draws more power than zeros do.
    "gemm_efficiency": (0.9, 0.82, 0.75),
    "attention_efficiency": (0.75, 0.75, 0.62),
    # Medians in traces of four A100s and of four H100s. Blackwell is assumed to be as Hopper.
    "kernel_gap_us": (1.1, 1.5, 1.5),
    "rank_wait_us": (15.0, 18.0, 18.0),
}
_AMPERE, _HOPPER, _BLACKWELL = ({key: row[at] for key, row in _BY_GENERATION.items()} for at in range(3))
_NO_SWITCH: DataSheet = {"nvlink_switch": False, "nvlink_reduction": False}


def _host_link(to_gpu: float, to_host: float, duplex: float) -> DataSheet:
    return {"host_gb_per_s": to_gpu, "to_host_gb_per_s": to_host, "host_duplex_efficiency": duplex}


# Rates are those measured with all GPUs of a node copying, over the default `host_efficiency` of 0.8. The comments give
# the measured GB/s to the GPU and to the host, one way and then both ways at once.
_PCIE_3 = _host_link(16.0, 0.0, 0.7)  # assumed: half of PCIe 4
_PCIE_4 = _host_link(32.0, 0.0, 0.7)  # A100: 25, 25; 11, 24
_PCIE_5 = _host_link(64.0, 56.0, 0.57)  # H800: 55, 45; 33, 24
_GH200_HOST = _host_link(520.0, 212.0, 0.5)  # 416, 170; both ways are assumed to be as on the GB300
_GB200_HOST = _host_link(220.0, 0.0, 0.47)  # 169, 182; 83, 82
_GB300_HOST = _host_link(225.0, 0.0, 0.5)  # 178, 184; 91, 91


def _sheet(generation: DataSheet, *figures: float) -> DataSheet:
    named = zip(_SHEET_COLUMNS, figures, strict=True)
    return generation | {key: figure if key == "multiprocessors" else float(figure) for key, figure in named}


# Dense rates, and bandwidths in one direction. A GPU with no fp8 or tf32 has the rate of the type that it uses instead.
GPUS = {
    "V100": _sheet(_AMPERE | _PCIE_3, 32, 900, 80, 125, 125, 15.7, 15.7, 7.8, 150, 16),
    "A100": _sheet(_AMPERE | _PCIE_4, 80, 2039, 108, 312, 312, 156, 19.5, 19.5, 300, 32),
    "A100-40GB": _sheet(_AMPERE | _PCIE_4, 40, 1555, 108, 312, 312, 156, 19.5, 19.5, 300, 32),
    "A100-PCIe": _sheet(_AMPERE | _NO_SWITCH | _PCIE_4, 80, 1935, 108, 312, 312, 156, 19.5, 19.5, 0, 32),
    "A100-PCIe-40GB": _sheet(_AMPERE | _NO_SWITCH | _PCIE_4, 40, 1555, 108, 312, 312, 156, 19.5, 19.5, 0, 32),
    "A800": _sheet(_AMPERE | _PCIE_4, 80, 2039, 108, 312, 312, 156, 19.5, 19.5, 200, 32),
    "L40S": _sheet(_HOPPER | _NO_SWITCH | _PCIE_4, 48, 864, 142, 362, 733, 183, 91.6, 1.4, 0, 32),
    "H100": _sheet(_HOPPER | _PCIE_5, 80, 3350, 132, 989, 1979, 495, 67, 67, 450, 64),
    "H100-PCIe": _sheet(_HOPPER | _NO_SWITCH | _PCIE_5, 80, 2000, 114, 756, 1513, 378, 51, 51, 0, 64),
    "H800": _sheet(_HOPPER | _PCIE_5, 80, 3350, 132, 989, 1979, 495, 67, 1, 200, 64),
    "H20": _sheet(_HOPPER | _PCIE_5, 96, 4000, 78, 148, 296, 74, 44, 1, 450, 64),
    "H200": _sheet(_HOPPER | _PCIE_5, 141, 4800, 132, 989, 1979, 495, 67, 67, 450, 64),
    "GH200": _sheet(_HOPPER | _NO_SWITCH | _GH200_HOST, 96, 4000, 132, 989, 1979, 495, 67, 67, 450, 64),
    "RTXPRO6000": _sheet(_HOPPER | _NO_SWITCH | _PCIE_5, 96, 1597, 188, 500, 1000, 250, 120, 1.9, 0, 64),
    "B200": _sheet(_BLACKWELL | _PCIE_5, 180, 7700, 148, 2250, 4500, 1125, 75, 37, 900, 64),
    "B300": _sheet(_BLACKWELL | _PCIE_5, 270, 7700, 148, 2250, 4500, 1125, 75, 1.2, 900, 128),
    "GB200": _sheet(_BLACKWELL | _GB200_HOST, 186, 8000, 152, 2500, 5000, 1250, 80, 40, 900, 64),
    "GB300": _sheet(_BLACKWELL | _GB300_HOST, 279, 8000, 152, 2500, 5000, 1250, 80, 1.3, 900, 128),
}

NICS: dict[str, DataSheet] = {
    # Fitted by benchmarks/collective_accuracy.py.
    "InfiniBand": {"nic_efficiency": 0.916, "nic_latency_us": 6.8},
    "EFA": {"nic_efficiency": 0.886, "nic_latency_us": 32.0},
    "TCPXO": {"nic_efficiency": 0.907, "nic_latency_us": 43.0},
    "Slingshot": {"nic_efficiency": 0.877, "nic_latency_us": 15.0},
    # Assumed: RoCE as InfiniBand with longer headers and slower switches; TCP as sockets through the host.
    "RoCE": {"nic_efficiency": 0.905, "nic_latency_us": 8.0},
    "TCP": {"nic_efficiency": 0.4, "nic_latency_us": 60.0},
}

_NIC_SPELLINGS = (
    ("RoCE", r"ROCE|SPECTRUM|RDMAOVER"),
    ("EFA", r"EFA|ELASTICFABRIC"),
    ("TCPXO", r"TCPX|FASTRAK"),
    ("Slingshot", r"SLINGSHOT|CASSINI|CXI|^SS1[01]"),
    ("InfiniBand", r"INFINIBAND|^IB|IB$|\dG?IB|[EHNX]DR|QUANTUM"),
    ("TCP", r"TCP|SOCKET|GVNIC|^ENA$"),
    ("RoCE", r"ETH|GBE|BLUEFIELD"),  # Ethernet between GPU nodes is RoCE unless it says TCP
    ("InfiniBand", r"CONNECTX|CX\d|MELLANOX|MLX|RDMA"),
)


def gpu_named(spelling: str) -> str | None:
    """The key of GPUS for a name as people and drivers write it: `h100`, `NVIDIA A100-SXM4-40GB`, `HGX B200`."""
    words = spelling.upper()
    if re.search(r"PRO[\W_]*6000", words):
        return "RTXPRO6000"
    found = re.search(r"(G[BH]|[ABHLV])[ _-]?(\d{2,3}S(?!XM)|\d{2,3})(?!\d)", words)
    if not found:
        return None
    model = found[1] + found[2]
    card = "-PCIe" if re.search(r"PCI|NVL(?![\dI])", words) else ""
    small = "-40GB" if re.search(r"(?<!\d)40 ?G", words) else ""
    return next((name for name in (model + card + small, model + card, model + small, model) if name in GPUS), None)


def nic_named(spelling: str) -> str | None:
    """The key of NICS for a name such as `IB-NDR`, `RoCEv2` or `Slingshot-11`."""
    squeezed = re.sub(r"[\W_]+", "", spelling.upper())
    found = next((name for name, pattern in _NIC_SPELLINGS if re.search(pattern, squeezed)), None)
    return found or ("InfiniBand" if re.search(r"\bIB\b", spelling.upper()) else None)
