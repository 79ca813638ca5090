"""The pages in a browser, under a real mouse and keyboard."""

import pytest

from tests.explain import samples
from tests.explain.samples import printed

RED, WASH = [229, 56, 59], [244, 246, 249]  # a wait, and an empty lane


@pytest.fixture
def show(browser, tmp_path, capsys):
    def show(command, sample, *flags):
        page = tmp_path / "step.html"
        printed(capsys, command, *sample.save(tmp_path), "--report", page, *flags)
        browser.open(page)
        assert browser.requests == [page.as_uri()]

    yield show
    assert browser.faults == []


def point(browser, lane, us, order=0):
    """Where in the window a moment is drawn, near the top of its lane."""
    return browser.evaluate(
        f"{{ const row = view.rows.filter((each) => each.name === '{lane}')[{order}];"
        f"const box = canvas.getBoundingClientRect(); [box.x + toX({us * 1000}), box.y + row.top + 3] }}"
    )


def colour(browser, *place):
    x, y = point(browser, *place)
    script = (
        f"{{ const box = canvas.getBoundingClientRect(); [...pen.getImageData({x} - box.x, {y} - box.y, 1, 1).data] }}"
    )
    return browser.evaluate(script)[:3]


def hint(browser, *place):
    browser.mouse("Moved", *point(browser, *place))
    return browser.texts("#tip div")


def shown_us(browser):
    return pytest.approx([ns / 1000 for ns in browser.evaluate("[view.from, view.to]")], abs=0.05)


def test_before_and_after_have_their_lanes_waits_and_memory(browser, show):
    show("optimize", samples.POOR_ORDER)
    lanes = ["compute", "network", "memory"]
    assert browser.evaluate("view.rows.map((row) => row.title ?? row.name)") == ["Before", *lanes, "After", *lanes]
    assert colour(browser, "compute", 5) == RED
    assert colour(browser, "compute", 5, 1) not in (RED, WASH)
    assert colour(browser, "compute", 15, 1) == WASH
    assert hint(browser, "memory", 5) == ["1.00 kB of temporaries"]
    assert hint(browser, "memory", 5, 1) == ["2.00 kB of temporaries"]
    assert browser.evaluate("data.limit") == 2000


def test_hover_explains_a_wait(browser, show):
    show("analyze", samples.POOR_ORDER)
    assert hint(browser, "compute", 5) == [
        "Waiting for move",
        "10.0 us, from 0 us",
        "poor order: side could run beside it",
        "all-to-all: 1.00 kB, 1 group of 2, inside a node, limited by latency",
        "lib/model.py:7",
        "jit(step)/shuffle",
    ]
    assert hint(browser, "compute", 15)[:2] == ["side", "10.0 us, from 10 us"]
    assert hint(browser, "network", 15) == []


def test_zoom_and_pan(browser, show):
    show("analyze", samples.POOR_ORDER)
    browser.click("#zoom-in")
    assert shown_us(browser) == [5.25, 15.75]
    (x, y), (to_x, _) = point(browser, "compute", 10), point(browser, "compute", 8)
    browser.mouse("Pressed", x, y, button="left", clickCount=1)
    browser.mouse("Moved", to_x, y, button="left")
    browser.mouse("Released", to_x, y, button="left")
    assert shown_us(browser) == [7.25, 17.75]
    browser.click("#fit")
    assert browser.texts("#span") == ["21.0 us shown"]
    browser.evaluate("void (wheeled = new Promise((done) => addEventListener('wheel', () => done())))")
    browser.mouse("Wheel", *point(browser, "compute", 7), deltaX=0, deltaY=-277)  # a half, around the pointer
    browser.evaluate("wheeled")
    assert shown_us(browser) == [3.5, 14]


def test_a_click_opens_a_loop(browser, show):
    show("analyze", samples.LOOP)
    assert hint(browser, "compute", 30)[-1] == "Runs its body 5 times. Click to open it."
    browser.click_at(*point(browser, "compute", 30))
    assert browser.texts("#span") == ["11.0 us shown"]
    assert hint(browser, "compute", 2)[0] == "Waiting for inner"
    browser.click("#up")
    assert browser.texts("#span") == ["67.0 us shown"]


def test_search_filters_the_waits_and_reaches_into_loops(browser, show):
    show("analyze", samples.LOOP)
    browser.type("#search", "INNER")
    assert browser.texts("#matches, #wait-count") == ["1 found", "1 matching, 20.0 us each step"]
    browser.press_enter()
    assert browser.evaluate("[data.regions[view.region].name, view.chosen.name]") == ["layer", "inner"]


def test_the_table_of_waits_has_both_orders_and_leads_to_the_timeline(browser, show):
    show("optimize", samples.LOOP)
    assert browser.texts("#waits td:first-child") == ["10.0 us"]
    browser.click("#orders button")
    assert browser.texts("#waits td:first-child") == ["20.0 us", "10.0 us"]
    browser.click("#waits tbody tr")
    assert browser.evaluate("view.chosen.name") == "inner"


def test_the_frontier_is_plotted(browser, show):
    show("optimize", samples.MEMORY, "--frontier")
    assert len(browser.texts(".chart circle")) == 3  # two points and the input


def test_a_module_that_launches_nothing(browser, show):
    show("optimize", samples.Sample("ROOT p = A parameter(0)", {"p": 0}))
    assert browser.texts("#wait-count") == ["0 in all, 0.0 us each step"]


def test_a_real_dump(browser, tmp_path, capsys):
    page = tmp_path / "step.html"
    waits = samples.printed_json(capsys, "analyze", samples.REAL_DUMP, "--report", page)["waits"]
    assert page.stat().st_size < 500_000  # for 3,000 instructions, so that 18,000 stay under 3 MB
    browser.open(page)
    assert browser.texts("#waits td:nth-child(3)") == [wait["name"] for wait in waits[:12]]
    browser.click("#more")
    assert len(browser.texts("#waits tbody tr")) == 48
    assert browser.faults == []
