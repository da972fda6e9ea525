"""Markdown, and notebooks, whose text cells are Markdown."""
