"""Results as a terminal table, JSON, a page or a trace. Private."""
