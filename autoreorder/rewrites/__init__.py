"""Rewrites of a module, one a file. Private."""
