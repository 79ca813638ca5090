"""Alternates the choice of rewrites with the search for the order. Private."""
