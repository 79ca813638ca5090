import gzip
import lzma
import pickle
import sys

import pytest

from autoreorder.durations.profile import format_profile, read_profile
from autoreorder.errors import InputError
from tests.durations.traces import binary_profile, plane, xspace

TEXT = 'costs { name: "a" cost_us: 1.5 }\ncosts { name: "b" cost_us: 20.0 }\n'
COSTS = {"a": 1.5, "b": 20}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "p").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_profile(tmp_path / "p")

    return read


def costs(profile):
    return {recording.owner: recording.costs_us for recording in profile.recordings}


def test_what_is_written_is_read(read):
    assert format_profile(COSTS) == TEXT
    awkward = {'a"\\b': 1e-7, "c": 0}
    assert costs(pickle.loads(pickle.dumps(read(format_profile(awkward))))) == {"": awkward}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", " \r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"I0101 loaded the profile\n{TEXT}I0101 done\n",
        f"```\n{TEXT}```\n",
        TEXT.replace("costs", "Costs").replace("cost_us", "COST_US").replace("}", "};"),
        "# cost_us: 3\ncosts: {\n  cost_us: 15e-1  # first\n  name: 'a'\n}\ncosts < name: \"b\", cost_us: 20f >",
        'latencies { source: "a" target: "b" latency_us: 3 }\n' + TEXT,
        TEXT + 'costs { name: "" cost_us: 1.5 }',
        binary_profile(**COSTS),
        lzma.compress(TEXT.encode()),
        gzip.compress(binary_profile(**COSTS), mtime=0),
    ],
)
def test_profiles_as_people_save_them(read, data):
    assert costs(read(data)) == {"": COSTS}


def test_neighbouring_repeats_are_added_and_others_averaged(read):
    profile = read(TEXT + 'costs { name: "b" cost_us: 2 }\ncosts { name: "a" cost_us: 2.5 }')
    assert costs(profile) == {"": {"a": 2, "b": 22}}
    assert "2 names are repeated" in profile.warnings[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.replace("20.0", "-2"), "p:2: b: the duration -2 is negative"),
        (TEXT.replace("20.0", "nan"), "p:2: b: the duration nan is NaN"),
        (TEXT.replace("20.0", "inf"), "p:2: b: .* above the limit"),
        (TEXT.replace("20.0", "20,5"), "p:2: b: cost_us must be a number"),
        (TEXT.replace("cost_us: 20", "cost_ms: 20"), "p:2: .*cost_ms"),
        (TEXT.replace('name: "b"', ""), "p:2: an entry has no name"),
        (TEXT[:-4], "p:2: a malformed or truncated entry"),
        (TEXT + "cos", "p:3: a malformed or truncated entry"),
        (TEXT.replace("\n", "\noops\n", 1), "p:2: a malformed"),
        ("HloModule m\n", "not a profile"),
        (binary_profile(a=1, b=-1), "p: entry 2: b: .*negative"),
        (binary_profile(**COSTS)[:-3], "truncated or damaged"),
        (xspace(plane("/device:GPU:0", [("m", "a", "k", 1, -1)])), "a: .*negative"),
        (xspace(plane("/device:GPU:0", []), plane("/host:CPU", [("m", "a", "k", 1, 1)])), "no XLA kernel"),
        (xspace(plane("/device:TPU:0", [("m", "a", "k", 1, 1)])), "a TPU trace"),
    ],
)
def test_faults_are_named(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


@pytest.mark.parametrize("scopes", [(1, 1, 1, 2, 2, 2), (None,) * 6])
def test_a_trace_adds_the_kernels_of_an_execution_and_averages_executions(read, scopes):
    kernels = zip(["main", "tail", "tail"] * 2, scopes, (10, 1, 1, 20, 1, 1), strict=True)
    events = [("m", "a", *each) for each in kernels] + [("other", "a", "main", 3, 500)]
    launches = plane("/host:CPU", [("m", "a", "launch", 1, 999)])
    assert costs(read(xspace(plane("/device:GPU:0", events), launches))) == {"m": {"a": 17}, "other": {"a": 500}}


def test_devices_are_averaged(read):
    planes = [plane(f"/device:GPU:{gpu}", [("m", "a", "k", 1, us)]) for gpu, us in enumerate((10, 20))]
    assert costs(read(xspace(*planes))) == {"m": {"a": 15}}


def test_a_folder_with_one_trace(tmp_path):
    with pytest.raises(InputError, match=r"no \.xplane\.pb"):
        read_profile(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "host.xplane.pb").write_bytes(xspace(plane("/host:CPU", [("m", "a", "a", None, 4)], "worker")))
    assert costs(read_profile(tmp_path)) == {"m": {"a": 4}}


def test_a_folder_with_a_profile_for_each_fingerprint(tmp_path):
    (tmp_path / f"{'a' * 32}.pbtxt").write_text(TEXT)
    (tmp_path / f"{'b' * 32}.pb").write_bytes(binary_profile(a=7))
    assert costs(read_profile(tmp_path)) == {"a" * 32: COSTS, "b" * 32: {"a": 7}}


def test_an_archive_of_nsys_jax_names_the_extra_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "nvtx_gpu_proj_trace").mkdir()
    (tmp_path / "nvtx_gpu_proj_trace" / "trace.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"needs pyarrow; install the extra nsys: pip install '\.\[nsys\]'"):
        read_profile(tmp_path)
