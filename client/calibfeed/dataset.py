"""A prepared table, and the loaders that read it."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import json
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from calibfeed.contract import recipe as contract
from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.keywords import refuse_unknown
from calibfeed.contract.table_addresses import table_in
from calibfeed.inspect.report import Report
from calibfeed.loading.feed import restoring
from calibfeed.prepare.conversation import prepare
from calibfeed.prepare.holdouts import holdout_recipe
from calibfeed.prepare.presets import is_reserved, without_mixes
from calibfeed.prepare.staging import anchor
from calibfeed.recipe import Recipe, RecordedRecipe, make_recipe
from calibfeed.recipe_files.document import from_document
from calibfeed.recipe_files.record import reproduce, resolved_document
from calibfeed.transport.cancellation import in_thread
from calibfeed.transport.connection import Connection
from calibfeed.v1 import dataset_pb2

if TYPE_CHECKING:
    from calibfeed.inspect.decoded_rows import Row
    from calibfeed.loading.async_loader import AsyncLoader
    from calibfeed.loading.feed import Feed
    from calibfeed.loading.numpy_loader import NumpyLoader
    from calibfeed.loading.options import LoaderOptions
    from calibfeed.loading.torch_loader import Loader

T = TypeVar("T")
D = TypeVar("D", bound="Description")


@dataclass(frozen=True, eq=False, repr=False)
class Rebuild:
    """Prepares a recipe again after its table was evicted, and returns the new manifest."""

    connection: Connection
    anchored: contract.Recipe
    excluded: list[Any]  # The manifests of the tables in `exclude`.

    def __call__(self, pipeline: int) -> Any:
        documents = list(map(resolved_document, self.excluded))
        ask = functools.partial(prepare, self.connection, self.anchored, pipeline, quiet=True)
        return json.loads(_with_excluded(self.connection, documents, ask).dataset.manifest_json)

    def __deepcopy__(self, memo: object) -> Rebuild:
        # Quantizers copy their loader, and the recipe may hold a tokenizer and many rows.
        return self


def _at_commits(recipe: contract.Recipe, resolved: dict[str, Any]) -> contract.Recipe:
    """The recipe with the revisions that it resolved to, as a branch or a name may move."""
    sources = []
    for source, known in zip(recipe.all_sources, contract.described_sources(resolved), strict=True):
        if isinstance(source.path, str) and "revision" in known:
            path = source.path.partition("@")[0] if known["path"][:5] == "hf://" else source.path
            path = known["path"] if table_in(path) else path
            source = dataclasses.replace(source, path=path, revision=known["revision"])
        sources.append(source)
    tokenizer, known = recipe.tokenizer, resolved["tokenizer"]
    if isinstance(tokenizer, str) and "revision" in known:
        tokenizer = f"{known['path']}@{known['revision']}"
    elif table_in(tokenizer):
        tokenizer = known["path"]
    return recipe.with_all_sources(
        sources, tokenizer=tokenizer, exclude=resolved.get("exclude", ())
    )


class Description:
    """What is known of a table. `cache_hit` is False only if the call that gave it built it."""

    def __init__(
        self,
        connection: Connection,
        message: dataset_pb2.Dataset,
        anchored: contract.Recipe | None = None,
        cache_hit: bool = True,
    ) -> None:
        self.id: str = message.id
        self.digest: str = message.digest
        self.num_rows: int = message.num_rows
        self.size_bytes: int = message.size_bytes
        self.last_used: float = message.last_used
        self.pinned: bool = message.pinned
        self.permanent: bool = message.permanent  # Only `Client.remove` removes it.
        self.names: list[str] = list(message.names)
        self.tags: dict[str, str] = dict(sorted(message.tags.items()))
        self.cache_hit = cache_hit
        self.manifest: dict[str, Any] = json.loads(message.manifest_json)
        self.report = Report(self.manifest["report"])
        self._connection = connection
        self._rebuild = None
        if anchored is not None:
            exact = _at_commits(anchored, self.manifest["recipe"])
            self._rebuild = Rebuild(connection, exact, self.manifest.get("excluded", []))

    @property
    def origin(self) -> str | None:
        """Its kind, "imported", "live" or "sealed", or None if its recipe was built here."""
        kind: str | None = self.manifest.get("origin", {}).get("kind")
        return kind

    @property
    def recipe(self) -> Recipe:
        """The recipe with its commits and digests. It gives this table or says what has changed."""
        return make_recipe(*from_document(resolved_document(self.manifest), folder=""))

    @property
    def feed(self) -> Feed:
        """All that a loader needs of the table."""
        from calibfeed.loading.feed import Feed

        return Feed(
            self._connection, self.id, self.digest, self.num_rows, self.manifest, self._rebuild
        )

    def _holdout(self: D, num_samples: int, changes: dict[str, Any]) -> D:
        origin = self.manifest.get("origin", {})
        if "sealed" in (self.origin, origin.get("first", {}).get("kind")):
            raise InvalidRequest(
                f"The table {self.id} was sealed from a live table, so it has no source with "
                f"further records. Prepare a part of 'table://{self.id}', and take its holdout."
            )
        # A table that was looked up is prepared, to see that its sources are still the same.
        table = self if self._rebuild else prepare_table(self._connection, type(self), self.recipe)
        assert table._rebuild is not None
        own = table._rebuild.anchored
        if table.manifest["identity"]["pipeline"] == 1:  # It has no hashes of its records.
            table = prepare_table(self._connection, type(self), own)
            if table.digest != self.digest:
                raise InvalidRequest(
                    f"The table {self.id} was built by an earlier calibfeed, and its recipe now "
                    f"gives other rows, as {table.id}. Use that table, and take its holdout."
                )
        recipe = holdout_recipe(own, table.id, num_samples, changes)
        return restoring([table.feed], lambda: prepare_table(self._connection, type(self), recipe))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, num_rows={self.num_rows})"


class Dataset(Description):
    """A table on a server. It comes from `Client.prepare` or `Client.dataset`."""

    def loader(self, **options: Any) -> Loader:
        """This rank's batches, as a `torch.utils.data.DataLoader`."""
        checked = loader_options(options)
        require_torch()
        from calibfeed.loading.torch_loader import Loader

        return Loader(self.feed, checked)

    def numpy(self, **options: Any) -> NumpyLoader:
        """The same batches as numpy arrays. It needs no torch."""
        from calibfeed.loading.numpy_loader import NumpyLoader

        return NumpyLoader(self.feed, loader_options(options))

    def holdout(self, num_samples: int, **changes: Any) -> Dataset:
        """A table of this recipe that shares no record with this one. `changes` are its options."""
        return self._holdout(num_samples, changes)

    def rows(
        self, indexes: Iterable[int] | None = None, *, source: int | None = None
    ) -> Iterator[Row]:
        """Rows with their text and their records. With `source`, only that source's count."""
        from calibfeed.inspect.decoded_rows import pages, read_page

        feed = self.feed
        return (
            row for page in pages(feed, indexes, source) for row in read_page(feed, page, source)
        )

    def export(
        self, path: str | os.PathLike[str], *, format: str | None = None, overwrite: bool = False
    ) -> None:
        """Writes the table to a file, in the `format` that its ending names unless one is given.

        "calibfeed" holds everything, for `Client.import_table`. "jsonl", "parquet", a "datasets"
        folder, "text", "safetensors", "npy" and the two files of "megatron" are for other tools.
        """
        from calibfeed.inspect.exports import export_table

        export_table(self.feed, path, format, overwrite)


