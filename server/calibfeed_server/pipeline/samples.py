"""The records of a chunk once they are tokens, as a few arrays, and the rows made of them."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibfeed_server.pipeline.items import Dropped, Ids, Mask, Origin, RecordKey, Sample
from calibfeed_server.store.record_hashes import Hashes
from calibfeed_server.store.row_blocks import Counts, Lists, concatenated, gathered

Flags = NDArray[np.bool_]
Which = slice | NDArray[Any]
# Gives the hashes of the records at some places in their chunk.
Hasher = Callable[[list[int]], Hashes]

# What `Samples.facts` holds for each record.
FACTS = np.dtype(
    [
        ("index", "<i8"),
        ("hashes", "<u8", 3),  # By which another table knows it. The map may fill them in last.
        ("start", "<i8"),  # Its tokens are so many, from there on in `Samples.ids`.
        ("size", "<i8"),
        ("length", "<i8"),  # How many tokens it would give to the table without a cut.
        ("encoded", "<i8"),  # How many it had as it was encoded.
        ("digest", "V16"),  # With `dedupe`: equal for samples with the same tokens and tensors.
        # For the findings, once it is `examined`:
        ("checksum", "<u8"),
        ("unknown", "<f8"),
        ("boilerplate", "<f8"),
        ("file", "<i4"),
        ("head", "<i4"),  # So many tokens at the start, and
        ("tail", "<i4"),  # so many at the end, are special ones that survive a cut.
        ("examined", "?"),
        ("plain", "?"),
        ("has_restarts", "?"),
        ("live", "?"),  # False once it is dropped.
    ]
)
# NumPy copies such items whole, and structured ones field by field.
_OPAQUE = np.dtype((np.void, FACTS.itemsize))

_OF_ONE_RECORD = ("file", "index", "where", "key")
_shared_of = operator.attrgetter(
    *(field.name for field in dataclasses.fields(Origin) if field.name not in _OF_ONE_RECORD)
)


@dataclass(frozen=True, eq=False, slots=True)
class Traits:
    """What is known of a sample beyond numbers. Samples that are alike in it share one."""

    origin: Origin  # If it is shared, its position is that of any one record.
    restarts: tuple[int, ...] = ()  # Where positions start again from 0, after the first.
    packed: NDArray[np.uint8] | None = None  # A processor's tensors.


@dataclass(frozen=True, slots=True)
class Samples:
    """Records in order, each a live sample or dropped. No method changes them."""

    facts: NDArray[Any]
    about: NDArray[np.object_]  # For a live record its `Traits`, and else its `Dropped`.
    ids: Ids
    mask: Mask | None  # For each of `ids`, if the recipe has a loss mask.

    @classmethod
    def of(cls, items: Iterable[Sample | Dropped], *, masked: bool, apart: bool) -> "Samples":
        """With `apart`, no two samples share their `Traits`."""
        items = list(items)
        samples = [item for item in items if isinstance(item, Sample)]
        shared: dict[Any, Traits] = {}

        def about(item: Sample | Dropped) -> Traits | Dropped:
            if isinstance(item, Dropped):
                return item
            key = id(item) if apart else (_shared_of(item.origin), item.restarts)
            if key not in shared:
                origin = dataclasses.replace(item.origin, key=RecordKey())  # It holds the text.
                shared[key] = Traits(origin, item.restarts, item.packed)
            return shared[key]

        facts = np.zeros(len(items), FACTS)
        facts["live"] = live = np.array([isinstance(item, Sample) for item in items], bool)
        facts["length"] = facts["encoded"] = [item.length for item in items]
        ids = Lists.of([sample.ids for sample in samples], np.int32)
        columns: dict[str, Any] = {
            "start": ids.starts,
            "size": ids.lengths,
            "file": [sample.origin.file for sample in samples],
            "index": [sample.origin.index for sample in samples],
            "head": [sample.head for sample in samples],
            "tail": [sample.tail for sample in samples],
            "has_restarts": [bool(sample.restarts) for sample in samples],
        }
        for name, values in columns.items():
            facts[name][live] = values
        mask = Lists.of([sample.mask for sample in samples], np.uint8).values if masked else None
        assert mask is None or len(mask) == len(ids.values), "A sample lacks its loss mask."
        return cls(facts, np.fromiter(map(about, items), object, len(items)), ids.values, mask)

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        """The parts one after another, with the tokens of their live samples and no others."""
        parts = [part for part in parts if len(part)] or parts[:1]
        facts = np.concatenate([part.facts.view(_OPAQUE) for part in parts]).view(FACTS)
        facts["size"] *= facts["live"]
        facts["start"] = np.cumsum(facts["size"]) - facts["size"]
        masks = [part.flat(part.mask) for part in parts if part.mask is not None]
        return cls(
            facts,
            concatenated([part.about for part in parts]),
            concatenated([part.flat(part.ids) for part in parts]),
            concatenated(masks) if masks else None,
        )

    def __len__(self) -> int:
        return len(self.facts)

    @property
    def live(self) -> Flags:
        return self.facts["live"]

    @property
    def sizes(self) -> Counts:
        """How many tokens each record has now. A dropped one has none."""
        sizes: Counts = self.facts["size"] * self.live
        return sizes

    def flat(self, values: NDArray[Any]) -> NDArray[Any]:
        """The part of `ids` or `mask` that belongs to live samples, in their order."""
        return gathered(values, self.facts["start"], self.sizes)

    def each(self) -> list[Ids]:
        """The tokens of each record."""
        spans = zip(self.facts["start"].tolist(), self.sizes.tolist(), strict=True)
        return [self.ids[start : start + size] for start, size in spans]

    def tensors(self) -> list[Any]:
        """The bytes of each record's tensors, or nothing if none has any."""
        if all(getattr(own, "packed", None) is None for own in set(self.about.tolist())):
            return []
        packed = (getattr(own, "packed", None) for own in self.about)
        return [b"" if own is None else own.data for own in packed]

    def take(self, which: Which) -> "Samples":
        """Some of the records. Their tokens are not copied."""
        facts = self.facts.view(_OPAQUE)[which].view(FACTS)
        return Samples(facts, self.about[which], self.ids, self.mask)

    def having(self, **columns: Any) -> "Samples":
        """The samples with other values for some of their facts."""
        facts = self.facts.view(_OPAQUE).copy().view(FACTS)
        for name, values in columns.items():
            facts[name] = values
        return Samples(facts, self.about, self.ids, self.mask)

    def with_tokens(self, ids: Lists, mask: Mask | None, **columns: Any) -> "Samples":
        """The samples with other tokens. A dropped record has an empty list."""
        facts = self.having(start=ids.starts, size=ids.lengths, **columns).facts
        return Samples(facts, self.about, ids.values, mask)

    def with_hashes(self, hasher: Hasher) -> "Samples":
        """The samples with the hashes of those still live."""
        hashes = np.zeros((len(self), 3), "<u8")
        hashes[self.live] = hasher(np.flatnonzero(self.live).tolist())
        return self.having(hashes=hashes)

    def with_restarts(self, restarts: dict[int, tuple[int, ...]]) -> "Samples":
        """The samples, of which those at these places start their positions again elsewhere."""
        about = self.about.copy()
        for place, own in restarts.items():
            about[place] = dataclasses.replace(about[place], restarts=own)
        return dataclasses.replace(self, about=about)

    def drop(self, which: Flags, why: Dropped) -> "Samples":
        """The samples, of which those flagged are dropped unless they have been already."""
        if not (which := which & self.live).any():
            return self
        about = self.about.copy()
        about[which] = why
        return Samples(self.having(live=self.live & ~which).facts, about, self.ids, self.mask)

    def segments(self) -> Lists:
        """For each sample, the lengths of the parts in which positions start again."""
        sizes = self.facts["size"]
        if not self.facts["has_restarts"].any():
            return Lists(sizes.astype(np.int32), np.ones(len(self), np.int64))
        pairs = zip(self.about, sizes.tolist(), strict=True)
        return Lists.of([np.diff([0, *own.restarts, size]) for own, size in pairs], np.int32)


