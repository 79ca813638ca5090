"""The scheduling problem, its simulator, its rules and its bounds. Private."""
