"""An index: its passages and vectors in SQLite, how they are written, and how they are searched."""
