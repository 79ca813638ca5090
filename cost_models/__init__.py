"""The time of GPU collectives, kernels and copies, from plain numbers."""
