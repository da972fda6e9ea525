"""Source code and plain text."""
