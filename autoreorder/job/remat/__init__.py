"""`--remat auto` in the job's Python: chooses anew what the backward pass stores, by an edit of the jaxpr."""
