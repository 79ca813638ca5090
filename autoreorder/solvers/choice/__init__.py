"""Chooses what to offload, recompute and split, given an order. It works on plain numbers."""
