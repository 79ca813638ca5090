"""Decisions that are saved once, and replayed in a later compile. Private."""
