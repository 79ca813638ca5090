import pytest

from tests.report.browser import CHROMIUM, Browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    started = Browser(tmp_path_factory.mktemp("chromium"))
    yield started
    started.close()
