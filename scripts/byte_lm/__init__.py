"""Training, scoring and inspection of the byte model."""
