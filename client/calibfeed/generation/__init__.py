"""`generate`: a model's own answers to a table of prompts, as a new table."""
