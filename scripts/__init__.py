"""Builds, checks, publishes, trains and evaluates the three models."""
