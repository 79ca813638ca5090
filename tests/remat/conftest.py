from tests.compiler.conftest import cache_folder, jax  # noqa: F401
from tests.compiler.support import needs_hook

collect_ignore_glob = ["test_*.py"] if needs_hook.args[0] else []  # they import JAX's private parts
