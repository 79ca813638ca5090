"""Keeps a stack, an array that a loop writes slice by slice and that is read the same way, in pinned host memory.

Copies change no bit, and each kernel gets a window on the device that holds the very slice that it took before.
"""

from autoreorder.rewrites.stacks.copy_streams import with_copy_streams
from autoreorder.rewrites.stacks.offers import find_parkings, find_stacks, offload_stacks, transfers_of

__all__ = ["find_parkings", "find_stacks", "offload_stacks", "transfers_of", "with_copy_streams"]
