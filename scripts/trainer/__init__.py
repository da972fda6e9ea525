"""What the three trainers share: the clock, the order of batches, resuming, and the end of a run."""