class AsyncDataset(Description):
    """A table whose loaders are read with `async for`."""

    def loader(self, **options: Any) -> AsyncLoader:
        """This rank's batches, as torch tensors."""
        from calibfeed.loading.async_loader import AsyncLoader

        require_torch()
        return AsyncLoader(self.feed, loader_options(options), tensors=True)

    def numpy(self, **options: Any) -> AsyncLoader:
        """The same batches as numpy arrays. It needs no torch."""
        from calibfeed.loading.async_loader import AsyncLoader

        return AsyncLoader(self.feed, loader_options(options), tensors=False)

    async def holdout(self, num_samples: int, **changes: Any) -> AsyncDataset:
        """As `Dataset.holdout`."""
        return await in_thread(lambda: self._holdout(num_samples, changes))

    async def rows(
        self, indexes: Iterable[int] | None = None, *, source: int | None = None
    ) -> AsyncIterator[Row]:
        """As `Dataset.rows`."""
        from calibfeed.inspect.decoded_rows import pages, read_page

        for page in pages(self.feed, indexes, source):
            for row in await in_thread(functools.partial(read_page, self.feed, page, source)):
                yield row

    async def export(
        self, path: str | os.PathLike[str], *, format: str | None = None, overwrite: bool = False
    ) -> None:
        """As `Dataset.export`."""
        from calibfeed.inspect.exports import export_table

        await in_thread(lambda: export_table(self.feed, path, format, overwrite))


def prepare_table(
    connection: Connection,
    kind: type[D],
    recipe: contract.Recipe,
    meanwhile: Callable[[], object] | None = None,
) -> D:
    """The recipe's table. A recipe with a record gives the recorded table, or raises."""
    connection.warm_up()

    def prepared(recipe: contract.Recipe, pipeline: int = 0) -> tuple[D, str]:
        anchored = anchor(recipe, functools.partial(is_reserved, connection))
        anchored = without_mixes(connection, anchored)
        answer = prepare(connection, anchored, pipeline, meanwhile)
        return kind(connection, answer.dataset, anchored, answer.cache_hit), answer.earlier_id

    if not isinstance(recipe, RecordedRecipe):
        return prepared(recipe)[0]
    again = functools.partial(reproduce, recipe.plain(), recipe.record, prepared)
    return _with_excluded(connection, recipe.record.excluded, again)


def _with_excluded(connection: Connection, documents: list[Any], ask: Callable[[], T]) -> T:
    """Asks for a table. If the server lacks a table that it excludes, those are built first."""
    try:
        return ask()
    except NotFound:
        if not documents:
            raise
    for document in documents:
        prepare_table(connection, Description, make_recipe(*from_document(document, folder="")))
    return ask()


def loader_option_names() -> list[str]:
    from calibfeed.loading.options import LoaderOptions

    return [field.name for field in dataclasses.fields(LoaderOptions) if field.init]


def loader_options(options: dict[str, Any]) -> LoaderOptions:
    from calibfeed.loading.options import LoaderOptions

    refuse_unknown(options, loader_option_names(), "A loader")
    return LoaderOptions(**options)


def require_torch() -> None:
    if sys.modules.get("torch") is None and importlib.util.find_spec("torch") is None:
        raise InvalidRequest(
            "A loader needs torch. Run: pip install 'calibfeed[torch]'. Dataset.numpy() gives the "
            "same batches without it."
        )
