"""A tune's page, in a browser."""

import pytest

from tests.report.screen import cut_or_overprinted, focused, is_in_window, scrolled_to_its_end, tab_to, texts
from tests.studies.tune.support import GATHERS, HOSTILE, REMAT, STEP, Formula, priced, tune

POLICIES = [*"abcdefg", HOSTILE]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Eight policies, of which the first is best. A batch of 4 needs 1,200 bytes, and so does not fit."""

    def price(knobs, _flags):
        us, size = 200 + POLICIES.index(knobs["remat"]), 300 * knobs["batch"]
        return priced(us + 100, us, size, size, record={"module": "jit_step", "remat": REMAT})

    output = tmp_path_factory.mktemp("tune") / "rows.csv"
    with pytest.MonkeyPatch.context() as patch:
        Formula(patch, price)
        tune(output, STEP, "--vary", f"remat={','.join(POLICIES)}", "--vary", "batch=1,2,4", "--flag", f"{GATHERS}=0")
    return output.with_suffix(".html").as_uri()


def test_every_line_is_drawn_and_every_label_whole(page, width, tuned):
    page.goto(tuned)
    keys = texts(page, ".column:has(.chart) .legend span")
    assert [each for each in keys if each.startswith("remat")] == [f"remat={each}" for each in POLICIES]
    assert "1,200,000" in page.locator(".chart text").all_text_contents()
    assert cut_or_overprinted(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
    cell = scrolled_to_its_end(page, ".scroll")
    assert (cell.inner_text(), is_in_window(cell)) == ("a · 2" if width < 1280 else "a", True)


def test_keys_reach_the_commands_and_copy_them(page, width, tuned):
    page.goto(tuned)
    tab_to(page, "Copy")
    tab_to(page, "Copy")
    page.keyboard.press("Enter")
    page.wait_for_selector("button:text('Copied')")
    assert (focused(page), is_in_window(page.locator("button:focus"))) == ("Copied", True)
    page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    page.keyboard.press("Control+v")
    pasted = page.input_value("textarea").splitlines()
    assert pasted[0] == "# With autoreorder: dgx-h100, nodes=1, remat=a, batch=2"
    assert pasted[-1].startswith("autoreorder run --cluster dgx-h100 ")


def test_it_shows_memory_against_its_limit_the_policies_and_what_is_stored(page, tuned):
    page.goto(tuned)
    assert "That is 50.0% more tokens a second" in page.inner_text(".verdict")  # 300 / 200
    assert "Its speed is only simulated" in page.inner_text(".verdict")
    memory = page.locator(".column:has(h3:text('Temporaries'))")
    assert memory.locator(".number").first.inner_text() == "600 B of 1.00 kB"
    assert memory.locator(".lengths .limit").count() == 16
    assert page.locator(".column:has(h3:text('for each remat')) .lengths").count() == 8
    stored = texts(page, "section:has(h2:text('stores')) tbody tr")[0].split("\t")
    assert stored == [HOSTILE, "stored on the GPU", "3.00 GB", "saves 5.00 ms", "model.py:7"]
    assert page.locator("img").count() == 0
