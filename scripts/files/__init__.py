"""Reading users' tables and text, and writing files so that a failure loses nothing."""
