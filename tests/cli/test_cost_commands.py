import csv
import io

import pytest

from autoreorder.cli.cost_commands import calibrate, clusters, predict
from autoreorder.errors import InputError
from cost_models import CostModelError, collective_cost, load_cluster
from tests.cost_models.samples import TABLE, TIMES_US, nccl_log


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def predictions(capsys):
    out, err = capsys.readouterr()
    return [float(row["predicted_us"]) for row in csv.DictReader(io.StringIO(out))], err


def test_clusters_lists_presets_and_prints_one_as_a_file(capsys, write):
    clusters()
    assert "gb200-nvl72 72 x GB200 NVLink 900 GB/s InfiniBand 400 Gbit/s" in " ".join(capsys.readouterr().out.split())
    clusters("aws-p5")
    assert load_cluster(write("copy.toml", capsys.readouterr().out)) == load_cluster("aws-p5")


def test_calibrate_writes_a_cluster_that_reproduces_the_log(capsys, write, tmp_path):
    calibrate(write("run.log", nccl_log()), cluster="dgx-h100", output=tmp_path / "ours.toml")
    fitted = load_cluster(tmp_path / "ours.toml")
    assert fitted.name == "ours"
    assert {size: collective_cost(fitted, "all-reduce", size, 16).time_us for size in TIMES_US} == pytest.approx(
        TIMES_US, rel=1e-3
    )
    out = capsys.readouterr().out
    assert "3 rows of all-reduce on 2 x 8 GPUs" in out
    assert "error before: median" in out
    assert "error after: median 0.0%" in out


def test_calibrate_takes_the_rows_of_its_own_hardware(capsys, write, tmp_path):
    calibrate(write("t.csv", TABLE), cluster="aws-p5", output=tmp_path / "ours.toml")
    assert "2 rows are left out" in capsys.readouterr().err
    assert [each.op for each in load_cluster(tmp_path / "ours.toml").corrections] == ["all-gather"]


def test_calibrate_doubts_a_log_that_beats_the_links(capsys, write, tmp_path):
    calibrate(write("run.log", nccl_log()), cluster="aws-p4de", output=tmp_path / "ours.toml")
    err = capsys.readouterr().err
    assert "measured on H100, which differs from aws-p4de" in err
    assert "1 of the rows beat what the links of aws-p4de allow" in err


def test_calibrate_writes_nothing_from_bad_input(write, tmp_path):
    good = write("run.log", nccl_log())
    with pytest.raises(CostModelError, match=r"bad\.log: neither"):
        calibrate(good, write("bad.log", "hello"), cluster="dgx-h100", output=tmp_path / "ours.toml")
    with pytest.raises(InputError, match="also reads or writes it"):
        calibrate(good, cluster="dgx-h100", output=tmp_path / "run.log")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["bad.log", "run.log"]


def test_predict_agrees_with_the_library(capsys, write):
    predict(write("t.csv", TABLE))
    cases = [("all-gather", 1 << 20, 8), ("all-reduce", 1 << 30, 16), ("collective-permute", 1 << 22, 16)]
    times_us, err = predictions(capsys)
    assert times_us == pytest.approx([collective_cost(load_cluster(), *case).time_us for case in cases], abs=1e-3)
    assert err.startswith("error of the prediction: median")


def test_predict_calibrates_only_on_the_same_hardware(capsys, write):
    cases = write("t.csv", TABLE.replace("H100", "NVIDIA H100 SXM").replace("IB-NDR", "InfiniBand"))
    predict(cases, calibrate_on=write("same.csv", TABLE))
    assert predictions(capsys)[0] == pytest.approx([17.5, 4500.25, 130], rel=1e-3)
    predict(cases)
    uncalibrated, _ = predictions(capsys)
    predict(cases, calibrate_on=write("other.csv", TABLE.replace("H100", "A100")))
    times_us, err = predictions(capsys)
    assert times_us == uncalibrated
    assert "no row was measured on H100 InfiniBand" in err


def test_predict_keeps_other_columns_as_text(capsys, write):
    predict(write("t.csv", "gpu,nodes,ranks,op,bytes,@note,offset,predicted_us\nZ9,1,2,all-reduce,8,=1+1,-2,0\n"))
    out, err = capsys.readouterr()
    assert out.startswith("gpu,nodes,ranks,op,bytes,'@note,offset,predicted_us\nZ9,1,2,all-reduce,8,'=1+1,-2,7.2")
    assert "t.csv:2: gpu: 'Z9' is not one of" in err


def test_predict_needs_a_network_between_nodes(capsys, write):
    with pytest.raises(CostModelError, match=r"t\.csv:3: a group on 2 nodes needs `nic`"):
        predict(write("t.csv", TABLE.replace("IB-NDR,400", "none,0")))
    assert capsys.readouterr().out == ""
