"""Goes once nothing imports it."""

from .products import has_bfloat16

__all__ = ["has_bfloat16"]
