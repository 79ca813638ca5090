import pytest

from cost_models import CostModelError, load_cluster
from cost_models.measurement import Hardware, Measurement
from cost_models.nccl_logs import parse_log
from cost_models.numbers import parse_bytes
from cost_models.tables import parse_table
from tests.cost_models.samples import TABLE, TIMES_US, nccl_json, nccl_log

DGX = load_cluster()


def logged(text, source="run.log", cluster=DGX, **options):
    rows, _ = parse_log(text, source, cluster, **options)
    return [(row.op, row.nodes, row.ranks, row.size_bytes, row.time_us) for row in rows]


def expected(op="all-reduce", nodes=2, ranks=16):
    return [(op, nodes, ranks, *timing) for timing in TIMES_US.items()]


def prefixed(prefix):
    return "".join(f"{prefix}{line}\n" for line in nccl_log().splitlines())


@pytest.mark.parametrize(
    "text",
    [
        nccl_log(),
        nccl_log(banner=False, old=True),
        nccl_log(banner=False, rank_list=False),
        nccl_log().upper(),
        nccl_json(),
        prefixed("[1,0]<stdout>:"),
        prefixed(" 0: "),
        prefixed("2025-01-02T03:04:05.678Z "),
        nccl_log().replace(" -1 ", " -1 host0:12:34 [0] NCCL INFO Connected all rings\nhost1:1:2 [3] NCCL INFO x\n"),
        nccl_log().replace("#  Rank 15", "..."),
        nccl_log() + "  2147483648  536870912  float  sum  -1 srun: job cancelled\n",
    ],
)
def test_logs_as_they_are_saved(text):
    assert logged(text) == expected()


def test_several_runs_in_one_log():
    text = nccl_log("reduce-scatter", 1, 4, banner=False) + "$ ./all_gather_perf -g 2\n"
    text += nccl_log("all-gather", 4, 1, banner=False, old=True)
    assert logged(text) == expected("reduce-scatter", 1, 4) + expected("all-gather", 4, 4)


def test_a_bandwidth_with_one_decimal():
    row = "1073741824 134217728 float none -1 856.71 1253.3 626.66 0"
    assert logged(row, op="all-gather") == [("all-gather", 1, 2, 1 << 30, 856.71)]


def test_a_collective_that_is_not_modelled_is_skipped():
    rows, warnings = parse_log(nccl_log() + nccl_log().replace("all_reduce", "reduce"), "run.log", DGX)
    assert (len(rows), warnings) == (3, ["run.log:43: reduce_perf is not modelled, and is skipped"])


def test_hosts_of_one_nvlink_domain_are_one_node():
    assert logged(nccl_log(nodes=4, per_node=4), cluster=load_cluster("gb200-nvl72")) == expected(nodes=1)


def test_what_a_log_does_not_show_is_asked_for():
    unnamed = nccl_log("all-to-all", banner=False)
    with pytest.raises(CostModelError, match=r"run.log:19: .*--op"):
        logged(unnamed)
    assert logged(unnamed, op="AllToAll") == logged(unnamed, "alltoall_2n.log") == expected("all-to-all")
    uncounted = nccl_log(nodes=128, rank_list=False)
    with pytest.raises(CostModelError, match="--ranks"):
        logged(uncounted)
    assert logged(uncounted, ranks=1024) == expected(nodes=128, ranks=1024)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nccl_log().replace("90.25", "-90.2"), "run.log:21: the time -90.2 is negative"),
        (nccl_log().replace("90.25", "nan"), "run.log:21: the time nan is NaN"),
        (nccl_log().replace("90.25", "9.025"), "run.log:21: .* but the row says 11.62"),
        (nccl_log().replace("90.25", "oops"), "run.log:22: the row before this one"),
        (nccl_log().replace("all_reduce", "hypercube"), "hypercube_perf is not modelled"),
        (nccl_log().replace("all_reduce", "all_gather"), "not those of all-gather on 16 ranks"),
        (nccl_json()[:-9], "run.log:1: the JSON is damaged or truncated"),
        (nccl_json().replace("results", "rows"), "it has no 'results'"),
        (nccl_json().replace("90.25", "NaN"), r"run.log: result \d: the time nan is NaN"),
        ("hello\n", "neither an nccl-tests log"),
    ],
)
def test_faults_in_logs(text, message):
    with pytest.raises(CostModelError, match=message):
        logged(text)


def test_a_table():
    row = Measurement("all-reduce", 2, 16, 1 << 30, 4500.25, "", Hardware("H100", "IB-NDR", 400))
    assert parse_table(TABLE, "t.csv").rows[1] == row


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";").replace(".", ",").replace("1048576", "1.048.576"),
        TABLE.replace(",", "\t").replace("4500.25", "4,500.25"),
        f"Timings, March\n\n{TABLE}\n,,,\nTotal,,,,,,,9,9,\nExported by a tool\n",
        TABLE.replace("time_us", "Time (\u00b5s)").replace("gpus_per_node", "GPUs per node").replace(",", ", "),
        TABLE.replace("1048576", "1 MiB").replace("1073741824", "1.073741824e9").replace("4500.25", "4.50025 ms"),
        TABLE.replace("all-gather", "AllGather").replace("collective-permute", "sendrecv_perf"),
        "".join(f"| {line.replace(',', ' | ')} |\n" for line in TABLE.splitlines()).replace("\n", "\n|---|---|\n", 1),
    ],
)
def test_tables_as_people_save_them(text):
    assert parse_table(text, "t.csv").rows == parse_table(TABLE, "t.csv").rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("17.5", "-17.5"), "t.csv:2: time_us: the time -17.5 is negative"),
        (TABLE.replace("17.5", "NaN"), "t.csv:2: time_us: the time nan is NaN"),
        (TABLE.replace("17.5", "17,5").replace(",\n", ",1x8\n"), "t.csv:2: 11 cells under a header of 10"),
        (TABLE.replace("17.5", "17,5"), "t.csv:2: group_layout"),
        (TABLE.replace(",", ";").replace("17.5", "17.500").replace(".25", ""), "t.csv:2: .*may mean 17500 or 17.5"),
        (TABLE.replace("2,8,16", "2,8,8"), "t.csv:3: nodes x gpus_per_node is 16, but ranks is 8"),
        (TABLE.replace("1048576", "1.5"), "t.csv:2: bytes"),
        (TABLE.replace("bytes", "size"), "t.csv:1: no column `bytes`"),
        (TABLE.replace("nic,", "op,"), "two columns `op`"),
        (TABLE[:-35], "t.csv:4: 7 cells"),
        (TABLE + "H10", "t.csv:5: 1 cells"),
    ],
)
def test_faults_in_tables(text, message):
    with pytest.raises(CostModelError, match=message):
        parse_table(text, "t.csv")


def test_full_width_letters_are_letters():
    assert parse_table(TABLE.replace("shift", "\uff53hift"), "t.csv").rows[2].layout == "shift"


def test_sizes():
    sizes = {"40GB": 40e9, "37.5 GiB": 37.5 * 2**30, "4e10": 4e10, "8M": 2**23, "1 024": 1024, "1,024": 1024}
    assert {text: parse_bytes(text) for text in sizes} == sizes
