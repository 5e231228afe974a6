"""`table://NAME`: a table as a source, or as the tokenizer that it keeps a copy of."""

SCHEME = "table://"


def table_in(location: object) -> str | None:
    """The name or id in a table's address, or None for any other source or tokenizer."""
    if isinstance(location, str) and location.startswith(SCHEME):
        return location.removeprefix(SCHEME)
    return None
