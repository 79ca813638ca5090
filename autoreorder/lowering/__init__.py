"""From a module and its durations to scheduling problems, and back. Private."""
