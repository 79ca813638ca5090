"""The tests run on an editable install, which would hide a file that `pip install .` leaves out."""

import tomllib

from tests.manual import REPOSITORY


def test_every_file_of_the_packages_is_installed():
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]
    present = [path for top in ("autoreorder", "cost_models") for path in (REPOSITORY / top).rglob("*")]
    patterns = ["*.py", "*.pyc", "*.nb[ci]", *settings["package-data"]["*"]]
    assert [path for path in present if path.is_file() and not any(map(path.match, patterns))] == []
