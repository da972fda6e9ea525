"""MIMIR, a decision model. This folder is the root of a Hub repository."""
