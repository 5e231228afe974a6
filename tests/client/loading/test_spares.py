"""A tensor's memory is used again only once nothing can read it."""

import platform
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from calibfeed.loading.spares import Spares

SHAPE = (3, 1024, 512)
# Prints the page faults of making and dropping four arrays of 1 MiB, twenty times over.
SMALL_BATCHES = """
import resource, sys
import numpy as np
from calibfeed.loading.spares import Spares

if sys.argv[1] == "in a pass":
    Spares()
faults = []
for _ in range(22):
    arrays = [np.ones(2**17, np.int64) for _ in range(4)]
    del arrays
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print(faults[-1] - faults[1])
"""


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array,
        lambda array: array[1][2:].T,
        lambda array: memoryview(array),
        lambda array: torch.from_numpy(array)[2].flatten(),
        lambda array: torch.from_numpy(array).numpy()[1],
        lambda array: torch.from_dlpack(array),
    ],
)
def test_any_view_keeps_its_values(keep):
    spares = Spares()
    array = spares.empty(SHAPE, np.float32)
    array.fill(1)
    address, kept = array.ctypes.data, keep(array)
    del array
    other = spares.empty(SHAPE, np.float32)
    other.fill(2)
    assert (np.asarray(kept) == 1).all()
    del kept
    assert [buffer.ctypes.data for buffer in spares.buffers] == [address]
    assert spares.empty(SHAPE, np.float32).ctypes.data == address


def test_arrays_of_any_size_and_type_stay_apart():
    rng, spares, live = random.Random(0), Spares(), {}
    for number in range(120):
        dtype = np.dtype(rng.choice(["u1", "f2", "f4", "i8"]))
        shape = (rng.randint(3, 8), 2**20 // dtype.itemsize)
        array = live[number] = spares.empty(shape, dtype)
        assert (array.shape, array.dtype) == (shape, dtype)
        assert array.flags.carray
        array.fill(number)
        if len(live) > 3:
            gone = rng.choice(list(live))
            assert (live.pop(gone) == gone).all()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries differ")
def test_malloc_keeps_the_pages_of_batches_too_small_for_a_spare():
    within, without = (
        int(subprocess.check_output([sys.executable, "-c", SMALL_BATCHES, when], env={}))
        for when in ("in a pass", "outside")
    )
    assert within < 256 < without  # The pages of one array.


def test_a_much_smaller_tensor_does_not_take_a_large_buffer():
    spares = Spares()
    spares.empty((8 << 20,), np.uint8)
    small = spares.empty((6 << 20,), np.uint8)
    (large,) = spares.buffers
    assert not np.shares_memory(small, large)


def test_few_are_held_and_none_outlives_the_pass():
    spares = Spares()
    kept, *dropped = (spares.empty(SHAPE, np.float32) for _ in range(10))
    kept.fill(3)
    del dropped
    held = [weakref.ref(buffer) for buffer in spares.buffers]
    assert len(held) == 4
    del spares
    assert all(buffer() is None for buffer in held)
    assert (kept == 3).all()


@pytest.mark.parametrize(("mebibytes", "kept"), [(81, 1), (60, 2), (129, 0)])
def test_spares_are_bounded_in_bytes(mebibytes, kept):
    spares = Spares()
    dropped = [spares.empty((mebibytes << 20,), np.uint8) for _ in range(4)]
    del dropped
    assert [len(buffer) >> 20 for buffer in spares.buffers] == [mebibytes] * kept
