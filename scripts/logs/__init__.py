"""The parts of `triptych logs`, from lines to incidents. They need no model, and no library."""
