"""The pages in a browser, under a real mouse and keyboard."""

import pytest

from autoreorder.report.text import format_time
from autoreorder.report.wording import NO_SOURCES
from tests.report.explain import samples
from tests.report.explain.samples import SCANNED
from tests.report.screen import RED, WASH, chosen, colour, focused, hint, point, search, shown_us, tab_to, texts
from tests.search.test_frontier import STAGES
from tests.search.test_rewrite_option import idle, smallest
from tests.studies.compare import job

NAMES = "#waits button.link"


def go_back(page, how):
    page.evaluate("void (returned = new Promise((done) => addEventListener('popstate', () => done())))")
    page.click("#back") if how == "button" else page.go_back()
    page.evaluate("returned")


def test_before_and_after_have_their_lanes_waits_and_memory(page, show):
    show("optimize", samples.POOR_ORDER)
    assert texts(page, ".track h3 span") == [
        "21.0 us = 11.0 us of kernels + 10.0 us waiting",
        "11.0 us = 11.0 us of kernels",
    ]
    assert [colour(page, "waiting", 5, track) for track in (0, 1)] == [RED, WASH]
    assert [colour(page, "compute", 5, track) == WASH for track in (0, 1)] == [True, False]
    assert hint(page, "memory", 5) == ["1.00 kB of temporaries alive"]
    assert hint(page, "memory", 5, 1) == ["2.00 kB of temporaries alive"]
    alive, allocated, _ = texts(page, ".track:last-child .legend span")
    assert alive == "alive, at most 2.00 kB"
    assert allocated.removeprefix("XLA allocates ") == texts(page, "tr:has-text('Temporaries, allocated') td")[2]


def test_hover_explains_a_wait(page, show):
    show("analyze", SCANNED, "--memory-limit", "none")
    assert hint(page, "waiting", 81) == [
        "Waiting for b_sum",
        "2.0 us, from 80 us · trip 2 of 4 in the backward loop",
        "poor order: b_side could run beside it",
        "all-to-all: 1.00 kB, 2 groups of 2, inside a node, limited by latency",
        "backward · tp · attention",
        "src/model.py:70",
        "jit(step)/transpose(jvp(Model))/while/body/attention/dot_general",
    ]
    assert hint(page, "network", 135) == []


def test_zoom_and_pan_by_mouse(page, show):
    show("analyze", samples.POOR_ORDER)
    page.click("#zoom-in")
    assert shown_us(page) == [5.25, 15.75]
    start, end = point(page, "compute", 10), point(page, "compute", 8)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end)
    page.mouse.up()
    assert shown_us(page) == [7.25, 17.75]
    page.click("#fit")
    page.mouse.move(*point(page, "compute", 7))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -277)  # a half, around the pointer
    page.keyboard.up("Control")
    page.wait_for_selector("#span:text('10.5 us shown')")
    assert shown_us(page) == [3.5, 14]


def test_the_search_box_takes_keys_and_lets_go_of_them(page, show):
    show("analyze", SCANNED)
    search(page, "mlp/up 0+-np")  # the timeline's own keys are among them
    assert page.input_value("#search") == "mlp/up 0+-np"
    for _ in " 0+-np":
        page.keyboard.press("Backspace")
    assert texts(page, NAMES) == ["b_weight", "f_weight"]
    page.keyboard.press("Tab")
    assert focused(page) == "Previous match"
    tab_to(page, "b_weight")
    page.keyboard.press("Tab")
    assert focused(page) == "f_weight"
    page.keyboard.press("Shift+Tab")
    assert focused(page) == "b_weight"


def test_a_search_by_line_keeps_every_wait_of_that_line_and_no_other(page, show):
    show("analyze", SCANNED)
    search(page, "model.py:7")  # the weights' all-gathers borrow it from their readers
    assert texts(page, "#waits h3") == ["2 matching waits, 24.0 us each step"]
    assert texts(page, "#waits td:last-child") == ["needed at model.py:7"] * 2
    page.keyboard.type("0")
    assert texts(page, "#waits h3") == ["2 matching waits, 12.0 us each step"]


