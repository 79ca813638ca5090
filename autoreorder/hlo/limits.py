"""Sizes past which a module is refused. All are well above real use; docs/offline.md lists them."""

MAX_INSTRUCTIONS = 5_000_000  # fusion interiors included
MAX_BRACKET_DEPTH = 32  # in a shape or an attribute
MAX_CALL_DEPTH = 100  # computations that call one another
MAX_DEVICES = 1 << 20  # in a module, and so in a replica group
MAX_GROUPED_DEVICES = 1 << 23  # devices times different group lists, each of which is spelled out in memory
MAX_INLINING_GROWTH = 500  # instructions after inlining, for each one before; a layer is called a hundred times at most
MAX_ARRAY_BYTES = 1 << 44
MAX_RANK = 256  # dimensions of an array; tensor networks use dozens
MAX_TRIP_COUNT = 1 << 40
