"""What an index stores: its passages in SQLite, and their vectors for search."""
