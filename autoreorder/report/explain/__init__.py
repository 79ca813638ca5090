"""Where an order waits and why, what it holds at its peak, and how far its gain can be trusted. Private."""
