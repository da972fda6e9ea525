"""Builds, checks, publishes, trains and evaluates the three models."""

from triptych.errors import UserError

__all__ = ["UserError"]
