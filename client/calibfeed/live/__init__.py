"""Writing to live tables."""
