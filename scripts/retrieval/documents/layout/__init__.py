"""What several formats show by position, written as plain text: tables, equations and raised or lowered signs."""
