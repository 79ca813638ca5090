"""Finds the best instruction order for an XLA:GPU program."""
