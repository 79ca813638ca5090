"""A sweep's page, in a browser."""

import pytest

from tests.report.explain import samples
from tests.report.screen import cut_or_overprinted, is_in_window, scrolled_to_its_end, texts
from tests.studies.sweep.support import STEP, arguments, run_in_this_process, sweep


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Two modules, of which one has ten times the other's work."""
    folder = tmp_path_factory.mktemp("sweep")
    longer = STEP._replace(costs={name: 10 * us for name, us in STEP.costs.items()}).save(folder, "long")[:3]
    with pytest.MonkeyPatch.context() as patch:
        run_in_this_process(patch)
        given = arguments(folder)
        axis = "--vary", "nic_gbit_per_gpu=5,10,400,401,1600"
        sweep(folder / "rows.csv", given[0], longer[0], *given[1:], *longer[1:], *axis)
    return (folder / "rows.html").as_uri()


def test_each_module_has_its_own_answer_and_each_chart_its_key(page, width, swept):
    page.goto(swept)
    assert [each.split(": The fastest point is nic")[0] for each in texts(page, ".verdict p")] == [
        "step.hlo",
        "long.hlo",
    ]
    assert cut_or_overprinted(page) == []
    chart = page.locator(".column:has(.chart)")
    assert chart.locator(".legend span").all_inner_texts()[:4] == ["step.hlo", "long.hlo", "optimized", "input"]
    chart.scroll_into_view_if_needed()
    assert is_in_window(chart)
    assert chart.locator(".rings title").all_text_contents()[0] == "step.hlo: nic_gbit_per_gpu=400, optimized 2.10 ms"
    assert "Temporaries" in texts(page, "th")


def test_a_scrolled_table_still_names_its_rows(page, width, swept):
    page.goto(swept)
    cell = scrolled_to_its_end(page, ".scroll")
    assert (cell.inner_text(), is_in_window(cell)) == ("step.hlo · 5" if width < 1280 else "step.hlo", True)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_no_line_joins_names(page, tmp_path, capsys, monkeypatch):
    run_in_this_process(monkeypatch)
    module = samples.POOR_ORDER.save(tmp_path)[0]
    samples.printed(capsys, "sweep", module, "--vary", "gpu=A100,H100", "-o", tmp_path / "rows.csv")
    page.goto((tmp_path / "rows.html").as_uri())
    assert page.locator(".verdict").bounding_box()["y"] < page.locator(".bars").bounding_box()["y"]
    assert (page.locator(".chart").count(), page.locator(".lengths").count()) == (0, 2)
