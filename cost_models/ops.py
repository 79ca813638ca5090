"""The collectives that are modelled, under XLA's opcodes."""

PERMUTE = "collective-permute"
OPS = ("all-gather", "all-reduce", "all-to-all", "collective-broadcast", PERMUTE, "reduce-scatter")
