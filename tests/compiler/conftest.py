import logging

import pytest

import autoreorder.jax


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with a cold cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("AUTOREORDER_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    module.config.update("jax_platforms", "cpu")
    logger = logging.getLogger("autoreorder")
    level, handlers = logger.level, logger.handlers[:]
    yield module
    autoreorder.jax.uninstall()
    logger.setLevel(level)
    logger.handlers[:] = handlers
