"""Reads a corpus: files and rows become documents, and those are cut into passages."""
