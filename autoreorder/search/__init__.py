"""From a module to its best verified candidate. Private."""
