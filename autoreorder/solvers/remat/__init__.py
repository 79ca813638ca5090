"""Chooses which values a backward pass reads from the GPU, reads from the host, or computes again. On plain numbers."""
