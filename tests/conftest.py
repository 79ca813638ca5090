import os
import re
import sys

import pytest

# JAX looks for its CUDA plugin once in a process. A test on the CPU must not leave a later one without the compiler.
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

_NEEDED_IN_CI = re.compile(r"jax|compiler|chromium|playwright", re.IGNORECASE)
_NEEDS_PYTHON_3_12 = re.compile(r"JAX 0\.11\.2|compiler extra")


@pytest.fixture(scope="session", autouse=True)
def _keep_out_of_the_users_cache(tmp_path_factory):
    os.environ["AUTOREORDER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("AUTOREORDER_DISABLE", None)


def _fail_if_skipped_in_ci(report):
    """CI installs JAX, its GPU compiler and a browser. Without one, it would pass and have tested nothing of it."""
    if os.environ.get("CI") != "true" or not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2]
    if _NEEDED_IN_CI.search(reason) and not (sys.version_info < (3, 12) and _NEEDS_PYTHON_3_12.search(reason)):
        report.outcome, report.longrepr = "failed", f"{reason}. In CI, that is a failure"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))
