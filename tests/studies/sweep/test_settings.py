import math
import re

import pytest

from autoreorder import cli
from autoreorder.errors import InputError
from autoreorder.studies.sweep.settings import (
    SweepSettings,
    parse_memory_limits,
    parse_vary,
    preset_path,
    read_settings,
)
from tests.studies.sweep.support import STEP, run_in_this_process, sweep

FILE = """\
modules = ["step.hlo"]
clusters = ["aws-p5", "ours.toml"]
memory_limits = ["input", "37.5 GiB", 4e10]
effort = "low"

[vary]
gpu = ["H100", "B200"]
nic_gbit_per_gpu = [100, 400]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "study.toml").write_bytes(text.encode(encoding))
        return read_settings(str(tmp_path / "study.toml"))

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FILE, "utf-8"),
        (FILE, "utf-8-sig"),
        (FILE.replace("\n", "  \r\n"), "utf-16"),
        (f"Try this:\n```toml\n{FILE}```\nThanks!\n", "utf-8"),
        (f"Our sweep for March\n\n{FILE}INFO 12:00:01 saved\n", "utf-8"),
        (
            FILE.replace("effort", "Effort").replace("low", "LOW").replace("vary", "VARY").replace("H100", "h100"),
            "utf-8",
        ),
        (FILE.replace('modules = ["step.hlo"]', 'module = "step.hlo"').replace("_", "-"), "utf-8"),
        (re.sub('"(.*?)"', "\u201c\\1\u201d", FILE), "cp1252"),
    ],
)
def test_files_as_people_save_them(read, tmp_path, text, encoding):
    settings = read(text, encoding)
    assert settings.options == {"effort": "low"}
    assert (
        settings.model_dump(include=set(SweepSettings.model_fields))
        == SweepSettings(
            modules=(str(tmp_path / "step.hlo"),),
            clusters=("aws-p5", str(tmp_path / "ours.toml")),
            memory_limits=("input", "37.5 GiB", "40000000000"),
            vary={"gpu": ("H100", "B200"), "nic_gbit_per_gpu": (100, 400)},
        ).model_dump()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("efort = 'low'", ":1: efort: not a key of a sweep file; did you mean effort?"),
        ("effort = 'some'", ":1: effort: must be one of low, normal, high, not 'some'"),
        ("rewrite = 'some'", ":1: rewrite: 'some' is none of none, all"),
        ("rewrite = 5", ":1: rewrite: must be a word or a list of words, not 5"),
        ("ignore_groups = 'no'", ":1: ignore_groups: must be true or false"),
        ("effort: low\nmodules = ['a']", ":1: not valid TOML: Expected '='"),
        ("oversubscription = [1, 2]", "a key of a cluster belongs under [vary]"),
        ("[vary]\neffort = 'low'", ":2: effort is no key of a cluster"),
        ("[vary]\noversubscription = []", ":2: oversubscription has no values"),
        ("[vary]\ngpu = ['H100']\noversubscription: [1, 2]", ":3: not valid TOML"),
        ("[vary]\nnic_gbit = [1]", "did you mean nic_gbit_per_gpu?"),
        ("[vary]\nnic_gbit_per_gpu = [-1]", ":2: nic_gbit_per_gpu: "),
        ("module = 'a'\nmodules = ['b']", ":2: modules is given twice"),
        ('modules = ["dumps\\new.hlo"]', "in a path, write / for \\"),
        ("memory_limits = ['37,5GB']", "a comma could be a decimal point"),
        ("format_version = 2", "format_version: 2 is newer than 1"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize("flag", ["oversubscription=1,2.5", "Oversubscription = 1; 2.5", "oversubscription=1,2.5,1,"])
def test_vary(flag):
    assert parse_vary([flag]) == {"oversubscription": (1, 2.5)}


def test_equal_memory_limits_count_once():
    assert parse_memory_limits(["Input,40GB", "4e10", "none"]) == ("input", "40GB", "none")


@pytest.mark.parametrize(("name", "count"), [("network", 24), ("gpus", 24), ("nvlink", 16)])
def test_presets(name, count):
    assert math.prod(map(len, read_settings(preset_path(name)).vary.values())) == count


def test_flags_replace_what_the_file_says(read, tmp_path, monkeypatch):
    run_in_this_process(monkeypatch)
    STEP.save(tmp_path)
    read(FILE)
    flags = "--cluster dgx-h100 --vary gpu=H200 --memory-limit none"
    rows = sweep(tmp_path / "rows.csv", tmp_path / "study.toml", *flags.split())
    assert [tuple(row.values())[:5] for row in rows] == [
        ("step.hlo", "dgx-h100", "H200", nic, "none") for nic in ("100", "400")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "a sweep needs a module"),
        ("missing.hlo", "missing.hlo: cannot be read"),
        ("step.hlo --vary gpu", "write KEY=V1,V2"),
        ("step.hlo --vary nic_gbit_per_gpu=1,000", "write 1000 and not 1,000"),
        ("step.hlo --vary gpu=H100 --vary GPU=B200", "gpu is varied twice"),
        ("step.hlo --vary nodes=2,4", "a dump fixes the device count"),
        ("step.hlo --preset fast", "they are gpus, network, nvlink"),
        ("step.hlo step.hlo --profile step.pbtxt", "one profile for each module"),
        ("step.hlo --workers 2 --scheduler 127.0.0.1:0", "give only one"),
        ("step.hlo --report step.hlo", "the command also reads or writes it"),
        ("step.hlo a.toml b.toml", "A cluster file goes after --cluster"),
    ],
)
def test_bad_flags_leave_nothing_behind(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    STEP.save(tmp_path)
    assert cli.run(["sweep", *flags.split(), "-o", "rows.csv"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("rows*"))


def test_a_last_key_behind_a_bullet_is_not_taken_for_a_log_line(read):
    with pytest.raises(InputError, match=r"study\.toml:2: not valid TOML"):
        read('modules = ["step.hlo"]\n- effort = "low"')
