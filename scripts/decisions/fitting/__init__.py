"""Learning from rows: fitting the match path, and tuning the network."""
