"""All that runs in the job's own Python. Private.

Under `autoreorder run`, that Python loads this folder as a package of another name. So its files import only the
standard library, JAX and what JAX needs, and each other by relative imports.
"""
