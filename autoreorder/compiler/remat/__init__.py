"""`--remat auto` in our process."""
