"""The pages of a step and of a comparison, in windows of three widths and with real keys."""

import pytest

from autoreorder import api
from autoreorder.durations.traces.timeline import MeasuredBar, MeasuredTimeline
from autoreorder.report import markup
from autoreorder.report.explorer import Explorer
from autoreorder.report.page import job_page
from tests.report.explain import samples
from tests.report.explain.samples import SCANNED
from tests.report.screen import chosen, hint, is_in_window, point, search, shown_us, tab_to, texts
from tests.studies.compare import job
from tests.studies.tune.support import REMAT

# The scanned model, with 7,001 times its times, so that the figures are as long as a real step's.
SLOW = SCANNED._replace(costs={name: 7001 * us for name, us in SCANNED.costs.items()})


@pytest.fixture(scope="module")
def step_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("step")
    module, _, profile, *_ = SLOW.save(folder)
    api.optimize(api.load(module), profile=profile, memory_limit="none").save_report(folder / "step.html")
    return (folder / "step.html").as_uri()


def scroll(page):
    return page.evaluate("scrollY")


def test_no_figure_is_cut(page, width, step_page):
    page.goto(step_page)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert set(
        page.locator(".figures .scroll").evaluate_all("(all) => all.map((e) => e.scrollWidth - e.clientWidth)")
    ) == {0}


def test_typing_leaves_the_page_where_it_is_and_the_wheel_moves_it(page, width, step_page):
    page.goto(step_page)
    page.click("#zoom-in")
    page.mouse.move(*point(page, "compute", 500_000, 1))
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    before, span = scroll(page), texts(page, "#span")
    page.evaluate("void (scrolled = new Promise((done) => addEventListener('scrollend', () => done())))")
    page.mouse.wheel(0, 300)
    page.evaluate("scrolled")
    assert texts(page, "#span") == span
    page.keyboard.type("/weight, which nothing matches")
    assert (texts(page, "#matches"), scroll(page)) == (["0 found"], before + 300)


def test_n_enters_the_trip_that_is_shown_and_its_description_is_in_sight(page, width, step_page):
    page.goto(step_page)
    tab_to(page, "Before")
    page.keyboard.press("Space")
    tab_to(page, "One trip of the forward loop")
    page.keyboard.press("Enter")
    page.keyboard.press("n")
    assert "trip 1 of 4 in the forward loop" in page.inner_text("#chosen")
    assert is_in_window(page.locator("#chosen"))
    page.keyboard.press("0")
    page.keyboard.press("Escape")
    page.locator("canvas").first.evaluate("(each) => each.scrollIntoView({block: 'end'})")  # the other is out of sight
    page.mouse.click(*point(page, "compute", 20_000))
    assert (chosen(page), is_in_window(page.locator("#chosen"))) == ("seed", True)


def test_a_sum_lists_no_waits_of_a_longer_name(page, show):
    moves = (
        f'{name} = A gather({source}), metadata={{op_name="jit(step)/{scope}/gather"}}\n'
        for name, source, scope in (("a", "p", "head"), ("b", "a", "heads"))
    )
    entry = f"p = A parameter(0)\n{''.join(moves)}ROOT last = A work(b)"
    show("analyze", samples.Sample(entry, {"a": 10, "b": 20, "last": 1}))
    page.press(".sums >> text='head'", "Enter")
    assert (page.input_value("#search"), texts(page, "#waits h3")) == ('"head"', ["1 matching wait, 10.0 us each step"])
    search(page, "head")
    assert texts(page, "#waits h3")[0].startswith("2 matching waits, 30.0 us")


def test_the_peaks_mark_gives_the_peak(page, show):
    show("analyze", SCANNED)
    assert (
        hint(page, "memory", page.evaluate("peakOf(tracks[0]) / 1000"))[0] == "The peak: 7.00 kB of temporaries alive"
    )


def test_it_says_that_before_did_not_fit(page, show):
    entry = """
    p = A parameter(0)
    a = u16[25000,1000000]{1,0} work(p)
    b = u16[25000,1000000]{1,0} work(p)
    small_a = A work(a)
    small_b = A work(b)
    ROOT last = A work(small_a, small_b)
    """  # two arrays of 50 GB, which need not be alive together
    costs = dict.fromkeys(("a", "b", "small_a", "small_b", "last"), 1)
    show("optimize", samples.Sample(entry, costs), "--memory-limit", "device")
    assert "Before, the step did not fit the GPU, by 19.23 GB. Now it fits." in texts(page, ".verdict")[0]
    assert texts(page, "tr:has-text('Fits the GPU') td")[1:3] == ["no", "yes"]