def visited(page):
    found = []
    for _ in range(int(texts(page, "#matches")[0].split()[0])):
        page.press("#search", "Enter")
        found.append(chosen(page))
    return found


def test_matches_are_in_the_order_of_time_after_an_exact_name(page, show):
    show("analyze", SCANNED._replace(entry=SCANNED.entry.replace("update", "sum"), costs=SCANNED.costs | {"sum": 10}))
    search(page, "SUM")
    assert visited(page) == ["sum", "Waiting for f_sum", "Waiting for b_sum"]
    page.keyboard.press("Shift+Enter")
    assert (texts(page, "#matches"), chosen(page)) == (["2 of 3"], "Waiting for f_sum")


def test_each_sum_leads_to_the_waits_that_make_it_up(page, show):
    show("analyze", SCANNED._replace(entry=SCANNED.entry.replace("update", "output")))
    page.click(".sums >> text='tp'")
    assert (page.input_value("#search"), texts(page, "#waits h3")) == ("tp", ["2 matching waits, 12.0 us each step"])
    assert "output" not in visited(page)  # which holds the same letters


def test_a_combined_collective_is_found_by_each_of_its_layers(page, show):
    def gather(number):
        scope = f"jit(step)/layer_{number}/(up/gather:down/gather)"
        return f'g{number} = A gather({f"g{number - 1}" if number else "p"}), metadata={{op_name="{scope}"}}\n'

    entry = f"p = A parameter(0)\n{''.join(map(gather, range(3)))}ROOT last = A work(g2)"
    show("analyze", samples.Sample(entry, {"g0": 10, "g1": 10, "g2": 10, "last": 1}))
    search(page, "layer_1/down")
    assert texts(page, "#waits h3") == ["1 matching wait, 10.0 us each step, of which 5.0 us for this name"]
    page.click(".sums >> text='layer_*/up'")
    assert texts(page, "#waits h3") == ["3 matching waits, 30.0 us each step, of which 15.0 us for this name"]


def test_a_long_table_of_sums_opens(page, show):
    names = "abcdefghijkl"
    arrays = "".join(f'{name} = A work(p), metadata={{op_name="jit(step)/{name}/add"}}\n' for name in names)
    entry = f"\np = A parameter(0)\n{arrays}ROOT last = u16[] work({', '.join(names)})"
    show("analyze", samples.Sample(entry, dict.fromkeys([*names, "last"], 1)))
    assert texts(page, ".sums td:first-child") == [*names[:8], "4 more"]
    page.press(".sums summary", "Enter")
    assert texts(page, ".sums td:first-child") == list(names)


def test_reasons_and_buffers_are_found(page, show):
    show("analyze", samples.LOOP)
    search(page, "nothing independent to run")
    assert texts(page, "#waits h3") == ["1 matching wait, 10.0 us each step"]
    assert visited(page) == ["Waiting for outer"]
    search(page, "seed")
    assert texts(page, "#buffers h3, #buffers button") == ["1 matching buffer of 1.00 kB", "seed"]
    search(page, "u16[20,25]")
    assert visited(page) == ["seed", "inner", "side"]


@pytest.mark.parametrize(
    ("sample", "reason", "is_busy"),
    [(samples.SATURATED, "network saturated", True), (samples.SCARCE, "too little work to hide all", False)],
)
def test_a_stream_is_called_occupied_only_where_it_is_drawn_so(page, show, sample, reason, is_busy):
    show("analyze", sample)
    begin_us = 10 if is_busy else 15
    assert hint(page, "waiting", begin_us + 5)[2].startswith(reason)
    assert (colour(page, "network", begin_us - 1) != WASH) == is_busy


def test_a_scanned_model_opens_on_the_inside_of_its_loops(page, show):
    show("analyze", SCANNED)
    assert [colour(page, "waiting", us) for us in (11, 13, 41, 52, 57, 112)] == [RED, WASH, RED, RED, WASH, RED]
    assert [hint(page, "loops", us)[0] for us in (20, 60)] == ["forward loop, 4 trips", "backward loop, 4 trips"]
    assert hint(page, "memory", 41) == ["6.00 kB of temporaries alive"]  # the caller's 5, and the weight
    assert "_body" not in page.inner_text("main")
    page.mouse.click(*point(page, "loops", 95))
    assert shown_us(page) == [90, 110]


