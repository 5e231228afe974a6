"""The smallest exact form of a tensor.

Normalised pixels have at most 256 values a channel, and masks and padding are long runs. Values
are compared by their bits, so NaN and -0.0 come back as they were.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from calibfeed.contract.wire.packed import Array, Packed

_LEAST_BYTES = 512
# A run is listed in 16 bytes, which a shorter one would hardly save.
_SHORTEST_RUN = 32
_CHANNELS = 3
# Padding can add a 257th value to a channel. Indexes of two bytes hold that too.
_WIDE_PALETTE = 4096

# A palette lists the new values of each block of cells in order. Another size gives other tables.
_BLOCK_CELLS = 1 << 16

_SAMPLE_CELLS = 1 << 14
_SLOT_BITS = 18
_NO_INDEX = 1 << (_SLOT_BITS - 1)  # What an empty slot holds. No palette is so long.
_SCATTER = 0x9E3779B97F4A7C15


def compact(array: Array) -> Packed:
    plain = Packed.plain(array)
    if array.nbytes < _LEAST_BYTES or array.itemsize > 8:
        return plain
    bits = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    # Indexes take a byte a cell, so runs are worth listing only if few cells differ from the last.
    few = _changes_less_than(bits, len(bits) / (array.itemsize * _SHORTEST_RUN))
    packed = (None if few else _as_palette(array, bits)) or _as_runs(array, bits)
    return packed if packed.nbytes < plain.nbytes else plain


def _changes_less_than(bits: Array, limit: float) -> bool:
    """Whether fewer cells than this start a run. An image passes it within its first lines."""
    count = 1
    for start in range(0, len(bits), _BLOCK_CELLS):
        block = bits[start : start + _BLOCK_CELLS + 1]
        if (count := count + int(np.count_nonzero(block[1:] != block[:-1]))) >= limit:
            return False
    return True


def _as_runs(array: Array, bits: Array) -> Packed:
    """Packs each long run of equal cells as one value."""
    starts = np.concatenate([[0], np.flatnonzero(bits[1:] != bits[:-1]) + 1])
    lengths = np.diff(starts, append=len(bits))
    long = lengths >= _SHORTEST_RUN
    stored = np.where(long, 1, lengths)
    values = np.repeat(bits[starts], stored).view(array.dtype)
    repeated = np.cumsum(stored, dtype=np.int64)[long] - 1
    return Packed(array.shape, "runs", (values, repeated, lengths[long].astype(np.int64)))


def _as_palette(array: Array, bits: Array) -> Packed | None:
    key = _as_they_are if array.dtype == np.float32 else _scattered
    for channels, stride, size in _arrangements(array.shape):
        cells = bits.reshape(-1, channels, stride)
        palettes = np.zeros((channels, size), bits.dtype)
        indexes = np.empty(cells.shape, np.uint8 if size <= 256 else np.uint16)
        if all(_fill(palettes[c], indexes[:, c], cells[:, c], key) for c in range(channels)):
            return Packed(array.shape, "palette", (palettes.view(array.dtype), indexes))
    return None


def _arrangements(shape: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """The palettes to try: channels, the cells from one channel to the next, and a size."""
    yield 1, shape[-1], 256
    for axis, size in enumerate(shape):
        if size % _CHANNELS == 0:
            inner = math.prod(shape[axis + 1 :])
            for stride in sorted({size // _CHANNELS * inner, inner}, reverse=True):
                yield _CHANNELS, stride, 256
    yield 1, shape[-1], _WIDE_PALETTE


def _fill(palette: Array, indexes: Array, cells: Array, key: Callable[[Array], Array]) -> bool:
    """Gives each cell's index in `palette`, which it fills. False if there are too many values.

    Sorting millions of cells would take as long as the processor did. So a hash table is asked
    first, and only the cells that it does not have are sorted.
    """
    known = {int(cells[0, 0]): 0}
    palette[0] = cells[0, 0]
    table = _IndexTable(key(palette).dtype)
    step = max(1, _BLOCK_CELLS // cells.shape[1])
    for start in range(0, len(cells), step):
        block, own = cells[start : start + step], indexes[start : start + step]
        if (missing := table.look_up(key(block), own)) is None:
            continue
        new = block[missing]
        # A sample often shows that there are too many, as with a wrong guess at the channels.
        if len(_distinct(new[:: len(new) // _SAMPLE_CELLS + 1])) > len(palette):
            return False
        if len(values := _distinct(new)) > len(palette):
            return False
        places = np.array([known.setdefault(value, len(known)) for value in values.tolist()])
        if len(known) > len(palette):
            return False
        palette[places] = values
        table.add(key(values), places)
        if (crowded := table.look_up(key(block), own)) is not None:  # They lost their slots.
            order = np.argsort(palette[: len(known)])
            own[crowded] = order[palette[order].searchsorted(block[crowded])]
    return True


def _distinct(cells: Array) -> Array:
    """The values in order. With `np.unique`, packing a whole channel took nearly twice as long."""
    ordered = np.sort(cells)
    values: Array = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return values


class _IndexTable:
    """A hash table from keys to indexes, in which one look-up both finds a key and proves it.

    A key's leading bits are its slot. Its entry is the key with the index XORed into those bits.
    So an entry XOR its own key is the index followed by zeros. With another key of that slot, some
    of those zeros are ones, and an empty slot gives `_NO_INDEX`.
    """

    def __init__(self, kind: np.dtype[Any]) -> None:
        self._rest = 8 * kind.itemsize - _SLOT_BITS
        self._entries = (np.arange(1 << _SLOT_BITS, dtype=kind) ^ _NO_INDEX) << self._rest
        self._signs_of_a_miss = kind.type(((_NO_INDEX + 1) << self._rest) - 1)

    def add(self, keys: Array, indexes: Array) -> None:
        self._entries[keys >> self._rest] = keys ^ indexes.astype(keys.dtype) << self._rest

    def look_up(self, keys: Array, indexes: Array) -> Array | None:
        """Fills `indexes`. If any keys are not in the table, returns a flag for each key."""
        # No slot is out of range, and this mode checks that the fastest.
        found = self._entries.take((keys >> self._rest).astype(np.intp), mode="wrap")
        found ^= keys
        indexes[...] = found >> self._rest
        if not np.bitwise_or.reduce(found, None) & self._signs_of_a_miss:
            return None
        missing: Array = found & self._signs_of_a_miss != 0
        return missing


def _as_they_are(bits: Array) -> Array:
    """Keys for float32. Its sign, exponent and first nine bits tell 256 even steps apart."""
    return bits


def _scattered(bits: Array) -> Array:
    """Keys for any other type. The factor is odd, so no two values get the same key."""
    return bits.astype(np.uint64) * np.uint64(_SCATTER)