def picked(places: Sequence[tuple[Samples, int]]) -> Samples:
    """The samples at these places of several chunks, in this order. There is at least one."""
    by_chunk = sorted(range(len(places)), key=lambda number: id(places[number][0]))
    groups = (list(own) for _, own in itertools.groupby(by_chunk, lambda n: id(places[n][0])))
    parts = [places[own[0]][0].take(np.array([places[n][1] for n in own])) for own in groups]
    return Samples.joined(parts).take(np.argsort(by_chunk))


@dataclass(frozen=True, slots=True)
class Fitted:
    """Some rows, with the samples that they draw on and the records dropped on the way to them."""

    ids: Lists
    mask: Mask | None
    segments: Lists
    pieces: Samples  # A sample for each piece of a row. One that spans rows is there for each.
    piece_counts: Counts  # For each row.
    used: Counts  # For each piece, how many tokens of its sample it holds.
    continued: Flags  # For each piece, whether the one before it has the same sample.
    reasons: list[str | None]  # For each row, why it stays out of the table, if it does.
    dropped: Samples
    rows_before: Counts  # For each dropped record, how many of these rows come before it.

    def __len__(self) -> int:
        return len(self.reasons)

    @property
    def usable(self) -> Flags:
        """For each row, whether nothing has been said against it."""
        if not any(self.reasons):
            return np.ones(len(self), bool)
        return np.array([reason is None for reason in self.reasons])

    def reject(self, which: Iterable[bool], reason: str) -> "Fitted":
        """The rows, of which those flagged stay out of the table."""
        pairs = zip(self.reasons, which, strict=True)
        reasons = [own or (reason if flagged else None) for own, flagged in pairs]
        return dataclasses.replace(self, reasons=reasons)
