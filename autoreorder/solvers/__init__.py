"""The searches for a better order. Private."""
