from tests.compiler.support import needs_hook

collect_ignore_glob = ["test_edit.py", "test_check.py"] if needs_hook.args[0] else []  # they import JAX's private parts