@pytest.fixture(scope="module")
def measured_page(tmp_path_factory):
    """The scanned model, measured with 100 us more before its loops, and each trip 1 us later than the one before."""
    folder = tmp_path_factory.mktemp("measured")
    module, _, profile, *_ = SCANNED.save(folder)
    analysis, explorer = api.analyze(api.load(module), profile=profile, overlap="free"), Explorer()
    bars = [MeasuredBar("compute", 0, 110_000, "seed", "")]
    for loop, trip, part in ((loop, trip, part) for loop in "fb" for trip in range(4) for part in ("_dot", "")):
        begin = bars[-1].end + 1000 * trip * (part == "_dot")
        bars.append(MeasuredBar("compute", begin, begin + 5000, loop + part, ""))
    explorer.add_measured("Measured", "", MeasuredTimeline(bars[-1].end, bars), analysis.explanations[0], {})
    explorer.add_simulated("Simulated", analysis.explanations[0], analysis)
    (folder / "both.html").write_text(markup.document("", "", markup.asset("timeline.html"), explorer.scripts()))
    return (folder / "both.html").as_uri()


def test_a_measured_loop_is_shown_trip_for_trip(page, width, measured_page):
    page.goto(measured_page)
    tab_to(page, "One trip of the backward loop")
    page.keyboard.press("Enter")
    assert shown_us(page, 0) == [156, 176]  # after 110 us, 8 kernels of 5 and gaps of 1, 2 and 3
    page.keyboard.press("0")
    page.mouse.click(*point(page, "loops", 35, 1))  # the third simulated trip
    assert (shown_us(page, 0), shown_us(page, 1)) == ([133, 146], [30, 43])
    assert hint(page, "compute", 135, 0)[1].endswith("trip 3 of 4 in the forward loop")
    page.mouse.click(*point(page, "compute", 34, 1))
    assert page.evaluate("counterpart(tracks[0], ...chosen())[0].begin") == 133_000


def test_the_worst_miss_leads_to_its_measured_bar_and_the_search_begins_there(page, width, tmp_path, capsys):
    lags = 30_000, 900, 1100
    archive = job.archive(tmp_path / "job.zip", {"": job.table(job.steps(0, lags), job.steps(1, lags))})
    samples.printed(capsys, "compare", archive, "--report", tmp_path / "job.html")
    page.goto((tmp_path / "job.html").as_uri())
    assert texts(page, "[aria-pressed=true]") == ["Measured"]
    assert texts(page, ".track h3 span")[0].startswith(
        "1.75 ms: of 2 steps, the one just below their median of 1.85 ms"
    )
    tab_to(page, "uneven")
    page.keyboard.press("Enter")
    name, timing, alone = texts(page, "#chosen div")[:3]
    assert (name, timing, alone.split(";")[0]) == ("uneven", "1.00 ms, from 0 us", "1.10 ms alone, over all steps")
    assert is_in_window(page.locator("canvas").first)


TRIAL = {"xla_step_us": 2000, "our_step_us": 1500, "predicted_xla_step_us": 1250, "predicted_our_step_us": 1000}
TRIAL |= {"devices": 4, "platform": "gpu", "same_bits": True, "unrepeatable": [], "is_refined": False}
TRIAL |= {"used": "ours", "reason": ""}


@pytest.mark.parametrize(
    ("trial", "said"),
    [
        (
            TRIAL,
            [
                "Measured on 4 GPUs: XLA 2 ms, ours 1.5 ms (-25.0%; predicted -20.0%); the same bits; ours is used.",
                "XLA\t2.00 ms\t1.25 ms\t-37.5%",
                "Ours\t1.50 ms\t1.00 ms\t-33.3%",
            ],
        ),
        ({"skipped": "it has effects"}, ["No trial, since it has effects."]),
    ],
)
def test_a_jobs_page_has_its_trial_and_tells_the_gain_against_the_step_as_written(page, tmp_path, trial, said):
    figures = {"step_us": 1000, "exposed_us": 0, "temporary_bytes": 3000}
    remat = REMAT | {"as_written": {"step_us": 1250, "temporary_bytes": 1000, "host_bytes": 0}}
    record = {"outcome": "reordered", "reason": "it waited", "input": figures, "output": figures, "warnings": []}
    record |= {"allocated_bytes": 3000, "limit_bytes": None, "fits": True, "remat": remat, "trial": trial}
    (tmp_path / "job.html").write_text(job_page(api.analyze(api.load(SCANNED.save(tmp_path)[0])), record))
    page.goto((tmp_path / "job.html").as_uri())
    assert texts(page, ".verdict") == ["The step was reordered: it waited. It fits the GPU."]
    assert texts(page, "section:has(h2:text('trial')) :is(tbody tr, p)") == said
    assert texts(page, "section:has(h2:text('simulated')) tbody tr")[0] == "Step time\t1.25 ms\t1.00 ms\t-20.0%"
    assert texts(page, "section:has(h2:text('stores')) tbody tr")[1].startswith("norm\tcomputed again\t1.00 kB")
