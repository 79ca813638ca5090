"""Names from a user's files are never markup, a formula or a command to the terminal."""

import csv
import json
from dataclasses import replace

import pytest

from autoreorder import api, cli
from tests import tiny
from tests.report.explain import samples
from tests.report.explain.samples import printed
from tests.report.screen import hint, search, texts
from tests.studies.sweep.support import run_in_this_process

MARKUP, FORMULA, ESCAPE = "</script><b>", "=1+1", "\x1b[2J"


@pytest.fixture
def named(tmp_path, monkeypatch):
    """No reader accepts such an instruction, so it is renamed after reading. The other names come from files."""

    def named(name):
        quoted = name.replace("\x1b", "\\033")
        entry = samples.POOR_ORDER.entry.replace("lib/model.py", quoted).replace("jit(step)/shuffle", quoted)
        sample = samples.Sample(entry, {quoted: 10, "side": 10, "join": 1})
        module = tiny.module(entry)
        renamed = [
            each.edited(
                name=name if each.name == "move" else each.name,
                operands=tuple(name if o == "move" else o for o in each.operands),
            )
            for each in module.entry.instructions
        ]
        computations = {"main": replace(module.entry, instructions=tuple(renamed))}
        monkeypatch.setattr(api, "load", lambda _: replace(module, name=name, computations=computations))
        (cluster := tmp_path / "ours.toml").write_text(f'extends = "dgx-h100"\nname = {json.dumps(name)}')
        return *sample.save(tmp_path), "--cluster", cluster

    return named


def assert_no_markup(page):
    assert page.evaluate("document.querySelectorAll('b').length") == 0


@pytest.mark.parametrize("name", [MARKUP, FORMULA, "<!--<script>"])
def test_in_the_page(page, named, tmp_path, capsys, name):
    printed(capsys, "analyze", *named(name), "--report", tmp_path / "step.html")
    page.goto((tmp_path / "step.html").as_uri())
    assert page.evaluate("document.title") == f"{name} · autoreorder"
    assert texts(page, "h1") == texts(page, "#waits button") == [name]
    assert texts(page, "header p")[0].startswith(f"2 GPUs of {name}, ")
    assert {f"Waiting for {name}", f"{name}:7"} < set(hint(page, "waiting", 5))
    search(page, name)
    page.keyboard.press("Enter")
    assert f"{name}:7" in texts(page, "#chosen div")
    assert texts(page, "#buffers button") == [name]
    assert_no_markup(page)


@pytest.mark.parametrize(("name", "shown"), [(MARKUP, MARKUP), (FORMULA, FORMULA), (ESCAPE, "\\x1b[2J")])
def test_in_the_terminal(named, capsys, name, shown):
    text = printed(capsys, "analyze", *named(name))
    assert text.startswith(f"{shown}: 2 GPUs of {shown}, ")
    assert f"10.0 us   {shown}\n" in text
    assert f"from {shown}:7\n" in text
    assert "\x1b" not in text


def test_a_reader_refuses_such_an_instruction(tmp_path, capsys):
    sample = samples.CHAIN._replace(entry=samples.CHAIN.entry.replace("move", MARKUP))
    assert cli.run(["analyze", *sample.save(tmp_path)]) == 2
    assert "step.hlo:6: " in capsys.readouterr().err


@pytest.fixture
def swept(tmp_path, monkeypatch, capsys):
    """Two files named `script><b>`, so that a label needs its folder, `<`. Returns what the sweep printed."""
    run_in_this_process(monkeypatch)
    monkeypatch.chdir(tmp_path)
    paths = [tmp_path / MARKUP, tmp_path / FORMULA / "script><b>"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(tiny.text(samples.POOR_ORDER.entry))
    for name, file in ((FORMULA, "a.toml"), (f"@{MARKUP};{FORMULA}", "b.toml")):
        (tmp_path / file).write_text(f'extends = "dgx-h100"\nname = "{name}"')
    clusters = "--cluster", "a.toml", "--cluster", "b.toml"
    return printed(capsys, "sweep", *paths, *clusters, "--memory-limit", "input,1B", "-o", "rows.csv")


def test_in_a_sweeps_csv_and_table(swept, tmp_path):
    text = (tmp_path / "rows.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    assert {row["module"] for row in rows} == {MARKUP, f"'{FORMULA}/script><b>"}
    assert {row["cluster"] for row in rows} == {f"'{FORMULA}", f"'@{MARKUP};{FORMULA}"}
    assert f'"\'@{MARKUP};{FORMULA}"' in text  # quoted, for spreadsheets that part cells at semicolons
    assert swept.splitlines()[1].split()[:2] == [MARKUP, FORMULA]


def test_in_a_sweeps_page(page, swept, tmp_path):
    page.goto((tmp_path / "rows.html").as_uri())
    assert {MARKUP, FORMULA} < set(texts(page, "td"))
    assert MARKUP in texts(page, ".bars div")[0]
    assert texts(page, ".notices p")[0].startswith(
        f"{MARKUP}, {FORMULA}, memory_limit=1B and 3 more: script><b>: no order"
    )
    assert_no_markup(page)
