"""The parts of `triptych logs`, from lines to findings."""
