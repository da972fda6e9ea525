"""Tables and JSON Lines, where each row is a document."""
