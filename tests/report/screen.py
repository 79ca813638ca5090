"""What a user sees of a page. Only places are asked of its script; colours and texts are read off the window."""

import pytest

RED, WASH = [229, 56, 59], [244, 246, 249]  # a wait, and an empty lane

_PLACE = """([lane, us, number]) => {
  const track = tracks[number];
  const row = track.rows.find((each) => each.name === lane);
  return [Math.floor(toX(track, us * 1000)), row.top + (lane === "memory" ? row.height - 2 : 2)];
}"""


def texts(page, selector):
    return page.locator(selector).filter(visible=True).all_inner_texts()


def point(page, lane, us, track=0):
    """Where in the window a moment is drawn, at the edge of its lane."""
    canvas = page.locator("canvas").nth(track)
    canvas.scroll_into_view_if_needed()
    (x, y), box = page.evaluate(_PLACE, [lane, us, track]), canvas.bounding_box()
    return box["x"] + x, box["y"] + y


def colour(page, lane, us, track=0):
    pixel = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    return page.locator("canvas").nth(track).evaluate(pixel, page.evaluate(_PLACE, [lane, us, track]))[:3]


def hint(page, *place):
    page.mouse.move(*point(page, *place))
    return texts(page, "#tip div")


def shown_us(page, track=0):
    start, span = page.evaluate("(number) => [view.starts[number], view.span]", track)
    return pytest.approx([start / 1000, (start + span) / 1000], abs=0.05)


def chosen(page):
    """The first line of the panel under the timeline."""
    return "".join(texts(page, "#chosen div:first-child"))


def search(page, words):
    page.click("#search")
    page.keyboard.press("Control+a")
    page.keyboard.type(words)


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")


def tab_to(page, name):
    for _ in range(60):
        page.keyboard.press("Tab")
        if focused(page) == name:
            return
    raise AssertionError(f"Tab never reaches {name}")


def is_in_window(locator):
    """All of it, and nothing lies over its middle."""
    return locator.evaluate("""(each) => {
      const { left, top, right, bottom } = each.getBoundingClientRect();
      const over = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
      return left >= 0 && top >= 0 && right <= innerWidth + 1 && bottom <= innerHeight + 1 && each.contains(over);
    }""")


def cut_or_overprinted(page):
    """The labels of charts that leave their chart, touch another label or are too small to read."""
    return page.evaluate("""() => [...document.querySelectorAll(".chart")].flatMap((chart) => {
      const labels = [...chart.querySelectorAll("text")].map((e) => [e.textContent, e.getBoundingClientRect()]);
      const whole = chart.getBoundingClientRect();
      const touch = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
      const isBad = (box) => box.left < whole.left || box.right > whole.right || box.height < 10;
      return labels.filter(([, box]) => isBad(box) || labels.some(([, b]) => touch(box, b))).map(([text]) => text);
    })""")


def scrolled_to_its_end(page, selector):
    """The cell that names the first row of a table, once that is scrolled to the right as far as it goes."""
    table = page.locator(selector).last
    table.locator("tbody tr").first.scroll_into_view_if_needed()
    table.evaluate("(each) => (each.scrollLeft = each.scrollWidth)")
    return table.locator("tbody td").filter(visible=True).first
