"""Fits a cluster to traces, for `compare` and for a trial. Private."""
