"""Records to a table: render, tokenize, cast, fit, mix."""
