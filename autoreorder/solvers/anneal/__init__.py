"""Simulated annealing, compiled. Private."""
