"""Running inside XLA: the pass and its plans. Private."""
