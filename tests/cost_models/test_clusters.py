import json
import pickle
import subprocess
import sys

import pytest

from cost_models import CostModelError, load_cluster
from cost_models.cluster import values_of
from cost_models.cluster_files import format_cluster, preset_names
from cost_models.hardware import gpu_named, nic_named
from tests.cost_models.samples import CLUSTER


def load(tmp_path, text, name="mine.toml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return load_cluster(tmp_path / name)


def test_the_default_is_a_dgx_h100():
    cluster = load_cluster()
    assert (cluster.name, cluster.gpu, cluster.domain_gpus, cluster.nic_gbit_per_gpu) == ("dgx-h100", "H100", 8, 400)
    assert cluster.device_memory_bytes == 80 * 2**30
    assert pickle.loads(pickle.dumps(cluster)) == cluster


@pytest.mark.parametrize("name", preset_names())
def test_presets_pass_the_validation_that_they_skip(tmp_path, name):
    preset = load_cluster(name)
    assert load(tmp_path, format_cluster(preset)).to_json() == preset.to_json()


def test_presets_need_no_heavy_import():
    code = "import sys, cost_models as c; c.collective_cost(c.load_cluster(), 'all-reduce', 1, 8); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pydantic", "scipy", "numpy"} & set(imported)


def test_a_file_extends_a_file_beside_it(tmp_path):
    load(tmp_path, CLUSTER, "base.toml")
    cluster = load(tmp_path, 'extends = "base.toml"\nhbm_gb_per_s = 1000\n[custom_call_us]\nother = 2\n')
    assert (cluster.name, cluster.memory_gib, cluster.hbm_gb_per_s, cluster.nic_gbit_per_gpu) == (
        "mine",
        141,
        1000,
        200,
    )
    assert json.loads(cluster.to_json())["custom_call_us"] == {"my_kernel": 1250.5, "other": 2}
    assert load(tmp_path, format_cluster(cluster), "copy.toml") == cluster


def test_another_gpu_brings_its_figures_and_voids_corrections(tmp_path):
    cluster = load(tmp_path, CLUSTER)
    changed = cluster.with_values({"hbm_gb_per_s": "5000", "gpu": "b200"})
    assert (changed.nvlink_gb_per_s, changed.hbm_gb_per_s, changed.nic_gbit_per_gpu) == (900, 5000, 200)
    assert changed.corrections == ()
    assert cluster.with_values({"gpu": "NVIDIA H200"}) == cluster
    assert cluster.with_values(values_of(cluster) | {"custom_call_us": {}}) == cluster


@pytest.mark.parametrize(("size", "expected"), [("40GB", 40e9), ("37.5 GiB", 37.5 * 2**30), (24, 24 * 2**30)])
def test_memory_takes_units(size, expected):
    assert load_cluster().with_values({"memory_gib": size}).device_memory_bytes == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLUSTER.replace("\n", "  \r\n"), "utf-8-sig"),
        (CLUSTER, "utf-16"),
        (f"Use this:\n```toml\n{CLUSTER}```\n", "utf-8"),
        (f"Our cluster\n[12:00:01] INFO writing x=1\n{CLUSTER}Done in 3 s\n", "utf-8"),
        (CLUSTER.replace('gpu = "H200"', "GPU =\u00a0\u201ch200\u201d").replace("true", "True"), "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding=encoding) == load(tmp_path, CLUSTER)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('gpu = "H100"\nnic_gbit_per_gpus = 1', r"mine.toml:2: .*did you mean nic_gbit_per_gpu\?"),
        ('gpu = "H100"\noversubscription = 0.5\nnic_latency_us = -1', r"(?s):2: oversubscription.*:3: nic_latency_us"),
        ('gpu = "H100"\nhbm_gb_per_s = nan', ":2: hbm_gb_per_s: .*nan"),
        ('gpu = "H100"\ngpus_per_node = true', "cannot be true"),
        ('gpu = "H100"\nGPU = "A100"', "given twice"),
        ('gpu = "H100"\nnic_gbit_per_gpu 200', ":2: not valid TOML"),
        ('gpu = "H100"\n[custom_call_us]\nx = -1', "custom_call_us: x: should be greater"),
        ('extends = "dgx-h100"\nnetwork: RoCE', ":2: not valid TOML.*network: RoCE"),
        ('Bandwidth: 200 Gbit/s\nextends = "dgx-h100"', ":1: not valid TOML"),
        ('gpu = "Z1"', "'Z1' is not one of"),
        ("gpus_per_node = 4", "needs `gpu`"),
        ('format_version = 2\nnew_key = "x"', ":1: format_version: 2 is newer"),
        ('extends = "dgx-h10"', r":1: extends: dgx-h10: .*did you mean dgx-h100\?"),
        ('extends = "mine.toml"', "in a circle"),
        (CLUSTER.replace("[2.0, 8.0]", "[2.0]"), "same length"),
        (CLUSTER.replace("factors", "factor"), r"did you mean factors\?"),
        ("x = " + "[" * 5000, "nest too deeply"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(CostModelError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100sxm5", "H100"),
        ("H100-NVLink", "H100"),
        ("A100-SXM4-40GB", "A100-40GB"),
        ("A100 80GB PCIe", "A100-PCIe"),
        ("GB200 NVL72", "GB200"),
        ("HGX B200", "B200"),
        ("GH200 120GB", "GH200"),
        ("H20", "H20"),
        ("L40S", "L40S"),
        ("RTX PRO 6000", "RTXPRO6000"),
        ("MI300X", None),
    ],
)
def test_gpu_spellings(spelling, name):
    assert gpu_named(spelling) == name


def test_network_spellings():
    spellings = {
        "InfiniBand": ["IB-NDR", "infiniband", "HDR200", "8x400G IB", "ConnectX-7"],
        "RoCE": ["RoCEv2", "ConnectX-7 RoCE", "Spectrum-X", "400GbE"],
        "EFA": ["AWS EFAv2"],
        "TCPXO": ["GPUDirect-TCPXO"],
        "Slingshot": ["Slingshot-11"],
        None: ["none", "pigeon"],
    }
    assert {
        name: [each for each in listed if nic_named(each) == name] for name, listed in spellings.items()
    } == spellings


@pytest.mark.parametrize("line", ["- {}", "+{}", "`{}`", "\u200b{}", "rank0: {}", "[custom_call_us]\n{}"])
def test_a_key_that_would_not_take_effect_is_an_error(tmp_path, line):
    path = tmp_path / "c.toml"
    path.write_text('extends = "dgx-h100"\n' + line.format("nic_gbit_per_gpu = 100"), encoding="utf-8")
    with pytest.raises(CostModelError, match=r"c\.toml:2: .*nic_gbit_per_gpu"):
        load_cluster(path)
