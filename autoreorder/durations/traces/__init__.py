"""Profiler traces: their readers, their steps, and the time that each instruction would take alone."""
