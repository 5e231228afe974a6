"""What the blocking and the asynchronous client both do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from calibfeed.contract.errors import CalibfeedError, InvalidRequest
from calibfeed.contract.names import check_name, check_tags, split_tags
from calibfeed.contract.options import flag, string, whole
from calibfeed.contract.recipe import Recipe, Source
from calibfeed.contract.wire.recipes import decode_source
from calibfeed.dataset import Description, prepare_table
from calibfeed.inspect.diffs import Diff, diff_tables
from calibfeed.loading.feed import restoring
from calibfeed.prepare.importing import import_file
from calibfeed.prepare.presets import list_presets
from calibfeed.transport.connection import Connection
from calibfeed.v1 import dataset_pb2, names_pb2

D = TypeVar("D", bound=Description)


@dataclass(frozen=True)
class Preset:
    """A short name for a well-known data set, or for a mix of them."""

    name: str
    aliases: tuple[str, ...]
    location: str
    config: str
    split: str
    form: str
    purpose: str = ""
    licence: str = ""  # Empty if it is not known.
    gated: bool = False
    mix: tuple[Source, ...] = ()  # The parts of a mix, which has no location.


@dataclass(frozen=True)
class Collected:
    """What `gc` removed, and what the cache still holds."""

    dataset_ids: tuple[str, ...]
    uploads: int
    freed_bytes: int
    used_bytes: int


class Removed(str):
    """The id of a table that was removed."""

    names: Sequence[str] = ()  # Those that went with it.


@dataclass(frozen=True)
class Calls(Generic[D]):
    """Every call of both clients. They differ in the `kind` of data set, and in who waits."""

    connection: Connection
    kind: type[D]

    def prepare(
        self,
        recipe: Recipe,
        meanwhile: Callable[[], object] | None = None,
        *,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        move: bool = False,
    ) -> D:
        if not isinstance(recipe, Recipe):
            raise InvalidRequest(
                f"prepare takes a Recipe, not {recipe!r:.80}. Write Recipe(source, tokenizer=...), "
                "or Recipe.load(path) for a recipe file."
            )
        if flag("move", move) and name is None:
            raise InvalidRequest("move=True (--move) takes a name from another table. Pass name=.")
        # These are checked first, so that a mistake in them costs no build.
        names = [] if name is None else [check_name(name)]
        tags = check_tags({} if tags is None else tags)
        table = prepare_table(self.connection, self.kind, recipe, meanwhile)
        if names or tags:
            request = names_pb2.LabelDatasetRequest(names=names, tags=tags, move=move)
            labelled = self._label(table, request)
            table.names, table.tags = list(labelled.names), dict(sorted(labelled.tags.items()))
        return table

    def name(self, table: Description | str, name: str, move: bool) -> D:
        request = names_pb2.LabelDatasetRequest(names=[check_name(name)], move=flag("move", move))
        return self.dataset(self._label(table, request).id)

    def tag(self, table: Description | str, tags: Mapping[str, str | None]) -> D:
        kept, removed = split_tags(tags)
        request = names_pb2.LabelDatasetRequest(tags=kept, removed_tags=removed)
        return self.dataset(self._label(table, request).id)

    def _label(
        self, table: Description | str, request: names_pb2.LabelDatasetRequest
    ) -> names_pb2.LabelDatasetResponse:
        """Sends names and tags. A table that has been evicted is built again if it can be."""
        request.id = string("table", getattr(table, "id", table))
        feeds = [table.feed] if isinstance(table, Description) else []
        response: names_pb2.LabelDatasetResponse = restoring(
            feeds, lambda: self.connection.call("LabelDataset", request)
        )
        return response

    def remove_name(self, name: str) -> str:
        request = names_pb2.DeleteNameRequest(name=check_name(name))
        return str(self.connection.call("DeleteName", request).id)

    def import_table(self, path: object, names: str | Sequence[str] | None, move: bool) -> D:
        given = names if isinstance(names, (list, tuple, set)) else [names] * (names is not None)
        options = names_pb2.ImportRequest(
            rename=names is not None, names=list(map(check_name, given)), move=flag("move", move)
        )
        response = import_file(self.connection, path, options)
        return self.kind(self.connection, response.dataset, None, response.cache_hit)

    def dataset(self, id: str) -> D:
        request = dataset_pb2.GetDatasetRequest(id=string("id", id))
        return self.kind(self.connection, self.connection.call("GetDataset", request).dataset)

    def datasets(self, tags: Mapping[str, str | None] | None = None) -> list[D]:
        values, keys = split_tags({} if tags is None else tags)
        responses = self.connection.stream("ListDatasets", dataset_pb2.ListDatasetsRequest(), list)
        tables = (self.kind(self.connection, response.dataset) for response in responses)
        return [
            t for t in tables if values.items() <= t.tags.items() and set(keys) <= t.tags.keys()
        ]

    def diff(self, a: Description | str, b: Description | str) -> Diff:
        tables = (one if isinstance(one, Description) else self.dataset(one) for one in (a, b))
        return diff_tables(self.connection, *(table.feed for table in tables))

    def remove(self, id: Description | str, uploads: bool) -> Removed:
        request = dataset_pb2.DeleteDatasetRequest(
            id=_reference(id), uploads=flag("uploads", uploads)
        )
        response = self.connection.call("DeleteDataset", request)
        if uploads and not response.uploads:
            raise CalibfeedError(
                f"The table {response.id} is gone, but this server is too old to remove its "
                "uploads. `calibfeed gc --max-size 0` removes all that can be evicted."
            )
        removed = Removed(response.id)
        removed.names = list(response.names)
        return removed

    def pin(self, id: Description | str, pinned: bool) -> D:
        request = dataset_pb2.PinDatasetRequest(id=_reference(id), pinned=flag("pinned", pinned))
        return self.kind(self.connection, self.connection.call("PinDataset", request).dataset)

    def gc(self, max_bytes: int | None) -> Collected:
        size = None if max_bytes is None else whole(0)("max_bytes", max_bytes)
        request = dataset_pb2.CollectGarbageRequest(max_bytes=size)
        done = self.connection.call("CollectGarbage", request)
        return Collected(tuple(done.dataset_ids), done.uploads, done.freed_bytes, done.used_bytes)

    def presets(self) -> list[Preset]:
        return [
            Preset(
                each.name,
                tuple(each.aliases),
                each.location,
                each.config,
                each.split,
                each.form,
                each.purpose,
                each.licence,
                each.gated,
                tuple(map(decode_source, each.mix)),
            )
            for each in list_presets(self.connection, all=True)
        ]


def _reference(table: Description | str) -> str:
    """The id of a table that was passed as an object, or else the caller's name or id."""
    return table.id if isinstance(table, Description) else string("id", table)
