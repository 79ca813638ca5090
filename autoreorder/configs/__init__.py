"""Sweep presets, and XLA's descriptions of GPUs."""
