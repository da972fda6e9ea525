"""Model folders as Hub repositories: loading and saving them, their cards, and their encoders."""
