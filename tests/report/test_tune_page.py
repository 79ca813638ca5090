"""A tune's page, in a browser."""

from tests.studies.tune.support import GATHERS, STEP, Formula, priced, tune

HOSTILE = "<img src=x onerror=alert`1`>"


def test_the_answer_stands_first_and_lines_join_only_numbers(page, tmp_path, monkeypatch):
    pool = Formula(monkeypatch, lambda knobs, _: priced(300 + len(knobs["remat"]), 200 + len(knobs["remat"])))
    usual = pool.lowering
    pool.lowering = lambda knobs: usual(knobs) | ({"error": HOSTILE} if knobs["batch"] == 4 else {})
    knobs = "--vary", f"remat=dots,{HOSTILE}", "--vary", "batch=1,2,4"
    tune(tmp_path / "rows.csv", STEP, *knobs, "--flag", f"{GATHERS}=0")
    page.goto((tmp_path / "rows.html").as_uri())

    assert "49.0% more tokens a second" in page.inner_text(".verdict")  # 304 / 204
    commands, chart = page.locator(".commands").last, page.locator("svg.chart")
    assert commands.inner_text().startswith("# With autoreorder: nodes=1 remat=dots batch=2\nexport XLA_FLAGS=")
    assert commands.bounding_box()["y"] < page.locator(".bars").bounding_box()["y"] < chart.bounding_box()["y"]
    assert chart.get_attribute("aria-label") == "Tokens a second against batch"
    assert chart.locator(".solid, .dashed").count() == 4  # two policies, in two orders
    assert HOSTILE in page.inner_text(".bars")
    assert page.locator("img").count() == 0

    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
