"""Reads and writes recipe files."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import Recipe
from calibfeed.contract.table_addresses import SCHEME
from calibfeed.prepare.paths import missing
from calibfeed.recipe_files.document import KEYS, from_document, to_document
from calibfeed.recipe_files.record import Record

T = TypeVar("T")

_MOST_BYTES = 16 * 1024**2


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key.value, str))
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for a string.
_Loader.add_implicit_resolver(  # type: ignore[no-untyped-call, unused-ignore]
    "tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE]-\d+$"), list("0123456789")
)


def load_recipe(
    given: str | os.PathLike[str], make: Callable[[dict[str, Any], Record | None], T]
) -> T:
    path = Path(os.path.expanduser(given)).absolute()
    try:
        return make(*from_document(_read(path), str(path.parent)))
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None


def save_recipe(recipe: Recipe, record: Record | None, given: str | os.PathLike[str]) -> None:
    path = Path(os.path.expanduser(given)).absolute()
    try:
        text = json.dumps(to_document(recipe, record, str(path.parent.resolve())), indent=2) + "\n"
    except TypeError as error:
        raise InvalidRequest(f"A recipe file holds only JSON values: {error}.") from None
    try:
        path.write_text(text if _is_json(path) else to_yaml(json.loads(text)), encoding="utf-8")
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be written: {error.strerror}.") from None


def to_yaml(document: dict[str, Any]) -> str:
    """Only ASCII, so that no terminal or code page changes it."""
    return yaml.safe_dump(document, sort_keys=False, width=120)


def is_recipe_file(given: str) -> bool:
    """YAML is never data. A JSON file is a recipe if it has a recipe's keys."""
    path = Path(os.path.expanduser(given))
    if path.suffix.lower() in (".yaml", ".yml"):
        return "://" not in given
    if not _is_json(path) or not os.path.isfile(path) or path.stat().st_size > _MOST_BYTES:
        return False
    try:
        data = path.read_bytes()
    except OSError:
        return False
    # Without its NUL bytes, UTF-16 can be searched like UTF-8.
    head = data[:4096].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    first = re.match(rb'\{\s*"(\w+)"', head)
    if first is None or first[1].decode() not in KEYS:
        return False
    table = f'"{SCHEME}'  # A recipe that reads tables may have no tokenizer.
    try:
        document = json.loads(data)
        sources = json.dumps([document.get("source"), document.get("sources")])
    except (ValueError, RecursionError):
        if first[1] in (b"format_version", b"sources") and table.encode() in head:
            return True
        return first[1] == b"format_version" and b'"tokenizer"' in head
    if "tokenizer" not in document:
        return table in sources and document.keys() <= set(KEYS)
    return "source" in document or "sources" in document


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise missing(path, "recipe file") from None
    except OSError as error:
        raise InvalidRequest(f"It cannot be read: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise InvalidRequest("It is too large for a recipe. Is it a source?")
    try:
        text = data.decode(json.detect_encoding(data))
        if _is_json(path):
            return json.loads(text, object_pairs_hook=_unique)
        return yaml.load(text, _Loader)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"Line {line} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        language = "JSON" if _is_json(path) else "YAML"
        said = str(error).replace('in "<unicode string>", ', "at ")
        raise InvalidRequest(f"It is not valid {language}: {said}") from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Both parsers would silently keep the last value."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidRequest(f"{key!r:.80} is set twice. Remove one.")
        found[key] = value
    return found
