import shutil

import pytest

from tests.report.explain.samples import printed

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MS = 30_000


@pytest.fixture(scope="module")
def _window():
    """For one module at a time: Playwright keeps an event loop running, beside which Dask cannot start its own."""
    sync_api = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    sync_api.expect.set_options(timeout=PATIENCE_MS)
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        window = browser.new_page()
        window.set_default_timeout(PATIENCE_MS)
        yield window
        browser.close()


@pytest.fixture
def page(_window):
    """A test fails if its page throws, logs an error, or loads anything but itself."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: message.type == "error" and faults.append(message.text),
        "request": lambda request: request.is_navigation_request() or faults.append(request.url),
    }
    for event, listener in listeners.items():
        _window.on(event, listener)
    _window.set_viewport_size({"width": 1200, "height": 1100})
    yield _window
    for event, listener in listeners.items():
        _window.remove_listener(event, listener)
    assert faults == []


@pytest.fixture(params=[390, 700, 1280])
def width(page, request):
    """A phone, half a screen and a laptop."""
    page.set_viewport_size({"width": request.param, "height": 700})
    return request.param


@pytest.fixture
def show(page, tmp_path, capsys):
    """Runs a command on a sample, and opens its page."""

    def show(command, sample, *flags):
        printed(capsys, command, *sample.save(tmp_path), "--report", tmp_path / "step.html", *flags)
        page.goto((tmp_path / "step.html").as_uri())

    return show
