"""Packing a tensor loses no bit, whatever it holds."""

import numpy as np
import pytest

from calibfeed.contract.wire.packed import decode_row, encode_row
from calibfeed_server.pipeline.media.compacting import compact

TYPES = ["?", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]


def random_tensor(rng):
    dtype = np.dtype(rng.choice(TYPES))
    shape = tuple(rng.choice([0, 1, 2, 3, 6, 17, 40], rng.integers(5), p=[0.02, *[0.98 / 6] * 6]))
    # Random bits include NaNs with payloads, infinities and both zeros.
    count = rng.choice([1, 2, 200, 257, 700, 5000])
    values = rng.integers(0, 2 if dtype.kind == "b" else 256, count * dtype.itemsize, np.uint8)
    cells = int(np.prod(shape))
    runs = np.repeat(rng.integers(count, size=cells), rng.choice([1, 1, 5, 100]))[:cells]
    tensor = values.view(dtype)[runs].reshape(shape)
    return tensor.T if rng.random() < 0.2 else tensor


def test_every_tensor_comes_back_bit_for_bit():
    rng, encodings = np.random.default_rng(0), set()
    for _ in range(300):
        tensors = {name: random_tensor(rng) for name in "ab"}
        row = decode_row(encode_row({name: compact(t) for name, t in tensors.items()}))
        for name, tensor in tensors.items():
            back = row[name].expand()
            assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
            assert back.tobytes() == tensor.tobytes()
            assert row[name].nbytes <= tensor.nbytes
            encodings.add(row[name].encoding)
    assert encodings == {"plain", "runs", "palette"}


def test_floats_that_differ_only_in_their_last_bits_are_told_apart():
    close = np.float32(1) + np.arange(200, dtype=np.float32) * np.finfo(np.float32).eps
    tensor = np.random.default_rng(0).choice(close, (300, 1000))
    packed = compact(tensor)
    assert (packed.encoding, packed.expand().tobytes()) == ("palette", tensor.tobytes())


@pytest.mark.parametrize("channels_last", [False, True])
def test_normalised_pixels_take_a_byte_each(channels_last):
    levels = np.random.default_rng(0).integers(0, 256, (8, 224, 224, 3))
    pixels = ((levels / 255 - [0.48, 0.46, 0.41]) / [0.27, 0.26, 0.28]).astype(np.float32)
    pixels = pixels if channels_last else pixels.transpose(0, 3, 1, 2)
    packed = compact(pixels)
    assert np.array_equal(decode_row(encode_row({"a": packed}))["a"].expand(), pixels)
    assert packed.nbytes == pixels.size + 3 * 256 * 4


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("unit", [1, 2**-20], ids=["apart", "in one slot"])
def test_a_palette_lists_the_new_values_of_each_block_in_order(dtype, unit):
    """A stored table has its palettes in this order, and the same rows must give the same bytes."""
    steps = np.resize([9, 7], (128, 1024))
    steps[63, -1], steps[64, 0], steps[127, -1] = 3, 8, 1  # The second block starts at line 64.
    palettes, _ = compact((1 + steps * unit).astype(dtype)).parts
    assert palettes[0, :6].tolist() == [*(1 + step * unit for step in (9, 3, 7, 1, 8)), 0]


def test_a_rare_value_too_many_is_not_lost_for_being_outside_the_sample():
    tensor = np.resize(np.arange(256, dtype=np.float32), (1, 1 << 18))
    tensor[0, 1] = 0.5
    packed = compact(tensor)
    assert packed.parts[1].dtype == np.uint16
    assert packed.expand().tobytes() == tensor.tobytes()
