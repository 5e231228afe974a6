"""A table and a request to batches."""
