"""Writing to live tables: opening one, a put through the pipeline, and the seal."""
