"""Modules against many clusters. Private."""
