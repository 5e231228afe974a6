"""Opens or joins a live table, and uploads its tokenizer if the server lacks that."""

import contextlib
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.keywords import refuse_unknown
from calibfeed.contract.live import FIXED_OPTIONS, refuse_option
from calibfeed.contract.names import check_name
from calibfeed.contract.options import option_names
from calibfeed.contract.recipe import Recipe, Source
from calibfeed.prepare.conversation import Conversation
from calibfeed.prepare.progress import Progress
from calibfeed.prepare.staging import StagingArea, anchor
from calibfeed.transport.connection import Connection
from calibfeed.transport.retries import Retrier
from calibfeed.v1 import dataset_pb2, live_pb2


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
        opening = _Opening(connection, staged, stage, progress, None)
        opening.name = name
        connection.retry(opening.attempt)
    return opening.answer


class _Opening(Conversation):
    """Calls `OpenWriter` in the place of `Prepare`, with the same uploads between the calls."""

    name: str
    answer: live_pb2.OpenWriterResponse

    def _ask(self, stub: Any, retrier: Retrier) -> dataset_pb2.PrepareResponse:
        request = live_pb2.OpenWriterRequest(name=self.name, recipe=self.request.recipe)
        self.answer = stub.OpenWriter(request, metadata=self._metadata)
        if self.answer.HasField("missing"):
            return dataset_pb2.PrepareResponse(missing=self.answer.missing)
        return dataset_pb2.PrepareResponse(prepared=dataset_pb2.Prepared())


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
