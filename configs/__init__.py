"""Cluster and sweep files."""
