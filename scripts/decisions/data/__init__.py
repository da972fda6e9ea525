"""From a user's file to rows and tasks, and rows back to a file."""
