"""The caller's files, rows and tokenizer, as files that a server can name by content."""
