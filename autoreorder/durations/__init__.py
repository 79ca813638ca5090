"""The duration of each instruction, from a profile or the cost model. Private."""
