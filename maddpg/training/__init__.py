"""Training runs: collection, the loop, and the run folder."""
