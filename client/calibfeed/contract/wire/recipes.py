"""A recipe whose local paths have become `Files`, to protobuf and back.

Options and fields share their names, so a new option needs no code here.
"""

import functools
import json
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.options import changed_options, json_object, option_fields, option_names
from calibfeed.contract.recipe import File, Files, Recipe, Source
from calibfeed.v1 import recipe_pb2

# google.protobuf.Struct would turn 3 into 3.0, which a template prints differently.
_SENT_AS_JSON = [f.name for f in option_fields(Recipe) if f.metadata["check"] is json_object]

# From this many files on, both ends remember a source as a whole rather than file by file.
MANY_FILES = 64


class EncodedFiles(Files):
    """Files that stay a message until they are looked at, which a repeated cache hit never does."""

    message: recipe_pb2.Files

    def __init__(self, message: recipe_pb2.Files) -> None:
        vars(self).update(label=message.label, message=message)

    @functools.cached_property
    def files(self) -> tuple[File, ...]:
        return _decode_files(self.message).files

    def __reduce__(self) -> tuple[Any, ...]:
        return Files, (self.label, self.files)


def encode_recipe(recipe: Recipe, into: recipe_pb2.Recipe | None = None) -> recipe_pb2.Recipe:
    """The recipe's message. Writing it `into` a request spares a copy of each list of files."""
    options = changed_options(recipe)
    options.pop("like", None)
    if recipe.num_samples is None:
        options["num_samples"] = 0
    for name in options.keys() & _SENT_AS_JSON:
        options[name] = json.dumps(options[name])
    message = recipe_pb2.Recipe() if into is None else into
    message.CopyFrom(recipe_pb2.Recipe(**options))
    _encode_location(recipe.tokenizer, message.tokenizer)
    for source in recipe.sources:
        encode_source(source, message.sources.add())
    if recipe.like:
        encode_source(recipe.like, message.like)
    return message


def decode_recipe(message: recipe_pb2.Recipe) -> Recipe:
    options = _decode_options(message, Recipe)
    if options.get("num_samples") == 0:
        options["num_samples"] = None
    for name in options.keys() & _SENT_AS_JSON:
        options[name] = _from_json(name, options[name])
    if "like" in options:
        options["like"] = decode_source(message.like)
    sources = list(map(decode_source, message.sources))
    return Recipe(sources, tokenizer=_decode_location(message.tokenizer, "tokenizer"), **options)


def refuse_unknown_fields(message: Message) -> None:
    """Refuses an option of a newer client. Ignoring it would silently give other rows."""
    if len(UnknownFieldSet(message)):
        raise InvalidRequest(
            f"The {message.DESCRIPTOR.name} has an option that this server does not know. "
            "Upgrade the server to the client's version."
        )


def encode_source(source: Source, into: recipe_pb2.Source | None = None) -> recipe_pb2.Source:
    options = changed_options(source)
    if isinstance(source.messages, tuple):  # The field `messages` holds one string.
        options["message_paths"] = options.pop("messages")
    if source.filters:
        options["filters"] = json.dumps(source.filters)
    message = recipe_pb2.Source() if into is None else into
    message.CopyFrom(recipe_pb2.Source(**options))
    _encode_location(source.path, message.location)
    return message


def decode_source(message: recipe_pb2.Source) -> Source:
    options = _decode_options(message, Source)
    if message.message_paths:
        if "messages" in options:
            raise InvalidRequest("A Source has messages or message_paths, not both.")
        options["messages"] = list(message.message_paths)
    if "filters" in options:
        options["filters"] = _from_json("filters", options["filters"])
    return Source(_decode_location(message.location, "source"), **options)


def encode_files(files: Files) -> recipe_pb2.Files:
    if isinstance(files, EncodedFiles):
        return files.message
    return recipe_pb2.Files(label=files.label, files=[vars(file) for file in files.files])


def _decode_files(message: recipe_pb2.Files) -> Files:
    files = (File(f.name, f.digest, f.size, f.local_path, f.local_signature) for f in message.files)
    return Files(message.label, tuple(files))


def _from_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}.") from None


def _decode_options(message: Message, kind: type) -> dict[str, Any]:
    refuse_unknown_fields(message)
    known = option_names(kind)
    return {
        field.name: value if isinstance(value, (str, int, float, Message)) else list(value)
        for field, value in message.ListFields()
        if field.name in known
    }


def _encode_location(location: Any, into: recipe_pb2.Location) -> None:
    if isinstance(location, Files):
        into.files.CopyFrom(encode_files(location))
    else:
        into.CopyFrom(recipe_pb2.Location(name=location))


def _decode_location(message: recipe_pb2.Location, what: str) -> str | Files:
    if message.HasField("files"):
        many = len(message.files.files) >= MANY_FILES
        return EncodedFiles(message.files) if many else _decode_files(message.files)
    if not message.name:
        raise InvalidRequest(f"The {what} has neither a name nor files.")
    return message.name
