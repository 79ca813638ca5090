"""autoreorder as a pass inside a compiler.

Under `autoreorder run`, the job's own Python loads this folder as a package of another name. It then uses `job`,
`jax_hook`, `host_check`, `dispatch`, `outline`, `compile_facts` and `wire`. So these import only the standard library,
JAX, and each other by relative imports.
"""
