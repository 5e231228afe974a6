"""How the names and tags of tables are spelled, and how a name is told from an id."""

import re
from collections.abc import Mapping

from calibfeed.contract.errors import InvalidRequest

MOST_NAMES = 256  # Of one table.
MOST_TAGS = 64
_LONGEST_NAME = 128
_LONGEST_TAG_VALUE = 256
_WORDS = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*(/[A-Za-z0-9][A-Za-z0-9._-]*)*")
_RULE = (
    f"up to {_LONGEST_NAME} ASCII letters, digits, '.', '_' and '-', in parts between '/' that "
    "each start with a letter or a digit"
)


def _is_words(text: object) -> bool:
    return isinstance(text, str) and len(text) <= _LONGEST_NAME and bool(_WORDS.fullmatch(text))


def is_name(text: object) -> bool:
    """Whether this is spelled as a name. No id is, and no start of one."""
    return _is_words(text) and not re.fullmatch("[0-9a-fA-F]+", str(text))


def check_name(name: object) -> str:
    if not _is_words(name):
        raise InvalidRequest(
            f"{name!r:.160} cannot be the name of a table. A name has {_RULE}, as 'support/v3'."
        )
    if not is_name(name):
        raise InvalidRequest(
            f"{name!r} cannot be the name of a table: it has only hexadecimal digits, so it could "
            f"be the start of an id. Add another character, as in 'v{name}'."
        )
    return str(name)


def check_reference(reference: object) -> str:
    """Checks a text that stands for a table: its name, its id, or the start of its id."""
    is_id = isinstance(reference, str) and re.fullmatch("[0-9a-f]{1,32}", reference)
    if not (is_id or is_name(reference)):
        raise InvalidRequest(
            f"{reference!r:.160} is not a dataset id, which is 32 lower-case hexadecimal digits, "
            "nor the name of a table. `calibfeed ls` lists both."
        )
    return str(reference)


def check_tag_key(key: object) -> str:
    if not _is_words(key):
        raise InvalidRequest(f"{key!r:.160} cannot be the key of a tag. A key has {_RULE}.")
    return str(key)


def split_tags(tags: object) -> tuple[dict[str, str], list[str]]:
    """Checks tags of which some may be None. Returns the others, and the keys of those."""
    if not isinstance(tags, Mapping):
        return check_tags(tags), []
    bare = [check_tag_key(key) for key, value in tags.items() if value is None]
    return check_tags({key: value for key, value in tags.items() if value is not None}), bare


def check_tags(tags: object) -> dict[str, str]:
    if not isinstance(tags, Mapping) or len(tags) > MOST_TAGS:
        raise InvalidRequest(
            f"tags must be a dict of at most {MOST_TAGS} texts, such as {{'owner': 'ops'}}, not "
            f"{tags!r:.80}."
        )
    for key, value in tags.items():
        check_tag_key(key)
        if not (
            isinstance(value, str) and len(value) <= _LONGEST_TAG_VALUE and value.isprintable()
        ):
            raise InvalidRequest(
                f"The tag {key!r} must be a text of up to {_LONGEST_TAG_VALUE} printable "
                f"characters, not {value!r:.80}."
            )
    return dict(tags)
