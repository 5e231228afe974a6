"""The smallest exact form of a tensor.

Normalised pixels have at most 256 values a channel, and masks and padding are long runs. Values
are compared by their bits, so NaN and -0.0 come back as they were.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from calibfeed.contract.wire.packed import Array, Packed

_LEAST_BYTES = 512
# A run is listed in 16 bytes, which a shorter one would hardly save.
_SHORTEST_RUN = 32
_CHANNELS = 3
# Padding can add a 257th value to a channel. Indexes of two bytes hold that too.
_WIDE_PALETTE = 4096

_CHUNK_CELLS = 1 << 16
_SLOT_BITS = 18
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
    for start in range(0, len(bits), _CHUNK_CELLS):
        chunk = bits[start : start + _CHUNK_CELLS + 1]
        if (count := count + int(np.count_nonzero(chunk[1:] != chunk[:-1]))) >= limit:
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
    slot = _leading_bits if array.dtype == np.float32 else _scattered
    for channels, stride, size in _arrangements(array.shape):
        cells = bits.reshape(-1, channels, stride)
        palettes = np.zeros((channels, size), bits.dtype)
        indexes = np.empty(cells.shape, np.uint8 if size <= 256 else np.uint16)
        if all(_fill(palettes[c], indexes[:, c], cells[:, c], slot) for c in range(channels)):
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


def _fill(palette: Array, indexes: Array, cells: Array, slot: Callable[[Array], Array]) -> bool:
    """Gives each cell's index in `palette`, which it fills. False if there are too many values.

    Sorting millions of cells would take as long as the processor did. So a hash table guesses,
    and only the cells that it gets wrong are sorted.
    """
    known = {int(cells[0, 0]): 0}
    palette[0] = cells[0, 0]
    value_in = np.full(1 << _SLOT_BITS, palette[0])
    index_in = np.zeros(1 << _SLOT_BITS, indexes.dtype)
    step = max(1, _CHUNK_CELLS // cells.shape[1])
    for start in range(0, len(cells), step):
        chunk = cells[start : start + step]
        slots = slot(chunk)
        # No slot is out of range, and this mode checks that the fastest.
        guesses = index_in.take(slots, mode="wrap")
        wrong = value_in.take(slots, mode="wrap") != chunk
        if wrong.any():
            values, places = np.unique(chunk[wrong], return_inverse=True)
            if len(values) > len(palette):
                return False
            right = np.array([known.setdefault(value, len(known)) for value in values.tolist()])
            if len(known) > len(palette):
                return False
            palette[right], guesses[wrong] = values, right[places]
            taken = slot(values)
            index_in[taken] = right
            value_in[taken] = palette[index_in[taken]]
        indexes[start : start + step] = guesses
    return True


def _leading_bits(bits: Array) -> Array:
    """Slots for float32. Its sign, exponent and first nine bits tell 256 even steps apart."""
    return (bits >> np.uint32(32 - _SLOT_BITS)).astype(np.intp)


def _scattered(bits: Array) -> Array:
    """Slots for any other type, by a multiplicative hash."""
    scattered = bits.astype(np.uint64)
    scattered *= np.uint64(_SCATTER)
    scattered >>= np.uint64(64 - _SLOT_BITS)
    return scattered.view(np.int64)
