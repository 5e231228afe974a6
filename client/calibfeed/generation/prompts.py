"""The prompts of a table. The server reads them, and they wait in a temporary file."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.recipe import Recipe
from calibfeed.contract.table_addresses import table_in
from calibfeed.dataset import Description, Rebuild, prepare_table
from calibfeed.loading.feed import Feed, restoring
from calibfeed.prepare.conversation import Conversation
from calibfeed.prepare.progress import Progress
from calibfeed.prepare.staging import StagingArea
from calibfeed.transport.cancellation import cancelling
from calibfeed.transport.retries import Retrier
from calibfeed.v1 import dataset_pb2, prompts_pb2


@dataclass(frozen=True)
class Prompt:
    """The chat that one row was made from, without its last answer."""

    row: int
    record: dict[str, Any]  # Its "messages", and perhaps "tools" and "chat_template_kwargs".
    tokens: int  # Its length by the prompts' tokenizer and template.
    problem: str | None  # Why the row gives no prompt.
    no_template: bool  # Whether the prompts' recipe lacks a chat template.
    digest: bytes
    repeats: int  # How many earlier rows have the same prompt.


class Prompts:
    """A table's prompts, in its order. `file` is an empty one in which they are kept."""

    def __init__(self, table: Description, file: IO[bytes]) -> None:
        self._file = file
        self.count = table.num_rows
        try:
            feed, self.recipe = _with_recipe(table)
            restoring([feed], lambda: _download(feed, self.recipe, file))
        except NotFound as error:
            raise NotFound(
                f"The table {table.id} holds only tokens, so its prompts are read from its sources "
                f"again. That failed: {error}"
            ) from None
        self.digest = hashlib.sha256(b"".join(prompt.digest for prompt in self)).hexdigest()

    def __iter__(self) -> Iterator[Prompt]:
        seen = Counter[bytes]()
        self._file.seek(0)
        for row, line in enumerate(self._file):
            found = json.loads(line)
            record = found.get("record", {})
            digest = hashlib.sha256(json.dumps(record).encode()).digest()[:16]
            tokens, problem = found.get("tokens", 0), found.get("problem")
            no_template = found.get("no_template", False)
            yield Prompt(row, record, tokens, problem, no_template, digest, seen[digest])
            seen[digest] += 1


def _with_recipe(table: Description) -> tuple[Feed, Recipe]:
    """The table's feed, and its recipe as this machine can send it."""
    feed = table.feed
    if feed.rebuild is None:  # It was looked up. Preparing it shows that its sources are the same.
        if table.origin:
            raise InvalidRequest(
                f"The {table.origin} table {table.id} holds only tokens, and a model's server "
                "needs chats. Pass a recipe that reads the prompts' source."
            )
        feed = prepare_table(feed.connection, Description, table.recipe).feed
    assert isinstance(feed.rebuild, Rebuild)
    if all(table_in(source.path) for source in feed.rebuild.anchored.sources):
        raise InvalidRequest(
            "A table:// source holds only tokens, and a model's server needs chats. Pass that "
            "table's name as the prompts, or a recipe that reads its source."
        )
    return feed, feed.rebuild.anchored


def _download(feed: Feed, anchored: Recipe, file: IO[bytes]) -> None:
    with (
        StagingArea(in_place=feed.connection.embedded) as stage,
        contextlib.closing(Progress()) as progress,
    ):
        reading = _Reading(feed.connection, stage.add(anchored), stage, progress, None)
        reading.feed, reading.file = feed, file
        feed.connection.retry(reading.attempt)


class _Reading(Conversation):
    """Calls `ReadPrompts` in the place of `Prepare`, with the same uploads between the calls."""

    feed: Feed
    file: IO[bytes]

    def _ask(self, stub: Any, retrier: Retrier) -> dataset_pb2.PrepareResponse:
        request = prompts_pb2.ReadPromptsRequest(
            dataset_id=self.feed.id, digest=self.feed.digest, recipe=self.request.recipe
        )
        self._report(dataset_pb2.Progress(stage="reading the prompts"))
        self.file.seek(0)
        self.file.truncate()
        call = stub.ReadPrompts(request, metadata=self._metadata)
        with cancelling(call):
            for number, response in enumerate(call):
                retrier.succeeded()
                if response.HasField("missing"):
                    return dataset_pb2.PrepareResponse(missing=response.missing)
                self.builds += not number
                self.file.write(response.data)
        return dataset_pb2.PrepareResponse(prepared=dataset_pb2.Prepared())
