"""`autoreorder run` puts this folder on PYTHONPATH, so every Python of the job runs this file as it starts.

That may be a system's old Python too. So the file keeps to old syntax, and does next to nothing until JAX is imported.
"""

import atexit
import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost each process more than all else here
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_autoreorder_job"
_LAUNCH = os.environ.get("AUTOREORDER_LAUNCH")


class _JaxFinder:
    """Has JAX found and loaded as usual, and then hooks it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "jax":
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_hook(module: "Any") -> None:
            load(module)
            if module.__name__ == "jax":  # an archive has one loader for all its modules
                _hook_jax()

        spec.loader.exec_module = load_and_hook
        return spec


def _launch() -> "Any":
    import json

    return json.loads(_LAUNCH or "")


def _hook_jax() -> None:
    import importlib
    import types

    package = sys.modules.setdefault(_PACKAGE, types.ModuleType(_PACKAGE))
    package.__path__ = [os.path.dirname(_HERE)]
    importlib.import_module(_PACKAGE + ".launched").hook_jax(_launch())


def _warn_if_unhooked() -> None:
    """The launcher's watcher does the same, but only after the job, and not if the job is a container's process 1."""
    launch = _launch()
    if os.getpid() == launch.get("pid") and os.path.exists(launch["marker"]):
        os.unlink(launch["marker"])
        os.write(2, launch["unhooked"].encode())


def _run_the_users_own() -> None:
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import that runs this file looks for it afterwards


if _LAUNCH:
    sys.meta_path.insert(0, _JaxFinder())
    atexit.register(_warn_if_unhooked)
_run_the_users_own()
