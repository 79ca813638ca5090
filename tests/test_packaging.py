"""The tests run on an editable install, which would hide a file that `pip install .` leaves out."""

import tomllib

from tests.manual import REPOSITORY


def test_every_file_of_the_packages_is_installed():
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = [REPOSITORY / settings["package-dir"].get(name, name.replace(".", "/")) for name in settings["packages"]]
    patterns = ["*.py", *settings["package-data"]["*"]]
    installed = {path for folder in folders for pattern in patterns for path in folder.glob(pattern)}
    present = {path for top in ("autoreorder", "configs", "cost_models") for path in (REPOSITORY / top).rglob("*")}
    assert {path for path in present - installed if path.is_file() and "__pycache__" not in path.parts} == set()
