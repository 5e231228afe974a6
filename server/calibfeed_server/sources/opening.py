"""From a resolved source to its records in sample order. It runs in a worker."""

import contextlib
import functools
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from calibfeed.contract.recipe import Recipe, Source
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.formats.base import Reader, Reading
from calibfeed_server.sources.formats.export_labels import Vocabulary
from calibfeed_server.sources.formats.table import open_reader
from calibfeed_server.sources.kinds.base import Listing, ResolvedSource
from calibfeed_server.sources.portions import Portions
from calibfeed_server.sources.records import Pick, RecordStream, SourceFiles, parsed
from calibfeed_server.sources.rules import ReadingRules
from calibfeed_server.sources.sampling import orders
from calibfeed_server.sources.sampling.segments import DataFile, Segment, cut, estimate
from calibfeed_server.sources.shard import Shard

# A remote source this small, or a slice of so few rows, is sampled uniformly. Ids depend on these.
_FEW_SHARDS = 4
_SMALL_BYTES = 32 * 1024**2
_SMALL_SLICE_ROWS = 10_000

# The rows to reckon with at first, when a recipe takes all that there are.
_ALL = 100_000
_OPEN_READERS = 256


@contextlib.contextmanager
def open_records(
    resolved: ResolvedSource,
    access: Access,
    scratch: Path,
    recipe: Recipe,
    rules: ReadingRules,
    *,
    media: bool = False,
    vocabulary: Callable[[], Vocabulary] | None = None,
) -> Iterator[RecordStream]:
    """Opens a source's records. `media` is set if a processor needs their images and audio.

    An export is refused unless its ids are of the `vocabulary`.
    """
    resolved.data.check_unchanged(access)
    listing = resolved.data.listing(resolved.source, access, scratch)
    shards = list(listing.shards.values())
    # Only a shuffled read gains from having a small remote source whole.
    small = len(shards) <= _FEW_SHARDS and sum(shard.size for shard in shards) <= _SMALL_BYTES
    if recipe.shuffle and small:
        shards = [shard if shard.path else _whole_copy(shard, scratch) for shard in shards]
    folder = listing.media if media else None
    reading = Reading(
        listing.source, rules.any_keys_are_ids, access.settings, scratch, folder, vocabulary
    )
    portions = Portions(lambda file: (shards[file], reading))
    reading.remote_sequence = portions.sequence
    with contextlib.closing(reading):
        files = {shard.name: DataFile(at, shard, reading) for at, shard in enumerate(shards)}
        segments = [
            segment
            for selection in listing.selections
            for segment in cut([files[name] for name in selection.names], selection.rows)
        ]
        picks, sampling = _order(segments, resolved.source, recipe, rules)
        names, numbered = list(files), list(files.values())
        way = f"{listing.source.unit} {listing.source.field}"  # These decide what a position is.
        ids = [f"{resolved.data.file_id(name)} {way}" for name in names]
        yield RecordStream(
            picks,
            SourceFiles(
                names,
                ids,
                lambda file, path: listing.media.find(names[file], path),
                lambda file, indexes: numbered[file].reader.fetch(indexes),
                functools.partial(_reopen, resolved, names, ids, rules.any_keys_are_ids, media),
                portions,
                not any(shard.path for shard in listing.shards.values()),
            ),
            sampling,
            lambda: parsed(orders.in_order(segments)),
            reading.notes,
            functools.cache(lambda: _count(segments)),
            lambda: estimate(segments),
            functools.partial(orders.at_positions, segments),
        )
    resolved.data.check_unchanged(access)


def _reopen(
    resolved: ResolvedSource,
    names: list[str],
    ids: list[str],
    any_keys_are_ids: bool,
    media: bool,
    access: Access,
    scratch: Path,
) -> SourceFiles:
    """A source's files for the map in another process. They are listed only if a chunk asks."""

    lock = threading.Lock()  # Rows are fetched on several threads.

    @functools.cache
    def listed() -> tuple[Listing, Reading]:
        listing = resolved.data.listing(resolved.source, access, scratch)
        folder = listing.media if media else None
        return listing, Reading(listing.source, any_keys_are_ids, access.settings, scratch, folder)

    def opened() -> tuple[Listing, Reading]:
        with lock:
            return listed()

    def shard(file: int) -> tuple[Shard, Reading]:
        listing, reading = opened()
        return listing.shards[names[file]], reading

    @functools.lru_cache(_OPEN_READERS)
    def reader(file: int) -> Reader:
        return open_reader(file, *shard(file))

    return SourceFiles(
        names,
        ids,
        lambda file, path: opened()[0].media.find(names[file], path),
        lambda file, indexes: reader(file).fetch(indexes),
        portions=Portions(shard),
    )


def _whole_copy(shard: Shard, folder: Path) -> Shard:
    with shard.open() as remote, tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
        shutil.copyfileobj(remote, copy, 8 * 1024**2)
    return Shard.local(shard.name, Path(copy.name))


def _count(segments: Sequence[Segment]) -> int | None:
    local = all(segment.file.shard.path for segment in segments)
    return sum(segment.size() for segment in segments) if local else None


def _order(
    segments: Sequence[Segment], source: Source, recipe: Recipe, rules: ReadingRules
) -> tuple[Iterator[Pick], str]:
    if not recipe.shuffle:
        return orders.named_in_order(segments), "the first records, in order"
    if own := rules.shuffled(segments, recipe):
        return own
    if all(segment.file.shard.path for segment in segments) or _is_small_slice(segments):
        expected = (recipe.num_samples or source.num_samples or _ALL) + recipe.skip
        first_round = max(expected + expected // 2, 256)
        return orders.uniform(segments, recipe.seed, first_round), "uniform over all records"
    return orders.by_shard(segments, recipe.seed), (
        f"by shard, then by row group or from the start of the file, {orders.LANES} at a time; "
        "not uniform over all records"
    )


def _is_small_slice(segments: Sequence[Segment]) -> bool:
    counted = all(segment.stop is not None for segment in segments)
    return counted and sum(segment.size() for segment in segments) <= _SMALL_SLICE_ROWS