def test_a_loop_of_a_million_trips_is_drawn(page, show):
    show("analyze", samples.LOOP._replace(entry=samples.LOOP.entry.replace('"5"', '"1000000"')))
    assert colour(page, "waiting", 5e6) not in (RED, WASH)  # blended, since 4 us of every 11 are waits
    page.click("[aria-label='One trip of the loop']")
    assert (shown_us(page), colour(page, "waiting", 3)) == ([1, 12], RED)


@pytest.mark.parametrize("how", ["button", "browser"])
def test_going_back_keeps_the_zoom(page, show, how):
    show("analyze", SCANNED)
    assert page.is_disabled("#back")
    page.click("#zoom-in")
    page.mouse.click(*point(page, "loops", 60))
    assert (shown_us(page), chosen(page)) == ([50, 70], "backward loop, 4 trips")
    go_back(page, how)
    assert (shown_us(page), texts(page, "#span"), chosen(page)) == ([35, 105], ["70.0 us shown"], "")
    assert page.is_disabled("#back")


def test_coming_back_from_another_page_leaves_controls_and_drawing_in_agreement(page, show):
    show("optimize", SCANNED, "--memory-limit", "none")
    page.click("#orders :text('Before')")
    search(page, "f_weight")
    page.keyboard.press("Enter")
    left = page.evaluate("[view.starts[0], view.starts[0] + view.span].map((ns) => ns / 1000)")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#search"), texts(page, "[aria-pressed=true]")) == ("f_weight", ["Before"])
    assert (shown_us(page), chosen(page), texts(page, NAMES)) == (left, "Waiting for f_weight", ["f_weight"])


def test_both_orders_show_the_same_trip(page, show):
    show("optimize", SCANNED, "--memory-limit", "none")
    page.click("[aria-label='One trip of the backward loop']")
    assert (shown_us(page, 0), shown_us(page, 1)) == ([50, 70], [42, 62])  # the forward trips have lost 2 us each


def test_every_buffer_of_the_peak_can_be_reached_and_leads_to_its_lifetime(page, show):
    names = [f"a{number}" for number in range(30)]
    arrays = "".join(f"{name} = A work(p)\n" for name in names)
    entry = f"\np = A parameter(0)\n{arrays}ROOT last = u16[] work({', '.join(names)})"
    show("analyze", samples.Sample(entry, dict.fromkeys([*names, "last"], 1)))
    page.click("text=Show 20 more (20.00 kB are left)")
    assert (texts(page, "#buffers button"), focused(page)) == (names, "a10")
    page.click("#buffers :text('a20')")
    assert texts(page, "#chosen div")[:3] == ["a20", "1.00 kB, u16[20,25]", "alive for 11.0 us, from 20 us"]
    band = [47, 111, 222]
    assert [colour(page, "memory", us) == band for us in (19, 21, 30)] == [False, True, True]


def test_warnings_and_the_way_to_sources_stand_where_they_are_seen(page, show):
    show("analyze", samples.LOOP._replace(entry=samples.LOOP.entry.replace("known_trip_count", "other")))
    assert "loop has no known trip count" in texts(page, ".notices p")[0]
    assert page.locator(".notices").bounding_box()["y"] < page.locator(".figures").first.bounding_box()["y"]
    assert NO_SOURCES in texts(page, "p")


def test_all_of_it_by_keyboard(page, show):
    show("optimize", SCANNED, "--memory-limit", "none")
    tab_to(page, "Before")
    page.keyboard.press("Space")
    tab_to(page, "b_weight")
    page.keyboard.press("Enter")
    assert (focused(page), chosen(page)) == ("Timeline", "Waiting for b_weight")
    steps = []
    for key in "nnp":
        page.keyboard.press(key)
        steps.append(chosen(page))
    assert steps == ["b_dot", "b_sum", "b_dot"]
    for key in ("0", "+", "ArrowRight"):
        page.keyboard.press(key)
    assert shown_us(page) == [49, 119]
    go_back(page, "browser")
    go_back(page, "browser")
    assert focused(page) == "b_weight"
    page.keyboard.type("/tp")
    assert page.input_value("#search") == "tp"


