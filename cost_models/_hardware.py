"""The figures that the name of a GPU or of a network stands for. docs/clusters.md gives their sources."""

from __future__ import annotations

import re

Figures = dict[str, float | int | bool]

_SHEET_COLUMNS = (
    "memory_gib", "hbm_gb_per_s", "multiprocessors", "bf16_tflops", "fp8_tflops", "tf32_tflops", "fp32_tflops",
    "fp64_tflops", "nvlink_gb_per_s", "pcie_gb_per_s", "host_gb_per_s",
)  # fmt: skip

# What a generation reaches of its data sheet, and whether its NVSwitch can reduce.
_AMPERE: Figures = {
    "nvlink_switch": True, "nvlink_reduction": False, "collective_launch_us": 12.0, "nic_ring_efficiency": 1.0,
    "gemm_efficiency": 0.85, "attention_efficiency": 0.65,
}  # fmt: skip
_HOPPER: Figures = _AMPERE | {"nvlink_reduction": True, "collective_launch_us": 6.0, "gemm_efficiency": 0.82}
_BLACKWELL: Figures = _HOPPER | {
    "collective_launch_us": 9.0, "nic_ring_efficiency": 0.85, "gemm_efficiency": 0.72, "attention_efficiency": 0.55,
}  # fmt: skip
_NO_SWITCH: Figures = {"nvlink_switch": False, "nvlink_reduction": False}


def _sheet(generation: Figures, *figures: float) -> Figures:
    named = zip(_SHEET_COLUMNS, figures, strict=True)
    return generation | {key: figure if key == "multiprocessors" else float(figure) for key, figure in named}


# Dense rates, and bandwidths in one direction. A GPU with no fp8 or tf32 has the rate of the type that it uses instead.
GPUS = {
    "V100": _sheet(_AMPERE, 32, 900, 80, 125, 125, 15.7, 15.7, 7.8, 150, 16, 16),
    "A100": _sheet(_AMPERE, 80, 2039, 108, 312, 312, 156, 19.5, 19.5, 300, 32, 32),
    "A100-40GB": _sheet(_AMPERE, 40, 1555, 108, 312, 312, 156, 19.5, 19.5, 300, 32, 32),
    "A100-PCIe": _sheet(_AMPERE | _NO_SWITCH, 80, 1935, 108, 312, 312, 156, 19.5, 19.5, 0, 32, 32),
    "A100-PCIe-40GB": _sheet(_AMPERE | _NO_SWITCH, 40, 1555, 108, 312, 312, 156, 19.5, 19.5, 0, 32, 32),
    "A800": _sheet(_AMPERE, 80, 2039, 108, 312, 312, 156, 19.5, 19.5, 200, 32, 32),
    "L40S": _sheet(_HOPPER | _NO_SWITCH, 48, 864, 142, 362, 733, 183, 91.6, 1.4, 0, 32, 32),
    "H100": _sheet(_HOPPER, 80, 3350, 132, 989, 1979, 495, 67, 67, 450, 64, 64),
    "H100-PCIe": _sheet(_HOPPER | _NO_SWITCH, 80, 2000, 114, 756, 1513, 378, 51, 51, 0, 64, 64),
    "H800": _sheet(_HOPPER, 80, 3350, 132, 989, 1979, 495, 67, 1, 200, 64, 64),
    "H20": _sheet(_HOPPER, 96, 4000, 78, 148, 296, 74, 44, 1, 450, 64, 64),
    "H200": _sheet(_HOPPER, 141, 4800, 132, 989, 1979, 495, 67, 67, 450, 64, 64),
    "GH200": _sheet(_HOPPER | _NO_SWITCH, 96, 4000, 132, 989, 1979, 495, 67, 67, 450, 64, 450),
    "RTXPRO6000": _sheet(_HOPPER | _NO_SWITCH, 96, 1597, 188, 500, 1000, 250, 120, 1.9, 0, 64, 64),
    "B200": _sheet(_BLACKWELL, 180, 7700, 148, 2250, 4500, 1125, 75, 37, 900, 64, 64),
    "B300": _sheet(_BLACKWELL, 270, 7700, 148, 2250, 4500, 1125, 75, 1.2, 900, 128, 64),
    "GB200": _sheet(_BLACKWELL, 186, 8000, 152, 2500, 5000, 1250, 80, 40, 900, 64, 450),
    "GB300": _sheet(_BLACKWELL, 279, 8000, 152, 2500, 5000, 1250, 80, 1.3, 900, 128, 450),
}

NICS: dict[str, Figures] = {
    "InfiniBand": {"nic_efficiency": 0.95, "nic_latency_us": 5.0},
    "RoCE": {"nic_efficiency": 0.93, "nic_latency_us": 6.0},
    "EFA": {"nic_efficiency": 0.85, "nic_latency_us": 20.0},
    "TCPXO": {"nic_efficiency": 0.93, "nic_latency_us": 25.0},
    "Slingshot": {"nic_efficiency": 0.85, "nic_latency_us": 12.0},
    "TCP": {"nic_efficiency": 0.4, "nic_latency_us": 50.0},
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
