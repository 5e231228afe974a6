"""Opens or joins a live table, and uploads its tokenizer if the server lacks that."""

import contextlib
from typing import Any

from calibfeed.contract.errors import InvalidRequest, Unavailable
from calibfeed.contract.keywords import refuse_unknown
from calibfeed.contract.live import FIXED_OPTIONS, refuse_option
from calibfeed.contract.names import check_name
from calibfeed.contract.options import option_names
from calibfeed.contract.recipe import Files, Recipe, Source
from calibfeed.contract.wire.recipes import encode_recipe
from calibfeed.prepare.progress import Progress
from calibfeed.prepare.staging import StagingArea, anchor
from calibfeed.prepare.upload import upload
from calibfeed.transport.connection import Connection
from calibfeed.v1 import live_pb2

_MOST_UPLOAD_ROUNDS = 8


def open_table(
    connection: Connection, name: str, tokenizer: Any, options: dict[str, Any]
) -> live_pb2.OpenWriterResponse:
    request = live_pb2.OpenWriterRequest(name=check_name(name))
    _check_options(options)
    if tokenizer is None:
        if options:
            raise InvalidRequest(
                "A writer with options also needs tokenizer=. To join a table as it is, pass only "
                "its name."
            )
        joined: live_pb2.OpenWriterResponse = connection.call("OpenWriter", request)
        return joined
    recipe = Recipe(Source(rows=[]), tokenizer=tokenizer, **options, **FIXED_OPTIONS)
    connection.warm_up()
    with (
        StagingArea(in_place=connection.embedded) as stage,
        contextlib.closing(Progress()) as progress,
    ):
        staged = stage.add(anchor(recipe, lambda name: False))
        encode_recipe(staged, request.recipe)
        locations = (staged.tokenizer, staged.sources[0].path)
        files = [file for each in locations if isinstance(each, Files) for file in each.files]

        def attempt(stub: Any, _: object) -> live_pb2.OpenWriterResponse:
            for _ in range(_MOST_UPLOAD_ROUNDS):
                answer: live_pb2.OpenWriterResponse = stub.OpenWriter(
                    request, metadata=connection.metadata
                )
                if not answer.HasField("missing"):
                    return answer
                lacked = [file for file in files if file.digest in answer.missing.digests]
                places = [(file, stage.paths[file.digest]) for file in lacked]
                upload(stub, connection.metadata, places, progress)
            raise Unavailable("The server keeps losing the tokenizer. Raise its --cache-size.")

        return connection.retry(attempt)


def _check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name in FIXED_OPTIONS:
            raise refuse_option(name)
        if name in option_names(Source):
            raise InvalidRequest(
                f"{name}= says how to read records, which may differ from put to put. Write "
                f"writer.put(Source(rows=records, {name}=...))."
            )
    known = [name for name in option_names(Recipe) if name not in FIXED_OPTIONS]
    refuse_unknown(options, ["tokenizer", *known], "A writer")