def test_a_narrow_window(page, show):
    page.set_viewport_size({"width": 360, "height": 700})
    show("optimize", SCANNED, "--frontier")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    rights = page.locator(".listing td").evaluate_all("(cells) => cells.map((td) => td.getBoundingClientRect().right)")
    assert max(rights) < 360
    page.click(NAMES)
    canvas, bar = page.locator("canvas").last.bounding_box(), page.locator("#bar").bounding_box()
    assert bar["y"] + bar["height"] < canvas["y"] < 700 - canvas["height"]
    assert chosen(page).startswith("Waiting for")


def test_a_module_that_launches_nothing(page, show):
    show("optimize", samples.Sample("ROOT p = A parameter(0)", {"p": 0}))
    assert texts(page, "#waits h3") == ["After: 0 waits, 0.0 us each step"]
    page.press("#tracks", "n")


def test_the_frontier_lists_each_peak_once_and_marks_the_result(page, show):
    show("optimize", STAGES, "--frontier", "--effort", "low", "--memory-limit", "4kB")
    rows = [row.split("\t") for row in texts(page, ".columns tbody tr")]
    assert [(row[1][0], row[3], row[-1]) for row in rows] == [
        ("2", "36.0 us", ""), ("3", "26.0 us", "this result"), ("5", "21.0 us", ""),
    ]  # fmt: skip
    assert page.locator(".chart .rings title").all_text_contents() == [f"reordered: this result, {rows[1][1]}, 26.0 us"]
    assert texts(page, ".verdict")[0].endswith(f"With --memory-limit {rows[2][0]}, it is 19.2% faster.")  # 21 / 26


@pytest.mark.parametrize(
    ("kind", "lane", "expected"), [("offload", "to host", [168, 100, 42]), ("recompute", "recomputed", [242, 118, 12])]
)
def test_rewrites_are_listed_and_drawn(page, tmp_path, kind, lane, expected):
    result = smallest(idle("gemm(p, p)"), rewrite=kind, max_slowdown="3%")
    result.save_report(tmp_path / "step.html")
    page.goto((tmp_path / "step.html").as_uri())
    assert texts(page, "#rewrites td")[:2] + texts(page, "#rewrites td:last-child") == [
        "50.00 MB",
        "kept",
        "model.py:7",
    ]
    search(page, f"{result.rewrites[0].added[0]}")
    page.keyboard.press("Enter")
    assert f"added by the {kind} of kept" in texts(page, "#chosen div")
    middle_us = page.evaluate("extentOf(...chosen()).reduce((begin, end) => (begin + end) / 2000)")
    assert colour(page, lane, middle_us, 1) == expected
    page.click("#rewrites button")
    assert chosen(page) == f"{kind} of kept"
    assert "No choice of rewrites, however slow, needs less memory" in texts(page, ".verdict")[0]


def test_compare_draws_the_measured_step_above_the_simulated_one(page, tmp_path, capsys):
    archive = job.archive(tmp_path / "job.zip", {"": job.table(job.steps(0), job.steps(1))})
    (run,) = samples.printed_json(capsys, "compare", archive, "--report", tmp_path / "job.html")["runs"]
    page.goto((tmp_path / "job.html").as_uri())
    measured, simulated = texts(page, ".track h3")
    assert measured.startswith(f"Measured{format_time(run['measured_step_us'])}")
    assert simulated.startswith(f"Simulated{format_time(run['predicted_step_us'])}")
    assert hint(page, "compute", 50, 0)[0] == hint(page, "compute", 10, 1)[0]


def test_a_real_dump(page, tmp_path, capsys):
    path = tmp_path / "step.html"
    waits = samples.printed_json(capsys, "analyze", samples.REAL_DUMP, "--report", path)["waits"]
    assert path.stat().st_size < 500_000  # for 3,000 instructions, so that 18,000 stay under 3 MB
    page.goto(path.as_uri())
    page.click("#waits .more")
    assert texts(page, NAMES) == [wait["name"] for wait in waits]
