"""Many searches for one question: `sweep`, `tune` and `compare`. Private."""
