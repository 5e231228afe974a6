"""One build a key, in worker processes."""
