"""Damaged input is refused with our error, or gives finite times. Long run: `python -m tests.durations.test_fuzz N`."""

import math
import random
import re
import sys
import tempfile
from pathlib import Path

import pytest

from autoreorder import files
from autoreorder.durations.profile import format_profile, read_profile
from autoreorder.errors import InputError
from autoreorder.hlo.text_reader import parse_module
from cost_models import CostModelError, collective_cost, load_cluster
from cost_models.calibration import predicted_us, with_corrections
from cost_models.measurement_files import parse_measurements
from cost_models.prediction import predict, recognized
from cost_models.tables import parse_table
from tests.cost_models.samples import CLUSTER, TABLE, nccl_json, nccl_log
from tests.durations.samples import DUMPS, GPU, priced
from tests.durations.traces import binary_profile, metadata_plane, plane, xspace
from tests.hlo.mutation import mutate_text


def cluster_times(path):
    return [collective_cost(load_cluster(path), "all-reduce", 2e6, ranks).time_us for ranks in (8, 64)]


def table_times(path):
    return predict(recognized(parse_table(files.read_text(path), "t", ["gpu"]))[0])


def measured_times(path):
    rows, _ = parse_measurements(files.read_text(path), "input", GPU)
    return predicted_us(with_corrections(GPU, rows), rows)


def profile_times(path):
    return [us for recording in read_profile(path).recordings for us in recording.costs_us.values()]


def module_times(path):
    pricer, durations = priced(parse_module(files.read_text(path)))
    return [*durations.values(), len(pricer.warnings)]


def dump(name):
    return re.sub(r", metadata=\{[^}]*\}", "", files.read_text(DUMPS / f"{name}.txt.xz"))


TRACE = xspace(metadata_plane("m", "s", "a"), plane("/device:GPU:0", [("m", "a", "k", 1, 5), ("m", "b", "k", None, 6)]))
CASES = {
    "cluster": (cluster_times, CLUSTER),
    "table": (table_times, TABLE),
    "measured table": (measured_times, TABLE.replace(",", ";")),
    "log": (measured_times, nccl_log(per_node=2)),
    "JSON log": (measured_times, nccl_json()),
    "bare log": (measured_times, nccl_log(banner=False, rank_list=False)),
    "text profile": (profile_times, format_profile({"a": 1.5, "fp::b": 2, "c": 3})),
    "binary profile": (profile_times, binary_profile(a=1.5, b=2)),
    "trace": (profile_times, TRACE),
    **{name: (module_times, dump(name)) for name in ("jax0.6.2_gpu_conv", "jax0.6.2_gpu_fft", "jax0.6.2_gpu_misc")},
}


def damaged(sample, chance):
    if isinstance(sample, str) and chance.random() < 0.7:
        return mutate_text(sample, chance).encode()
    data = bytearray(sample.encode() if isinstance(sample, str) else sample)
    for _ in range(chance.randint(1, 3)):
        data[chance.randrange(len(data))] = chance.choice([*b"0189.-e,\n\xff", chance.randrange(256)])
    return bytes(data[: chance.choice([None, None, chance.randrange(len(data))])])


@pytest.mark.parametrize("seeds", [range(60)], ids=["quick"])
@pytest.mark.parametrize("name", CASES)
def test_damage(name, tmp_path, seeds):
    read, sample = CASES[name]
    path, accepted = tmp_path / "input", 0
    path.write_bytes(sample.encode() if isinstance(sample, str) else sample)
    assert any(read(path))
    for seed in seeds:
        path.write_bytes(damaged(sample, random.Random(seed)))
        try:
            assert all(0 <= us < math.inf for us in read(path)), seed
            accepted += 1
        except (InputError, CostModelError):
            pass
        except Exception as error:
            raise AssertionError(f"{name}, seed {seed}") from error
    assert 0 < accepted < len(seeds), "some damage is harmless, and some is not"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            test_damage(case, Path(folder), range(int(sys.argv[1])))
