"""What XLA will allocate for a module. Private."""
