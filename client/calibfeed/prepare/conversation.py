"""The conversation that turns a recipe into a table: ask, upload what is missing, ask again."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import CalibfeedError, NotFound, Unavailable
from calibfeed.contract.recipe import File, Files, Recipe
from calibfeed.contract.wire.launches import OTHER_TABLE
from calibfeed.contract.wire.recipes import encode_recipe
from calibfeed.loading.launch import RankInLaunch, find_launch
from calibfeed.prepare.offers import Offers
from calibfeed.prepare.progress import Progress, warn
from calibfeed.prepare.staging import StagingArea
from calibfeed.prepare.upload import upload
from calibfeed.transport.cancellation import cancelling
from calibfeed.transport.connection import Connection
from calibfeed.transport.retries import Retrier
from calibfeed.v1 import dataset_pb2

_MOST_UPLOAD_ROUNDS = 8
# Progress resets the deadline, so a recipe that kills its server would be tried for ever.
_MOST_LOST_BUILDS = 10


def prepare(
    connection: Connection,
    anchored: Recipe,
    pipeline: int = 0,
    meanwhile: Callable[[], object] | None = None,
    *,
    quiet: bool = False,
) -> dataset_pb2.Prepared:
    """Gets the recipe's table, and logs the server's notes and the findings of a new table.

    A cached table of the `pipeline` version is preferred; 0 stands for the server's own version.
    `meanwhile` is called once if there is a build to wait for.
    """
    started = time.time()
    with (
        Offers(connection) as offers,
        StagingArea(in_place=connection.embedded, hashing=offers.while_hashing) as stage,
        contextlib.closing(Progress()) as progress,
    ):
        staged = stage.add(anchored)
        conversation = Conversation(connection, staged, stage, progress, meanwhile, offers)
        if not quiet and (launch := find_launch()):
            conversation.rank = RankInLaunch(*launch, _as_written(anchored, staged))
        conversation.request.pipeline_version = pipeline
        prepared = connection.retry(conversation.attempt)
        stage.memo.save()
    if conversation.rank:
        conversation.rank.got(prepared.dataset.id, prepared.notes)
    lines = [note for note in prepared.notes if not note.startswith(OTHER_TABLE)]
    if not prepared.cache_hit or conversation.builds > 0:
        manifest = json.loads(prepared.dataset.manifest_json)
        # Waiting for another rank's server counts. Waiting only for a tokenizer to load does not.
        if not prepared.cache_hit or manifest["created"] >= started:
            lines += [f"{one['message']} {one['remedy']}" for one in manifest["report"]["findings"]]
    for line in () if quiet else lines:
        warn(line)
    return prepared


def _as_written(anchored: Recipe, staged: Recipe) -> bytes:
    """The recipe with paths in the place of their content. What is in memory counts by content."""

    def name(given: Any, location: Any) -> str:
        if not isinstance(location, Files):
            return str(location)
        if isinstance(given, Path):
            return location.label
        return " ".join(file.digest for file in location.files)

    pairs = zip(anchored.all_sources, staged.all_sources, strict=True)
    sources = [replace(source, path=name(given.path, source.path)) for given, source in pairs]
    named = staged.with_all_sources(sources, tokenizer=name(anchored.tokenizer, staged.tokenizer))
    return encode_recipe(named).SerializeToString(deterministic=True)


class Conversation:
    def __init__(
        self,
        connection: Connection,
        staged: Recipe,
        stage: StagingArea,
        progress: Progress,
        meanwhile: Callable[[], object] | None,
        offers: Offers | None = None,
    ) -> None:
        self.builds = 0
        self.rank: RankInLaunch | None = None
        self._metadata = connection.metadata
        self.request = dataset_pb2.PrepareRequest()
        encode_recipe(staged, self.request.recipe)
        self._staged = staged
        self._stage = stage
        self._offers = offers
        self._progress = progress
        self._meanwhile = meanwhile

    def attempt(self, stub: Any, retrier: Retrier) -> dataset_pb2.Prepared:
        """One stub is one replica, so the uploads are where the next request looks for them."""
        if self.builds > _MOST_LOST_BUILDS:
            raise Unavailable(
                f"The server went away {self.builds} times while it built this recipe. See its log."
            )
        for rounds in range(1, _MOST_UPLOAD_ROUNDS + 1):
            last = self._ask(stub, retrier)
            if last.HasField("prepared"):
                return last.prepared
            taken = self._offers.finish(self._progress) if self._offers else set()
            files = self._locate(one for one in last.missing.digests if one not in taken)
            # A proxy may deal calls out to replicas in turn, and then only repeats reach them all.
            # They cost little, since a server that has the file answers at once.
            for _ in range(rounds):
                upload(stub, self._metadata, files, self._progress)
        raise Unavailable(
            f"The server still lacks the recipe's files after {_MOST_UPLOAD_ROUNDS} uploads. Raise "
            "its --cache-size, or give replicas behind one proxy a shared --store."
        )

    def _ask(self, stub: Any, retrier: Retrier) -> dataset_pb2.PrepareResponse:
        if self.rank:
            self.request.launch = self.rank.encode()
        call = stub.Prepare(self.request, metadata=self._metadata)
        building = False
        last: dataset_pb2.PrepareResponse | None = None
        with cancelling(call):
            for response in call:
                retrier.succeeded()
                if response.HasField("progress"):
                    self.builds += not building
                    building = True
                    self._report(response.progress)
                elif response.WhichOneof("event"):
                    last = response
        if last is None:
            raise CalibfeedError("The server ended Prepare without a table. See its log.")
        return last

    def _report(self, news: dataset_pb2.Progress) -> None:
        counts = (news.rows_kept, news.rows_wanted, news.rows_read)
        left = news.seconds_left if news.HasField("seconds_left") else None
        self._progress.building(news.stage, *counts, news.tokens_per_second, left)
        meanwhile, self._meanwhile = self._meanwhile, None
        if meanwhile is not None:
            meanwhile()

    def _locate(self, digests: Iterable[str]) -> list[tuple[File, Path]]:
        staged, paths, found = self._staged, self._stage.paths, []
        files = {
            file.digest: (location.label, file)
            for location in (staged.tokenizer, *(source.path for source in staged.all_sources))
            if isinstance(location, Files)
            for file in location.files
        }
        for digest in dict.fromkeys(digests):
            if digest not in files:
                raise CalibfeedError(f"The server asked for {digest!r:.80}, no file of the recipe.")
            label, file = files[digest]
            if digest not in paths:
                raise NotFound(
                    f"{file.name} of {label!r} is neither on this machine nor on the server. Put "
                    "it back, or name its new place in the recipe."
                )
            found.append((file, paths[digest]))
        return found
