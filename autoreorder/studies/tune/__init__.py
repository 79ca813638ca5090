"""A sweep whose modules come from the real compiler, for each choice of knobs and of XLA's flags. Private."""
